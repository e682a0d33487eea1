#include "launch/command/resident_memory.h"

#include <malloc.h>

#include <algorithm>
#include <fstream>
#include <string>

namespace shardwright::command {
namespace {

std::int64_t status_bytes(std::string_view field) {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(field)) return std::stoll(line.substr(field.size())) * 1024;
  }
  return 0;
}

}  // namespace

std::int64_t peak_resident_memory() { return status_bytes("VmHWM:"); }

ResidentMemory::ResidentMemory() {
  malloc_trim(0);  // Or memory freed earlier would be reused without showing.
  std::ofstream("/proc/self/clear_refs") << "5";  // Resets the peak.
  start_ = status_bytes("VmRSS:");
}

std::int64_t ResidentMemory::peak_growth() const {
  return std::max<std::int64_t>(status_bytes("VmHWM:") - start_, 0);
}

}  // namespace shardwright::command
