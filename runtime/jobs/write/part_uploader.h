#pragma once

#include <atomic>
#include <condition_variable>
#include <future>
#include <list>

#include "runtime/jobs/write/file_parts.h"

namespace shardwright {

/// Uploads one rank's parts, each on a thread of its own, as many at once as fit in `memory`.
/// Thread-safe. It waits for those threads when it ends.
class PartUploader {
 public:
  /// Adds each part's size to `uploaded` once it has arrived.
  PartUploader(Uploads& uploads, std::int64_t memory, std::atomic<std::int64_t>& uploaded)
      : uploads_(uploads), memory_(memory), uploaded_(uploaded) {}

  /// Takes the parts of one upload, whose receipts it fills in. `upload` must outlive this.
  std::unique_ptr<PartSink> sink_for(Upload& upload);
  /// Of a part of such an upload. It is empty until the part has arrived.
  std::string receipt(const Upload& upload, std::int64_t number);
  /// Waits for all parts. Throws if one has failed.
  void wait();

 private:
  class Sink;

  /// Until `is_ready()`. Throws if a part has failed.
  void await(std::unique_lock<std::mutex>& lock, const std::function<bool()>& is_ready);
  void start(Upload& upload, std::int64_t number, Buffer buffer, std::int64_t size);

  Uploads& uploads_;
  std::int64_t memory_;
  std::atomic<std::int64_t>& uploaded_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::int64_t in_flight_ = 0;  // Bytes.
  std::vector<Buffer> spare_;
  std::exception_ptr failure_;
  std::list<std::future<void>> threads_;  // Last, since they use the others.
};

}  // namespace shardwright
