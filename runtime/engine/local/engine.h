#pragma once

#include <functional>
#include <memory_resource>
#include <optional>
#include <unordered_map>

#include <shardwright/report.h>

#include <shardwright/value.h>

#include "runtime/engine/local/open_files.h"
#include "runtime/engine/local/read_runner.h"
#include "shard/layout.h"

namespace shardwright {

struct EngineOptions {
  /// The most bytes staged or mapped at once, over all threads.
  std::int64_t memory = std::int64_t{32} << 20;
  int threads = 1;
  bool verify = true;
  /// Called on the caller's thread between steps. What it throws stops the work.
  std::function<void()> pulse = [] {};
};

/// Boxes that the engine lays end to end, row-major, and hands over.
struct Extent {
  std::vector<Slot> slots;
  /// Called on any thread; the bytes last for the call.
  std::function<void(std::span<const std::byte>)> consume;
};

/// Moves all payload, for one job on one rank. Not collective, and for one caller at a time.
class Engine {
 public:
  Engine(Stores stores, EngineOptions options);

  /// Tells what messages should call an entry.
  void set_name(const Entry& entry, std::string_view name) { names_.try_emplace(&entry, name); }
  /// Appends the pieces that fill `target` with a box of an entry, which has its dtype.
  void collect(const Entry& entry, const Box& box, const Tensor& target,
               std::vector<Piece>& pieces);
  /// The same for all that this rank holds of a tensor of any kind, whose device it starts to use.
  void collect(const Entry& entry, const Value& target, std::vector<Piece>& pieces);
  /// Gets ready to move a device's memory: waits for the caller's work on it, and takes buffers.
  /// prepare() does this for its pieces.
  void use(Device device);
  const std::vector<Device>& gpus() const { return gpus_; }
  std::shared_ptr<const File> open(const SourceFile& file) { return files_.get(file); }

  /// Calls `request` for each number below `count`, many at once. It is for calls that wait for
  /// storage and need no buffer.
  void overlap(std::size_t count, const std::function<void(std::size_t)>& request);

  /// Waits for the caller's work on every GPU in use.
  void synchronize();
  /// Reads a frame's header, unless that has been done. Thread-safe.
  StoredView resolve(const std::shared_ptr<const Frame>& frame, const SourceFile& file);

  /// Reads the headers of large frames, makes the plan, and checks that the files are there and
  /// long enough. Touches no target.
  Plan prepare(std::vector<Piece> pieces);
  /// The same for the pieces that ranks want of one stripe of a file, reading nothing beyond it.
  /// Appends to `plan`. The devices are in use already.
  void prepare_stripe(std::vector<Piece> pieces, Plan& plan);
  void run(const Plan& plan) { run(plan, options_.pulse); }
  /// For a caller's thread that must not call the options' `pulse`.
  void run(const Plan& plan, const std::function<void()>& pulse);

  bool verifies() const { return options_.verify; }
  std::int64_t memory() const { return options_.memory; }
  /// The size that no stripe should exceed.
  std::int64_t stripe_size() const { return limits_.read_size / 2; }
  /// For a Mover.
  std::int64_t slab_size() const;
  /// The size that no extent should exceed.
  std::int64_t extent_size() const { return limits_.read_size; }
  /// Produces each extent that `next` gives, until it gives none. `next` is called by one thread at
  /// a time.
  void stream(const std::function<std::optional<Extent>()>& next);
  /// Of the extents that have been started. Any thread may ask.
  std::int64_t bytes_streamed() const { return tally_.bytes_streamed; }
  /// The CRC-32 of each slot's row-major bytes.
  std::vector<std::uint32_t> digests(const std::vector<Slot>& slots);

  /// Ends the reading: checks that no file changed meanwhile, and the sums that this rank can join
  /// alone. What is left in ledger() counts as unverified only once all ranks have been heard.
  RankCost finish();
  Ledger& ledger() { return ledger_; }

 private:
  struct Worker {
    ReadRunner runner;
    Buffer extent;
  };

  /// Calls `step` on up to `threads` threads, the caller's among them, until it returns false.
  void work(std::size_t threads, const std::function<bool(Worker&)>& step,
            const std::function<void()>& pulse);
  void for_each(std::size_t count, const std::function<void(Worker&, std::size_t)>& step,
                const std::function<void()>& pulse);
  void collect(const Entry& entry, const Box& box, const Destination& destination,
               std::vector<Piece>& pieces);
  void open_files_of(const std::vector<Piece>& pieces);
  void resolve_if_large(Piece& piece);
  Plan plan_resolved(std::vector<Piece> pieces, const PlanLimits& limits);
  void require_ranges(const Plan& plan);
  void run_remote(const Plan& plan, const std::function<void()>& pulse);
  void run_step(const Plan& plan, std::size_t step, Worker& worker, Caching caching);
  void produce(const Extent& extent, Worker& worker);

  EngineOptions options_;
  PlanLimits limits_;
  OpenFiles files_;
  Ledger ledger_;
  Tally tally_;
  std::vector<Worker> workers_;
  // How many of the workers run at once: with a GPU, and now. The others are for slow storage.
  std::size_t threads_with_gpu_ = 1;
  std::size_t threads_ = 1;
  std::vector<Device> gpus_;
  std::pmr::monotonic_buffer_resource name_arena_;
  std::pmr::unordered_map<const Entry*, std::pmr::string> names_{&name_arena_};
  std::mutex frames_mutex_;
  std::unordered_map<std::shared_ptr<const Frame>, StoredView> frames_;
};

}  // namespace shardwright
