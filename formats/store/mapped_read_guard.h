#pragma once

#include <csignal>
#include <cstddef>
#include <span>

namespace shardwright {

/// While it lives, a page of `window` that this thread cannot fetch, because the file has shrunk or
/// the disk has failed, reads as zeros and sets failed() instead of ending the process. The
/// process's own SIGBUS handler gets every other fault, and is back in place after the last guard.
/// A thread may have several, which must end in the reverse order.
class MappedReadGuard {
 public:
  explicit MappedReadGuard(std::span<const std::byte> window);
  MappedReadGuard(const MappedReadGuard&) = delete;
  MappedReadGuard& operator=(const MappedReadGuard&) = delete;
  ~MappedReadGuard();

  bool failed() const;

 private:
  static void on_bus_error(int signal, siginfo_t* info, void* context);

  std::span<const std::byte> pages_;
  MappedReadGuard* outer_;
  volatile std::sig_atomic_t failed_ = 0;
};

}  // namespace shardwright
