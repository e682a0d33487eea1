#pragma once

#include <functional>
#include <mutex>

#include "runtime/jobs/write/file_filler.h"
#include "shard/binary.h"

// Where hosts cannot share a file, a rank puts what it has for another rank's file into a spool: a
// file of its own, which the other rank then copies from.
namespace shardwright {

/// Stands in for the other rank's file.
class SpoolWriter final : public OutputFile {
 public:
  explicit SpoolWriter(std::unique_ptr<OutputFile> spool) : spool_(std::move(spool)) {}

  /// Thread-safe.
  void write(std::int64_t offset, std::span<const std::byte> bytes) override;
  void start_sync(std::int64_t /*offset*/, std::int64_t /*size*/) override {}
  void add_sums(const SumParts& sums);
  void finish(bool sync) override;

 private:
  void append(std::int64_t offset, bool is_sum, std::string_view bytes);
  void flush();

  std::unique_ptr<OutputFile> spool_;
  std::mutex mutex_;
  BinaryWriter batch_;
  std::int64_t size_ = 0;
};

/// Repeats a spool's writes on `file`, and adds its parts of sums to `sums`. Calls `pulse` between
/// steps. Throws unless the spool is whole.
void replay_spool(const File& spool, OutputFile& file, SumParts& sums,
                  const std::function<void()>& pulse);

}  // namespace shardwright
