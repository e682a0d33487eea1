#include "runtime/plugin/plugin.h"

#include <dlfcn.h>

#include "formats/store/store.h"
#include "shard/fail.h"

namespace shardwright {

void* plugin_symbol(const std::string& file_name, const char* symbol) {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&plugin_symbol), &self);
  const std::string path = parent_directory(self.dli_fname) + "/" + file_name;
  // Global, because Open MPI's own plugins look for its symbols there. The loader reuses a library
  // of the same name that the process already has.
  void* module = dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL);
  void* found = module != nullptr ? dlsym(module, symbol) : nullptr;
  if (found == nullptr) fail<Error>("cannot load {}: {}", file_name, dlerror());
  return found;
}

}  // namespace shardwright
