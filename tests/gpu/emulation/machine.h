#pragma once

#include <cuda.h>

#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "tests/gpu/emulation/control.h"

// The emulated GPUs of one process. Everything here needs the lock that enter() takes.
namespace shardwright::emulation {

using Lock = std::unique_lock<std::mutex>;
Lock enter();
/// Lets other threads and processes go on, until `is_over()`.
void wait_until(Lock& lock, const std::function<bool()>& is_over);

/// Ends the process. A real GPU might go on, and give wrong bytes or hang.
[[noreturn]] void violation(const std::string& what);
/// Counts the event, and says whether a test wants it to fail.
bool is_to_fail(Event event);

int gpu_count();
/// This thread's choices of a GPU, the current one last.
std::vector<int>& gpu_stack();
/// A thread that has chosen none is in violation, since it would get number 0 by accident.
int current_gpu();

/// As on a real GPU, an error in queued work lasts, and ends all other work there.
void fail_gpu(int gpu);
bool has_failed(int gpu);

constexpr int kPinned = -1;

struct Allocation {
  /// What the program sees. The host faults on it, unless it is pinned memory.
  std::byte* address;
  std::size_t size;
  int gpu;
  std::byte* contents;

  /// The contents behind a range, which must lie inside.
  std::byte* at(const void* start, std::size_t length) const;
};
/// Queued work holds these, which is how a release knows of it.
using Held = std::shared_ptr<const Allocation>;

void* allocate(std::size_t size, int gpu);
void release(void* address, bool is_pinned);
/// The allocation that holds `address`, which is memory of `gpu`, or pinned if that is allowed.
Held find_memory(const void* address, int gpu, bool may_be_pinned);

struct Work {
  /// Does what can be done now, and says whether that was all.
  std::function<bool()> step;
  bool waits_for_peers = false;
};

struct Queue {
  explicit Queue(int gpu) : gpu(gpu) {}
  std::uint64_t end() const { return finished + waiting.size(); }
  /// Works up to `position`, and says whether it got there.
  bool advance(std::uint64_t position);

  const int gpu;
  std::deque<Work> waiting;
  std::uint64_t finished = 0;
};

CUstream create_stream();
/// Its work stays queued.
void destroy_stream(CUstream stream);
/// Also of the current GPU's default stream, and of its per-thread stream, which each thread has.
std::shared_ptr<Queue> queue_of(CUstream stream);
std::vector<std::shared_ptr<Queue>> queues_on(int gpu);

}  // namespace shardwright::emulation
