#include "formats/store/mapped_read_guard.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <mutex>

namespace shardwright {
namespace {

// Initial-exec, because the general model may allocate on first use, which a handler must not.
[[gnu::tls_model("initial-exec")]] thread_local MappedReadGuard* current_guard = nullptr;

std::mutex handler_mutex;
int live_guards = 0;
struct sigaction previous_action {};

// A child must not inherit the mutex locked.
void unlock_after_fork() { handler_mutex.unlock(); }
[[maybe_unused]] const int kWatchesForks =
    pthread_atfork([] { handler_mutex.lock(); }, unlock_after_fork, unlock_after_fork);

}  // namespace

MappedReadGuard::MappedReadGuard(std::span<const std::byte> window) : outer_(current_guard) {
  const auto lead = reinterpret_cast<std::uintptr_t>(window.data()) % sysconf(_SC_PAGESIZE);
  pages_ = {window.data() - lead, window.size() + lead};
  current_guard = this;
  const std::lock_guard lock(handler_mutex);
  if (live_guards++ == 0) {
    struct sigaction action {};
    action.sa_sigaction = on_bus_error;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGBUS, &action, &previous_action);
  }
}

MappedReadGuard::~MappedReadGuard() {
  const std::lock_guard lock(handler_mutex);
  current_guard = outer_;
  if (--live_guards == 0) sigaction(SIGBUS, &previous_action, nullptr);
}

bool MappedReadGuard::failed() const {
  std::atomic_signal_fence(std::memory_order_seq_cst);
  return failed_ != 0;
}

void MappedReadGuard::on_bus_error(int signal, siginfo_t* info, void* context) {
  const auto* address = static_cast<const std::byte*>(info->si_addr);
  MappedReadGuard* guard = current_guard;
  while (guard != nullptr &&
         (address < guard->pages_.data() || address >= guard->pages_.data() + guard->pages_.size()))
    guard = guard->outer_;
  if (guard != nullptr &&
      mmap(const_cast<std::byte*>(guard->pages_.data()), guard->pages_.size(), PROT_READ,
           MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED) {
    guard->failed_ = 1;
  } else if ((previous_action.sa_flags & SA_SIGINFO) != 0) {
    previous_action.sa_sigaction(signal, info, context);
  } else {
    sigaction(signal, &previous_action, nullptr);
    raise(signal);
  }
}

}  // namespace shardwright
