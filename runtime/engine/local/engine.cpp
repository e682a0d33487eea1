#include "runtime/engine/local/engine.h"

#include <algorithm>
#include <thread>
#include <unordered_set>

#include "shard/any_tensor.h"
#include "shard/crc.h"
#include "shard/fail.h"
#include "shard/geometry.h"
#include "shard/labels.h"
#include "shard/relay.h"
#include "shard/strided_loop.h"

namespace shardwright {
namespace {

constexpr std::int64_t kLeastMemory = std::int64_t{1} << 20;
// With a GPU, one thread is at the files while another waits for the bus.
constexpr std::size_t kLeastThreadsWithGpu = 2;
// How many requests a rank keeps in flight where storage is slow to answer.
constexpr std::size_t kMostRequests = 32;
// The largest checksum block, which is never cut.
constexpr std::int64_t kLeastSlab = std::int64_t{1} << 20;

bool is_large(const Frame* frame) { return frame != nullptr && !frame->is_small(); }

class CountingSource final : public ByteSource {
 public:
  CountingSource(const File& file, Tally& tally) : file_(file), tally_(tally) {}
  void read(std::int64_t offset, std::span<std::byte> out) const override {
    file_.read(offset, out);
    tally_.bytes_read += std::ssize(out);
    ++tally_.reads;
  }

 private:
  const File& file_;
  Tally& tally_;
};

}  // namespace

Engine::Engine(Stores stores, EngineOptions options)
    : options_(std::move(options)), files_(stores, options_.memory) {
  if (options_.memory < kLeastMemory) {
    fail<UsageError>("the memory budget is {} bytes, but must be at least 1 MiB", options_.memory);
  }
  threads_ = std::clamp<std::int64_t>(options_.threads, 1, options_.memory / kLeastMemory);
  const auto workers = static_cast<std::int64_t>(std::max(threads_, kLeastThreadsWithGpu));
  // A thread holds one read and one extent. Their size is a power of two, so that extents are whole
  // numbers of elements and of checksum blocks.
  while (2 * limits_.read_size * workers > options_.memory) limits_.read_size /= 2;
  threads_with_gpu_ = workers;
  while (workers_.size() < std::max(threads_with_gpu_, kMostRequests)) {
    workers_.push_back({ReadRunner(options_.verify, ledger_, tally_, slab_size()), {}});
  }
}

std::int64_t Engine::slab_size() const { return std::max(limits_.read_size, kLeastSlab); }

void Engine::use(Device device) {
  if (device.is_host() || std::find(gpus_.begin(), gpus_.end(), device) != gpus_.end()) return;
  Gpu::of(device).driver().synchronize();
  threads_ = threads_with_gpu_;
  for (Worker& worker : std::span(workers_).first(threads_)) worker.runner.mover().reserve(device);
  gpus_.push_back(device);
}

void Engine::work(std::size_t threads, const std::function<bool(Worker&)>& step,
                  const std::function<void()>& pulse) {
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
  const auto attempt = [&](const auto& action) {
    try {
      action();
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };
  const auto loop = [&, labels = profile::thread_labels](std::size_t index) {
    const profile::Labelled labelled(labels);
    attempt([&] {
      while (!failed && step(workers_[index])) {
        if (index == 0) pulse();
      }
    });
    attempt([&] { workers_[index].runner.mover().finish(); });
  };
  {
    std::vector<std::jthread> helpers;
    for (std::size_t i = 1; i < threads; ++i) helpers.emplace_back(loop, i);
    loop(0);
  }
  if (failure) std::rethrow_exception(failure);
}

void Engine::for_each(std::size_t count, const std::function<void(Worker&, std::size_t)>& step,
                      const std::function<void()>& pulse) {
  std::atomic<std::size_t> next = 0;
  work(
      std::min(count, threads_),
      [&](Worker& worker) {
        const std::size_t index = next++;
        if (index < count) step(worker, index);
        return index < count;
      },
      pulse);
}

void Engine::overlap(std::size_t count, const std::function<void(std::size_t)>& request) {
  std::atomic<std::size_t> next = 0;
  const auto step = [&](Worker&) {
    const std::size_t index = next++;
    if (index < count) request(index);
    return index < count;
  };
  work(std::min(count, kMostRequests), step, options_.pulse);
}

void Engine::collect(const Entry& entry, const Box& box, const Destination& destination,
                     std::vector<Piece>& pieces) {
  const auto name = names_.find(&entry);
  const std::size_t first = pieces.size();
  collect_pieces(entry, name == names_.end() ? std::string_view() : name->second, box, destination,
                 pieces);
  for (const Piece& piece : std::span(pieces).subspan(first)) {
    if (piece.source.memory) continue;
    tally_.bytes_needed += element_count(piece.axes) * size_of(piece.conversion.stored());
  }
}

void Engine::collect(const Entry& entry, const Box& box, const Tensor& target,
                     std::vector<Piece>& pieces) {
  collect(entry, box, destination_in(target), pieces);
}

void Engine::collect(const Entry& entry, const Value& target, std::vector<Piece>& pieces) {
  use(device_of(target));
  for_each_local_shard(
      target, [&](const Box& box, const Tensor& memory) { collect(entry, box, memory, pieces); });
}

void Engine::synchronize() {
  for (const Device gpu : gpus_) Gpu::of(gpu).driver().synchronize();
}

StoredView Engine::resolve(const std::shared_ptr<const Frame>& frame, const SourceFile& file) {
  std::unique_lock lock(frames_mutex_);
  if (const auto known = frames_.find(frame); known != frames_.end()) return known->second;
  lock.unlock();
  StoredView view = frame->resolve(CountingSource(*files_.get(file), tally_), file);
  lock.lock();
  return frames_.emplace(frame, std::move(view)).first->second;
}

void Engine::resolve_if_large(Piece& piece) {
  if (is_large(piece.source.frame.get()))
    apply_frame(piece, resolve(piece.source.frame, *piece.source.file));
}

Plan Engine::plan_resolved(std::vector<Piece> pieces, const PlanLimits& limits) {
  if (!options_.verify) {
    for (Piece& piece : pieces) piece.source.checksum = {};
  }
  return make_plan(std::move(pieces), limits);
}

void Engine::require_ranges(const Plan& plan) {
  for (const Read& read : plan.reads) {
    files_.get(read.file())->require_range(read.begin, read.end - read.begin);
  }
}

void Engine::open_files_of(const std::vector<Piece>& pieces) {
  std::vector<const SourceFile*> files;
  std::unordered_set<std::string_view> seen;
  for (const Piece& piece : pieces) {
    const SourceFile* file = piece.source.file.get();
    if (file == nullptr || (!files.empty() && file == files.back()) ||
        files.size() == OpenFiles::kMostOpen)
      continue;
    if (!file->encoding && seen.insert(file->path).second) files.push_back(file);
  }
  overlap(files.size(), [&](std::size_t i) { files_.get(*files[i]); });
}

Plan Engine::prepare(std::vector<Piece> pieces) {
  std::vector<Piece*> framed;
  for (Piece& piece : pieces) {
    use(piece.source.device);
    use(piece.target_device);
    if (is_large(piece.source.frame.get())) framed.push_back(&piece);
  }
  open_files_of(pieces);
  // The pieces of one frame are neighbours, and the first finds its header for all.
  std::vector<Piece*> firsts;
  std::ranges::unique_copy(framed, std::back_inserter(firsts), {},
                           [](const Piece* piece) { return piece->source.frame.get(); });
  const auto read_header = [&](std::size_t i) {
    resolve(firsts[i]->source.frame, *firsts[i]->source.file);
  };
  if (files_.has_remote()) {
    overlap(firsts.size(), read_header);
  } else {
    for_each(
        firsts.size(), [&](Worker&, std::size_t i) { read_header(i); }, options_.pulse);
  }
  for (Piece* piece : framed) resolve_if_large(*piece);
  Plan plan = plan_resolved(std::move(pieces), limits_);
  require_ranges(plan);
  return plan;
}

void Engine::prepare_stripe(std::vector<Piece> pieces, Plan& plan) {
  for (Piece& piece : pieces) resolve_if_large(piece);
  PlanLimits limits = limits_;
  limits.whole_rows = false;
  Plan stripe = plan_resolved(std::move(pieces), limits);
  require_ranges(stripe);
  std::move(stripe.reads.begin(), stripe.reads.end(), std::back_inserter(plan.reads));
  std::move(stripe.copies.begin(), stripe.copies.end(), std::back_inserter(plan.copies));
  options_.pulse();
}

void Engine::run_step(const Plan& plan, std::size_t step, Worker& worker, Caching caching) {
  if (step < plan.reads.size()) {
    const Read& read = plan.reads[step];
    worker.runner.run(read, *files_.get(read.file()), caching);
  } else {
    worker.runner.mover().copy(plan.copies[step - plan.reads.size()], caching);
  }
}

// Every worker keeps a request in flight. Only as many as the memory allows take the reads that
// need a large buffer, and they take those first.
void Engine::run_remote(const Plan& plan, const std::function<void()>& pulse) {
  const std::int64_t small = options_.memory / 4 / std::ssize(workers_);
  const std::int64_t large_workers =
      std::max<std::int64_t>(options_.memory * 3 / 4 / limits_.read_size, 1);
  std::array<std::vector<std::size_t>, 2> queues;
  for (std::size_t step = 0; step < plan.reads.size() + plan.copies.size(); ++step) {
    const Read* read = step < plan.reads.size() ? &plan.reads[step] : nullptr;
    const bool is_light =
        read != nullptr && (read->end - read->begin <= small ||
                            (read->parts.size() == 1 && read->parts[0].is_verbatim()));
    queues[is_light ? 1 : 0].push_back(step);
  }
  std::array<std::atomic<std::size_t>, 2> next{};
  const auto step = [&](Worker& worker) {
    for (std::size_t queue = &worker - workers_.data() < large_workers ? 0 : 1; queue < 2;
         ++queue) {
      const std::size_t index = next[queue]++;
      if (index >= queues[queue].size()) continue;
      run_step(plan, queues[queue][index], worker, Caching::streaming);
      return true;
    }
    return false;
  };
  work(std::min(workers_.size(), queues[0].size() + queues[1].size()), step, pulse);
}

void Engine::run(const Plan& plan, const std::function<void()>& pulse) {
  // A compressed stream is best read in order, and a GPU's workers each hold pinned memory.
  const auto is_encoded = [](const Read& read) { return read.file().encoding.has_value(); };
  if (files_.has_remote() && gpus_.empty() && std::ranges::none_of(plan.reads, is_encoded))
    return run_remote(plan, pulse);
  for_each(
      plan.reads.size() + plan.copies.size(),
      [&](Worker& worker, std::size_t step) { run_step(plan, step, worker, Caching::streaming); },
      pulse);
}

void Engine::produce(const Extent& extent, Worker& worker) {
  std::int64_t size = 0;
  for (const Slot& slot : extent.slots) size += slot.nbytes();
  tally_.bytes_streamed += size;
  const std::span<std::byte> bytes = worker.extent.take(size);
  std::vector<Piece> pieces;
  std::byte* next = bytes.data();
  for (const Slot& slot : extent.slots) {
    collect(*slot.entry, slot.box,
            Destination{next, row_major_strides(slot.box.shape, size_of(slot.entry->dtype))},
            pieces);
    next += slot.nbytes();
  }
  if (pieces.size() == 1 && pieces[0].source.memory && pieces[0].source.device.is_host()) {
    Piece& only = pieces[0];
    simplify_axes(only.axes, size_of(only.conversion.stored()), size_of(only.conversion.result()));
    if (is_plain_run(only))
      return extent.consume({only.source.memory.get() + only.offset, bytes.size()});
  }
  for (Piece& piece : pieces) resolve_if_large(piece);
  const Plan plan = plan_resolved(std::move(pieces), limits_);
  for (std::size_t step = 0; step < plan.reads.size() + plan.copies.size(); ++step) {
    run_step(plan, step, worker, Caching::cached);
  }
  extent.consume(bytes);
}

void Engine::stream(const std::function<std::optional<Extent>()>& next) {
  std::mutex turn;
  work(
      threads_,
      [&](Worker& worker) {
        std::unique_lock lock(turn);
        const std::optional<Extent> extent = next();
        lock.unlock();
        if (extent) produce(*extent, worker);
        return extent.has_value();
      },
      options_.pulse);
}

std::vector<std::uint32_t> Engine::digests(const std::vector<Slot>& slots) {
  struct Stretch {
    std::size_t slot;
    std::int64_t begin;
    std::int64_t end;
    std::uint32_t crc = 0;
  };
  std::vector<Stretch> stretches;
  for (std::size_t i = 0; i < slots.size(); ++i) {
    const std::int64_t size = slots[i].nbytes();
    for (std::int64_t at = 0; at < size; at += extent_size()) {
      stretches.push_back({i, at, std::min(at + extent_size(), size)});
    }
  }
  for_each(
      stretches.size(),
      [&](Worker& worker, std::size_t i) {
        Stretch& stretch = stretches[i];
        Extent extent{{}, [&](std::span<const std::byte> bytes) { stretch.crc = crc32_of(bytes); }};
        slots[stretch.slot].append_range(stretch.begin, stretch.end, extent.slots);
        produce(extent, worker);
      },
      options_.pulse);
  std::vector<std::uint32_t> sums(slots.size());
  for (const Stretch& stretch : stretches) {
    sums[stretch.slot] = crc32_join(sums[stretch.slot], stretch.crc, stretch.end - stretch.begin);
  }
  return sums;
}

RankCost Engine::finish() {
  files_.require_unchanged();
  ledger_.settle();
  return {tally_.bytes_needed, tally_.bytes_read, tally_.bytes_unchecked, tally_.reads,
          files_.count()};
}

}  // namespace shardwright
