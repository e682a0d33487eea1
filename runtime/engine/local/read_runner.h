#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "formats/store/store.h"
#include "runtime/device/mover.h"
#include "runtime/engine/local/block_sums.h"
#include "runtime/engine/local/ledger.h"
#include "shard/plan.h"

namespace shardwright {

/// Memory that is reused, and grows to the most that was asked of it.
class Buffer {
 public:
  /// Uninitialised; what an earlier call returned is no longer valid.
  std::span<std::byte> take(std::int64_t size);
  /// Frees the memory if there is more than `size` of it.
  void shrink_to(std::int64_t size);

 private:
  Tensor memory_;
};

/// What the threads of an engine count between them.
struct Tally {
  std::atomic<std::int64_t> bytes_needed = 0;
  std::atomic<std::int64_t> bytes_read = 0;
  std::atomic<std::int64_t> bytes_unchecked = 0;
  std::atomic<std::int64_t> bytes_streamed = 0;
  std::atomic<std::int64_t> reads = 0;
};

/// One thread's means of running reads: it fetches the bytes, verifies them and copies them out.
class ReadRunner {
 public:
  ReadRunner(bool verify, Ledger& ledger, Tally& tally, BlockSumCache& tables,
             std::int64_t slab_size)
      : verify_(verify), ledger_(ledger), tally_(tally), tables_(tables), mover_(slab_size) {}

  /// `fetched` is null, or the bytes of the read if the caller has them already.
  void run(const Read& read, const File& file, Caching caching, const std::byte* fetched = nullptr);
  Buffer& staging() { return staging_; }
  Mover& mover() { return mover_; }

 private:
  class Window;

  void serve_parts(const Read& read, const Window& window, Caching caching);
  void serve(const ReadPart& part, const Window& window, Caching caching);
  /// `piece` is the part's, or its stand-in on the host.
  void check_and_copy(const ReadPart& part, const Piece& piece, const Window& window,
                      Caching caching, bool in_place);
  void extend_segment(const Window& window, std::int64_t end);
  void close_segment(const File& file);
  /// Makes `sums_` cover the blocks from `begin` to the window's end.
  void fetch_sums(const Checksum& checksum, const Window& window, std::int64_t begin);
  void verify_blocks(const Piece& piece, const Window& window, std::int64_t begin,
                     std::int64_t end);

  bool verify_;
  Ledger& ledger_;
  Tally& tally_;
  BlockSumCache& tables_;
  Buffer staging_;
  Mover mover_;

  // The members from here on describe the present read. Its parts may overlap, and they see to it
  // that each byte is summed or counted once.
  struct OpenSegment {
    std::string_view name;
    Checksum checksum;
    Segment segment;
  };
  std::optional<OpenSegment> open_;
  // Segments end wherever a part begins or ends, since those of other reads meet them there.
  std::vector<std::int64_t> joints_;
  std::int64_t unchecked_end_ = 0;
  std::int64_t next_step_ = kCacheStep;
  // The table that is in use, and the blocks that have passed.
  std::int64_t sums_table_ = -1;
  std::shared_ptr<const BlockSums> sums_;
  std::int64_t verified_end_ = 0;
};

}  // namespace shardwright
