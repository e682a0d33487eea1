#pragma once

#include <string>

// Loads the optional modules that lie beside libshardwright.so: MPI, CUDA, NCCL and the memory
// profiler. Each brings heavy libraries with it, which a process that does not use it never loads.
namespace shardwright {

/// Whether libraries that are loaded later can see the symbols of a module and of all that it
/// links. Open MPI's own plugins need that.
enum class PluginSymbols { global, local };

/// Loads a module, for good, and returns one of its symbols. Throws Error if the module, or a
/// library that it needs, cannot be loaded.
void* plugin_symbol(const std::string& file_name, const char* symbol,
                    PluginSymbols symbols = PluginSymbols::global);

}  // namespace shardwright
