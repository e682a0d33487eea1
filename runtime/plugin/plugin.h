#pragma once

#include <string>

namespace shardwright {

/// A symbol of one of the modules that lie beside the library, which stays loaded. Throws Error if
/// the module, or a library that it needs, cannot be loaded.
void* plugin_symbol(const std::string& file_name, const char* symbol);

}  // namespace shardwright
