#include "runtime/plugin/plugin.h"

#include "formats/store/store.h"
#include "runtime/plugin/shared_library.h"
#include "shard/fail.h"

namespace shardwright {

void* plugin_symbol(const std::string& file_name, const char* symbol) try {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&plugin_symbol), &self);
  // Its symbols stay its own, or libunwind's functions for exceptions could replace GCC's in
  // libraries that are loaded later.
  const std::string path = parent_directory(self.dli_fname) + "/" + file_name;
  return SharedLibrary::load(path, RTLD_LOCAL).symbol(symbol).address;
} catch (const Error& error) {
  fail<Error>("cannot load {}: {}", file_name, error.what());
}

}  // namespace shardwright
