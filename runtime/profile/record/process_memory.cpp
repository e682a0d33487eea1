#include "runtime/profile/record/process_memory.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <linux/kcmp.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <vector>

namespace shardwright::profile {
namespace {

// Reads and closes a file of "Name: 12 kB" lines. If the process has gone, every count is 0.
class KernelCounts {
 public:
  explicit KernelCounts(int file) {
    if (file < 0) return;
    if (::read(file, text_.data(), text_.size() - 1) < 0) text_[0] = '\0';
    ::close(file);
  }

  std::int64_t bytes(const char* name) const {
    const char* found = std::strstr(text_.data(), name);
    return found == nullptr ? 0 : std::strtoll(found + std::strlen(name), nullptr, 10) * 1024;
  }

 private:
  std::array<char, 8192> text_{};
};

void append_children(int process, std::vector<int>& family) {
  std::error_code gone;
  for (std::filesystem::directory_iterator thread(fmt::format("/proc/{}/task", process), gone), end;
       thread != end; thread.increment(gone)) {
    std::ifstream children(
        fmt::format("/proc/{}/task/{}/children", process, thread->path().filename().string()));
    for (int child = 0; children >> child;) {
      // Between vfork and exec, a child shows all of its parent's memory as its own.
      if (syscall(SYS_kcmp, process, child, KCMP_VM, 0, 0) != 0) family.push_back(child);
    }
  }
}

}  // namespace

ProcessMemory own_memory() {
  const KernelCounts status(::open("/proc/self/status", O_RDONLY | O_CLOEXEC));
  return {status.bytes("\nRssAnon:") + status.bytes("\nRssShmem:"), status.bytes("\nRssFile:")};
}

std::int64_t children_memory() {
  std::vector<int> family;
  append_children(getpid(), family);
  std::int64_t bytes = 0;
  for (std::size_t i = 0; i < family.size(); ++i) {
    const int file =
        ::open(fmt::format("/proc/{}/smaps_rollup", family[i]).c_str(), O_RDONLY | O_CLOEXEC);
    bytes += KernelCounts(file).bytes("\nPrivate_Dirty:");
    append_children(family[i], family);
  }
  return bytes;
}

}  // namespace shardwright::profile
