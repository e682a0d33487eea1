#include "python/binding/call.h"

NB_MODULE(_core, module) {
  namespace python = shardwright::python;
  // Groups are cached for as long as the process lasts.
  nanobind::set_leak_warnings(false);
  module.attr("VERSION") = SHARDWRIGHT_VERSION;
  python::translate_errors();
  python::bind_tensors(module);
  python::bind_groups(module);
  python::bind_profile(module);
  python::bind_hosting(module);
  python::bind_jobs(module);
}
