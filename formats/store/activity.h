#pragma once

#include <functional>
#include <utility>

namespace shardwright {

/// While it lives, it is told of each operation that its thread starts on a file. So a long series
/// of operations can be told from one that hangs.
class ActivityListener {
 public:
  explicit ActivityListener(std::function<void()> listen)
      : listen_(std::move(listen)), outer_(std::exchange(innermost, this)) {}
  ActivityListener(const ActivityListener&) = delete;
  ActivityListener& operator=(const ActivityListener&) = delete;
  ~ActivityListener() { innermost = outer_; }

  /// For a file system to call.
  static void notify() {
    for (const ActivityListener* each = innermost; each != nullptr; each = each->outer_)
      each->listen_();
  }

 private:
  static inline thread_local ActivityListener* innermost = nullptr;
  std::function<void()> listen_;
  ActivityListener* outer_;
};

}  // namespace shardwright
