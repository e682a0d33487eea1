#pragma once

#include <condition_variable>
#include <thread>

#include "runtime/profile/hooks.h"
#include "runtime/profile/recording.h"
#include "runtime/profile/report_folder.h"

namespace shardwright::profile {

struct ScopeOptions {
  std::int64_t limit = 0;
  /// By default, what the launcher says.
  std::optional<Seat> seat;
  const Interpreter* interpreter = nullptr;
  std::vector<std::string> library_folders;
};

/// What MemoryProfile and its Python counterpart share. A thread of its own takes samples.
class Scope {
 public:
  Scope(const std::string& folder, ScopeOptions options);

  /// In a forked child, which must neither use it nor destroy it.
  bool is_inherited() const;
  void step(std::optional<TorchCuda> torch_cuda = {});
  /// While paused, frees count but allocations do not.
  void set_paused(bool is_paused);
  /// Only the first call writes the report.
  MemoryUse finish(Ending ending);

 private:
  double seconds() const;
  void watch(const std::stop_token& stop);
  ProcessMemory take_sample();
  void report_limit();
  Recording recording_so_far(Ending ending);

  const int process_;
  // For the recording and what follows it.
  std::mutex mutex_;
  Recording recording_;
  std::int64_t children_ = 0;
  std::int64_t samples_taken_ = 0;
  std::int64_t samples_in_one_ = 1;

  ReportFolder folder_;
  MemoryUse use_;
  std::optional<Hooks> hooks_;
  std::chrono::steady_clock::time_point start_;
  std::jthread watcher_;
};

}  // namespace shardwright::profile
