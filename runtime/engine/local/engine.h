#pragma once

// runtime/engine/local/ runs plans on the threads of one rank: it reads, verifies, casts and
// copies. It may use shard/, formats/ and device/, and knows no other rank. Start with Engine,
// below; each of its threads has a ReadRunner.

#include <functional>
#include <memory>
#include <memory_resource>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include <shardwright/report.h>
#include <shardwright/value.h>

#include "runtime/engine/local/batch.h"
#include "runtime/engine/local/frame_edges.h"
#include "runtime/engine/local/open_files.h"
#include "runtime/engine/local/read_runner.h"
#include "runtime/engine/local/shared_inputs.h"

namespace shardwright {

struct EngineOptions {
  /// The most bytes staged or mapped at once, over all threads.
  std::int64_t memory = std::int64_t{32} << 20;
  /// For copying and summing. More are started where they would only wait for storage.
  int threads = 1;
  bool verify = true;
  /// Called on the caller's thread between steps. What it throws stops the work.
  std::function<void()> pulse = [] {};
};

/// Moves the payload that one rank can reach itself. Not collective, and for one caller at a time.
///
/// To fill memory, collect() the pieces, prepare() a plan and run() it. To go over payload that
/// need not stay in memory, stream() it.
class Engine {
 public:
  Engine(Stores stores, EngineOptions options);

  const EngineOptions& options() const { return options_; }
  /// Tells what messages should call an entry.
  void set_name(const Entry& entry, std::string_view name) { names_.try_emplace(&entry, name); }
  std::string_view name_of(const Entry& entry) const;

  /// Appends the pieces that fill `target` with a box of an entry, which has its dtype.
  void collect(const Entry& entry, const Box& box, const Tensor& target,
               std::vector<Piece>& pieces);
  /// The same for all that this rank holds of a tensor of any kind, whose device it starts to use.
  void collect(const Entry& entry, const Value& target, std::vector<Piece>& pieces) {
    collect(entry, name_of(entry), target, pieces);
  }
  /// The same with a name for messages, which must last as long as the engine reads.
  void collect(const Entry& entry, std::string_view name, const Value& target,
               std::vector<Piece>& pieces);
  /// The same for a batch, whose bytes are to start at `buffer`.
  void collect(const Batch& batch, std::byte* buffer, std::vector<Piece>& pieces);

  /// Gets ready to move a device's memory: waits for the caller's work on it, and takes buffers.
  /// prepare() does this for its pieces.
  void use(Device device);
  /// The same for every device on which a tensor of any kind has memory.
  void use_devices_of(const Value& tensor);
  const std::vector<Device>& gpus() const { return gpus_; }
  /// Waits for the caller's work on every GPU in use.
  void synchronize();

  std::shared_ptr<const File> open(const SourceFile& file) { return files_.get(file); }
  /// Reads a frame's header, unless that has been done. Thread-safe.
  StoredView resolve(const std::shared_ptr<const Frame>& frame, const SourceFile& file,
                     const FrameEdges* edges = nullptr);
  /// The same for many large frames, in few requests. Not while another thread resolves any.
  void resolve_all(std::span<const Source> frames);
  /// Calls `request` for each number below `count`, many at once. It is for calls that wait for
  /// storage and need no buffer.
  void overlap(std::size_t count, const std::function<void(std::size_t)>& request);

  /// Opens the files of these pieces, many at once.
  void open_files_of(const std::vector<Piece>& pieces);
  /// Reads the headers of large frames, makes the plan, and checks that the files are there and
  /// long enough. Touches no target.
  Plan prepare(std::vector<Piece> pieces);
  /// The same for the pieces that ranks want of one stripe of a file, reading nothing beyond it.
  /// Appends to `plan`. The devices are in use already.
  void prepare_stripe(std::vector<Piece> pieces, std::int64_t stripe_size, Plan& plan);
  void run(const Plan& plan) { run(plan, options_.pulse); }
  /// For a caller's thread that must not call the options' `pulse`.
  void run(const Plan& plan, const std::function<void()>& pulse);

  /// For tiles whose inputs have been filled.
  void compute(std::span<const Tile> tiles);

  /// Reads each batch that `next` gives, and calls its consumer. On slow storage, further threads
  /// meanwhile read the headers of `frames`, which the batches will need.
  void stream(const BatchSource& next, std::span<const Source> frames = {});
  /// Of the batches that have been started. Any thread may ask.
  std::int64_t bytes_streamed() const { return tally_.bytes_streamed; }
  /// Of the reads that are over. Any thread may ask.
  std::int64_t bytes_arrived() const { return tally_.bytes_arrived; }
  /// The CRC-32 of each slot's row-major bytes. Whoever compares copies of a tensor compares these.
  std::vector<std::uint32_t> digests(const std::vector<Slot>& slots);
  /// Whether a box of two entries can be seen to be equal without copying it: by checksums that
  /// their files store, or side by side in local files. If not, only digests() can tell.
  bool are_surely_equal(const Entry& first, const Entry& second, const Box& box);

  /// Until take_column_sums(), a slice of columns is not verified, and only its own bytes are
  /// summed. The caller must then put the sums of whole rows into the ledger.
  void sum_only_own_columns() { shared_.column_sums.emplace(); }
  std::vector<ColumnSums::Item> take_column_sums();
  /// The CRC-32 of an item's rows, for which this reads their other columns.
  std::uint32_t sum_whole_rows(const ColumnSums::Item& item);
  /// The CRC-32 of more bytes of a file of which the ledger has had a segment.
  std::uint32_t sum_more(const std::string& path, std::int64_t begin, std::int64_t end);

  /// The most that one read fetches, given the memory and the threads. A power of two.
  std::int64_t read_size() const { return read_size_; }
  /// For a Mover.
  std::int64_t slab_size() const;

  /// Ends the reading: checks that no file changed meanwhile, and the sums that this rank can join
  /// alone. What is left in ledger() counts as unverified only once all ranks have been heard.
  RankCost finish();
  Ledger& ledger() { return ledger_; }

 private:
  struct Worker {
    ReadRunner runner;
    Buffer buffer;
    Buffer scratch;
  };
  using Step = std::function<bool(std::size_t worker)>;

  void add_workers(std::size_t total);
  /// Calls `step` on `threads` threads, the caller's among them, until it returns false on each.
  void work(std::size_t threads, const Step& step, const std::function<void()>& pulse);
  /// Calls `step(worker, number)` for each number below `count`, on up to `threads` threads.
  void for_each(std::size_t count, std::size_t threads,
                const std::function<void(std::size_t, std::size_t)>& step,
                const std::function<void()>& pulse);
  void collect(const Entry& entry, std::string_view name, const Box& box,
               const Destination& destination, std::vector<Piece>& pieces);
  std::map<std::string, FrameEdges> fetch_edges(std::span<const Source> frames);
  Plan plan_reads(std::vector<Piece> pieces, PlanLimits limits);
  void require_ranges(const Plan& plan);
  /// Opens the files of these pieces, takes buffers for their devices, and plans them.
  Plan plan_checked(std::vector<Piece> pieces);
  PlanLimits usual_limits() const;
  void run_step(const Plan& plan, std::size_t step, const PlanLimits& limits, Worker& worker,
                Caching caching);
  void compute(const Piece& piece, PlanLimits limits, Worker& worker, const Tile::Store& store,
               bool is_of_batch = false);
  void run_in_flight(const Plan& plan, const std::function<void()>& pulse);
  void produce(const Batch& batch, const PlanLimits& limits, Worker& worker);

  EngineOptions options_;
  std::int64_t read_size_ = PlanLimits().read_size;
  OpenFiles files_;
  ReadRunner::Shared shared_;
  Ledger& ledger_ = shared_.ledger;
  Tally& tally_ = shared_.tally;
  std::vector<Worker> workers_;
  SharedInputs shared_inputs_;
  // How many of the workers keep the cores busy: with a GPU, and now. The others are for slow
  // storage.
  std::size_t threads_with_gpu_ = 1;
  std::size_t threads_ = 1;
  std::vector<Device> gpus_;
  std::pmr::monotonic_buffer_resource name_arena_;
  std::pmr::unordered_map<const Entry*, std::pmr::string> names_{&name_arena_};
  std::mutex frames_mutex_;
  std::unordered_map<std::shared_ptr<const Frame>, StoredView> frames_;
};

}  // namespace shardwright
