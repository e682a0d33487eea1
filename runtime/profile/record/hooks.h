#pragma once

#include <functional>
#include <mutex>
#include <optional>

#include "runtime/profile/record/tracker.h"

// Records what a process allocates. Hooks redirects the allocator's functions (imports.h). Each
// hook takes the caller's stack (stacks.h), and gives the block to a Tracker (tracker.h), which
// keeps totals by stack. All of that runs inside malloc, on any thread, so it does no more than it
// must: stacks stay as addresses until a report names them.
namespace shardwright::profile {

/// While one lives, the hooks pass over what its thread allocates and frees.
class Untracked {
 public:
  Untracked();
  Untracked(const Untracked&) = delete;
  Untracked& operator=(const Untracked&) = delete;
  ~Untracked();

 private:
  bool was_;
};

/// As Scope::watch().
ObjectAllocator hooked_object_allocator(const ObjectAllocator& inner);

/// Tracks the process's allocations, from its construction until stop(). A forked child tracks
/// nothing, and must not use or destroy its copy. Callers must be Untracked.
class Hooks {
 public:
  /// Throws UsageError if there is one already, and Error if it would see nothing.
  explicit Hooks(const std::optional<Interpreter>& interpreter);
  Hooks(const Hooks&) = delete;
  Hooks& operator=(const Hooks&) = delete;
  ~Hooks() { release(); }

  /// Calls `use` with all the hooks locked out. It must not call the dynamic loader.
  void with_tracker(const std::function<void(Tracker&)>& use);
  /// Hooks the libraries that have been loaded since the last call.
  void catch_up();
  /// While paused, frees are tracked but allocations are not.
  void set_paused(bool is_paused);
  /// While blocked, a thread that allocates a page or more waits, for some seconds at the most.
  void block_allocations(bool is_blocked);
  /// The highest resident memory that was seen just before a free, since the last call.
  std::int64_t take_resident_high();
  void stop();

 private:
  void release();

  Tracker tracker_;
  std::mutex imports_mutex_;
  std::optional<RedirectedImports> imports_;
};

}  // namespace shardwright::profile
