#pragma once

#include <functional>
#include <mutex>
#include <optional>

#include "runtime/profile/account.h"

namespace shardwright::profile {

/// While one lives, the hooks pass over what its thread allocates and frees.
class Unobserved {
 public:
  Unobserved();
  Unobserved(const Unobserved&) = delete;
  Unobserved& operator=(const Unobserved&) = delete;
  ~Unobserved();

 private:
  bool was_;
};

/// Enters the process's allocations in an account, from its construction until stop(). A forked
/// child enters nothing, and must not use or destroy its copy. Callers are Unobserved.
class Hooks {
 public:
  /// Throws UsageError if there is one already, and Error if it would see nothing.
  explicit Hooks(const Interpreter* interpreter);
  Hooks(const Hooks&) = delete;
  Hooks& operator=(const Hooks&) = delete;
  ~Hooks();

  /// Calls `use` with all the hooks locked out. It must not call the dynamic loader.
  void with_account(const std::function<void(Account&)>& use);
  /// Hooks the libraries that have been loaded since.
  void catch_up();
  /// While paused, frees are entered but allocations are not.
  void set_paused(bool is_paused);
  /// While held, a thread that allocates a page or more waits, for some seconds at the most.
  void set_held(bool is_held);
  /// The highest resident memory that was seen just before a block went, since the last call.
  std::int64_t take_resident_high();
  void stop();

 private:
  void release();

  Account account_;
  std::mutex imports_mutex_;
  std::optional<RedirectedImports> imports_;
};

}  // namespace shardwright::profile
