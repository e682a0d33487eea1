#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>

// What the library tells the memory profiler (runtime/profile), which is loaded only on demand.
// The variables are defined in labels.cpp, so that the library and the profiler share one of each.
namespace shardwright::profile {

/// What the library is doing, by which a memory profile tells our own allocations apart.
struct Labels {
  std::string_view phase;
  std::string_view tensor;
};

extern constinit thread_local Labels thread_labels;

/// Labels what this thread allocates while it lives. An empty label keeps the outer one. The texts
/// must outlive it.
class Labelled {
 public:
  explicit Labelled(Labels labels) : outer_(thread_labels) {
    if (!labels.phase.empty()) thread_labels.phase = labels.phase;
    if (!labels.tensor.empty()) thread_labels.tensor = labels.tensor;
  }
  Labelled(const Labelled&) = delete;
  Labelled& operator=(const Labelled&) = delete;
  ~Labelled() { thread_labels = outer_; }

 private:
  Labels outer_;
};

/// Memory that a GPU's driver allocates, where the profiler's hooks cannot see it.
enum class Pool { pinned, device };
using PoolAllocator = std::function<std::shared_ptr<std::byte>()>;

/// Calls `allocate`, and reports its memory to the profile that is open, if any.
std::shared_ptr<std::byte> allocate_in(Pool pool, std::int64_t size, const PoolAllocator& allocate);
/// Where allocate_in() sends its calls once the profiler has been loaded.
extern constinit std::atomic<decltype(&allocate_in)> pool_hook;

}  // namespace shardwright::profile
