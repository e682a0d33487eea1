#include "python/binding/call.h"
#include "shard/caller.h"

NB_MODULE(_core, module) {
  namespace python = shardwright::python;
  // Groups are cached for as long as the process lasts.
  nanobind::set_leak_warnings(false);
  shardwright::set_interface(shardwright::Interface::python);
  module.attr("VERSION") = SHARDWRIGHT_VERSION;
  python::translate_errors();
  python::log_warnings_of_saves();
  python::bind_tensors(module);
  python::bind_groups(module);
  python::bind_profile(module);
  python::bind_hosting(module);
  python::bind_jobs(module);
  python::bind_open_checkpoint(module);
}
