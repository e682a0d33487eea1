#include "runtime/plugin/plugin.h"

#include <dlfcn.h>

#include "formats/store/store.h"
#include "shard/fail.h"

namespace shardwright {

void* plugin_symbol(const std::string& file_name, const char* symbol, PluginSymbols symbols) {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&plugin_symbol), &self);
  const std::string path = parent_directory(self.dli_fname) + "/" + file_name;
  // Where the process already has a library that the module needs, the loader reuses that one.
  const int scope = symbols == PluginSymbols::global ? RTLD_GLOBAL : RTLD_LOCAL;
  void* module = dlopen(path.c_str(), RTLD_NOW | scope);
  void* found = module != nullptr ? dlsym(module, symbol) : nullptr;
  if (found == nullptr) fail<Error>("cannot load {}: {}", file_name, dlerror());
  return found;
}

}  // namespace shardwright
