#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "formats/store/stores.h"

namespace shardwright {

class DecoderCache;

/// The source files of one job, opened on first use, with a bound on how many stay open.
/// Thread-safe.
class OpenFiles {
 public:
  /// Well below the usual limit of 1,024 descriptors.
  static constexpr std::size_t kMostOpen = 256;

  /// `decoder_memory` bounds what is kept of encoded sources between reads.
  OpenFiles(Stores stores, std::int64_t decoder_memory);

  /// Throws if the file is not the one that the catalog, or an earlier call, saw. An encoded source
  /// opens as a file of its decoded bytes.
  std::shared_ptr<const File> get(const SourceFile& source);
  /// Those that are still open. The others were found unchanged when they were closed.
  std::vector<std::shared_ptr<const File>> open_now();
  /// How many distinct files have been opened.
  std::int64_t count();
  /// The smallest requests, the most of them and the widest gap that any of their stores has asked
  /// for.
  RequestLimits limits() const { return {request_size_, in_flight_, merge_gap_}; }

 private:
  struct Known {
    std::uint64_t version = 0;
    std::shared_ptr<const File> file;
    /// Whether SourceFile::index was still there after this version had been opened.
    bool is_listed = false;
  };

  std::shared_ptr<const File> get_stored(const SourceFile& source);
  void require_listed(const SourceFile& source);

  Stores stores_;
  std::shared_ptr<DecoderCache> decoders_;
  std::atomic<std::int64_t> request_size_ = RequestLimits().size;
  std::atomic<int> in_flight_ = 1;
  std::atomic<std::int64_t> merge_gap_ = RequestLimits().merge_gap;
  std::mutex mutex_;
  std::unordered_map<std::string, Known> known_;
  std::deque<Known*> open_;
};

}  // namespace shardwright
