#include "runtime/engine/local/engine.h"

#include <algorithm>
#include <unordered_set>

#include "shard/any_tensor.h"
#include "shard/crc.h"
#include "shard/fail.h"
#include "shard/geometry.h"
#include "shard/relay.h"
#include "shard/strided_loop.h"

namespace shardwright {
namespace {

constexpr std::int64_t kLeastMemory = std::int64_t{1} << 20;
// With a GPU, one thread is at the files while another waits for the bus.
constexpr std::size_t kLeastThreadsWithGpu = 2;

// The largest checksum block, which is never cut.
constexpr std::int64_t kLeastSlab = std::int64_t{1} << 20;

bool is_large(const Frame* frame) { return frame != nullptr && !frame->is_small(); }

class CountingSource final : public ByteSource {
 public:
  CountingSource(const File& file, Tally& tally, const FrameEdges* edges = nullptr)
      : file_(file), tally_(tally), edges_(edges) {}
  void read(std::int64_t offset, std::span<std::byte> out) const override {
    if (edges_ != nullptr && edges_->read(offset, out)) return;
    file_.read(offset, out);
    tally_.bytes_read += std::ssize(out);
    ++tally_.reads;
  }

 private:
  const File& file_;
  Tally& tally_;
  const FrameEdges* edges_;
};

}  // namespace

Engine::Engine(Stores stores, EngineOptions options)
    : options_(std::move(options)), files_(stores, options_.memory), shared_(options_.verify) {
  if (options_.memory < kLeastMemory) {
    fail<UsageError>("the memory budget is {} bytes, but must be at least 1 MiB", options_.memory);
  }
  threads_ = std::clamp<std::int64_t>(options_.threads, 1, options_.memory / kLeastMemory);
  const auto workers = static_cast<std::int64_t>(std::max(threads_, kLeastThreadsWithGpu));
  // A thread holds one read and one batch. Their size is a power of two, so that batches are whole
  // numbers of elements and of checksum blocks.
  while (2 * read_size_ * workers > options_.memory) read_size_ /= 2;
  threads_with_gpu_ = workers;
  add_workers(threads_with_gpu_);
}

void Engine::add_workers(std::size_t total) {
  while (workers_.size() < total) workers_.push_back({ReadRunner(shared_, slab_size()), {}, {}});
}

std::int64_t Engine::slab_size() const { return std::max(read_size_, kLeastSlab); }

void Engine::use(Device device) {
  if (device.is_host() || std::find(gpus_.begin(), gpus_.end(), device) != gpus_.end()) return;
  Gpu::of(device).driver().synchronize();
  threads_ = threads_with_gpu_;
  for (Worker& worker : std::span(workers_).first(threads_)) worker.runner.mover().reserve(device);
  gpus_.push_back(device);
}

void Engine::use_devices_of(const Value& tensor) {
  use(device_of(tensor));  // A rank without a shard has a device all the same.
  if (const auto* sharded = tensor.get_if<ShardedTensor>()) {
    for (const LocalShard& shard : sharded->local_shards()) use(shard.tensor.device());
  }
}

std::string_view Engine::name_of(const Entry& entry) const {
  const auto name = names_.find(&entry);
  return name == names_.end() ? std::string_view() : name->second;
}

void Engine::collect(const Entry& entry, std::string_view name, const Box& box,
                     const Destination& destination, std::vector<Piece>& pieces) {
  const std::size_t first = pieces.size();
  collect_pieces(entry, name, box, destination, pieces);
  const std::function count = [this](const Piece& piece) {
    if (piece.source.memory) return;
    tally_.bytes_needed += stored_bytes(piece);
  };
  for (const Piece& piece : std::span(pieces).subspan(first)) for_each_stored(piece, count);
}

void Engine::collect(const Entry& entry, const Box& box, const Tensor& target,
                     std::vector<Piece>& pieces) {
  shared_.fresh_pages.add(target);
  collect(entry, name_of(entry), box, destination_in(target), pieces);
}

void Engine::collect(const Entry& entry, std::string_view name, const Value& target,
                     std::vector<Piece>& pieces) {
  use_devices_of(target);
  for_each_local_shard(target, [&](const Box& box, const Tensor& memory) {
    shared_.fresh_pages.add(memory);
    collect(entry, name, box, destination_in(memory), pieces);
  });
}

void Engine::collect(const Batch& batch, std::byte* buffer, std::vector<Piece>& pieces) {
  for (const Slot& slot : batch.slots) {
    const Strides strides = row_major_strides(slot.box.shape, size_of(slot.entry->dtype));
    collect(*slot.entry, name_of(*slot.entry), slot.box, Destination{buffer, strides}, pieces);
    buffer += slot.nbytes();
    tally_.bytes_streamed += slot.nbytes();
  }
}

void Engine::synchronize() {
  for (const Device gpu : gpus_) Gpu::of(gpu).driver().synchronize();
}

StoredView Engine::resolve(const std::shared_ptr<const Frame>& frame, const SourceFile& file,
                           const FrameEdges* edges) {
  std::unique_lock lock(frames_mutex_);
  if (const auto known = frames_.find(frame); known != frames_.end()) return known->second;
  lock.unlock();
  StoredView view = frame->resolve(CountingSource(*files_.get(file), tally_, edges), file);
  lock.lock();
  return frames_.emplace(frame, std::move(view)).first->second;
}

void Engine::resolve_all(std::span<const Source> frames) {
  // So that the memory for their edges stays small.
  constexpr std::size_t kAtOnce = 1024;
  while (!frames.empty()) {
    const std::span<const Source> some = frames.first(std::min(frames.size(), kAtOnce));
    frames = frames.subspan(some.size());
    const std::map<std::string, FrameEdges> edges = fetch_edges(some);
    const auto read_header = [&](std::size_t /*worker*/, std::size_t i) {
      const auto own = edges.find(some[i].file->path);
      resolve(some[i].frame, *some[i].file, own != edges.end() ? &own->second : nullptr);
    };
    for_each(some.size(), std::max<std::size_t>(files_.limits().in_flight, threads_), read_header,
             options_.pulse);
  }
}

// Only for slow storage, where a request costs more than a few bytes that turn out to be unwanted.
std::map<std::string, FrameEdges> Engine::fetch_edges(std::span<const Source> frames) {
  std::map<std::string, FrameEdges> edges;
  std::vector<const SourceFile*> files;
  for (const Source& source : frames) {
    if (frames_.contains(source.frame)) continue;
    const auto [own, is_new] = edges.try_emplace(source.file->path);
    if (is_new) files.push_back(source.file.get());
    own->second.add(*source.frame);
  }
  std::vector<std::vector<ByteSource::Request>> of_file(files.size());
  overlap(files.size(), [&](std::size_t i) {
    if (const auto file = files_.get(*files[i]); !file->is_local())
      of_file[i] = edges.at(files[i]->path).requests(file->size());
  });
  std::vector<std::pair<const SourceFile*, ByteSource::Request>> all;
  for (std::size_t i = 0; i < files.size(); ++i) {
    for (const ByteSource::Request& request : of_file[i]) all.emplace_back(files[i], request);
  }
  overlap(all.size(), [&](std::size_t i) {
    const auto& [file, request] = all[i];
    CountingSource(*files_.get(*file), tally_).read(request.first, request.second);
  });
  return edges;
}

// A small frame is fetched whole, and its header is parsed then. A large one's is needed now, to
// know where its bytes are.
Plan Engine::plan_reads(std::vector<Piece> pieces, PlanLimits limits) {
  for (Piece& piece : pieces) {
    if (is_large(piece.source.frame.get()))
      apply_frame(piece, resolve(piece.source.frame, *piece.source.file));
    if (!options_.verify) piece.source.checksum = {};
  }
  limits.read_size = std::min(limits.read_size, files_.limits().size);
  limits.merge_gap = files_.limits().merge_gap;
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

// A local file is mapped, so nothing is gained by reading straight into the target.
PlanLimits Engine::usual_limits() const {
  return {.read_size = read_size_, .avoids_staging = files_.limits().in_flight > 1};
}

// The inputs of computed pieces are planned here only to be checked and counted.
Plan Engine::prepare(std::vector<Piece> pieces) {
  std::vector<Piece> inputs;
  for (const Piece& piece : pieces) {
    if (piece.source.computed)
      for_each_stored(piece, [&](const Piece& one) { inputs.push_back(one); });
  }
  const Plan of_inputs = inputs.empty() ? Plan() : plan_checked(std::move(inputs));
  Plan plan = plan_checked(std::move(pieces));
  plan.bytes_needed += of_inputs.bytes_needed;
  plan.bytes_for_computed = of_inputs.bytes_read();
  return plan;
}

Plan Engine::plan_checked(std::vector<Piece> pieces) {
  open_files_of(pieces);
  // The pieces of one frame are neighbours, and the first finds its header for all.
  std::vector<Source> frames;
  for (const Piece& piece : pieces) {
    use(piece.source.device);
    use(piece.target_device);
    if (is_large(piece.source.frame.get()) &&
        (frames.empty() || frames.back().frame != piece.source.frame))
      frames.push_back(piece.source);
  }
  resolve_all(frames);
  Plan plan = plan_reads(std::move(pieces), usual_limits());
  require_ranges(plan);
  return plan;
}

void Engine::prepare_stripe(std::vector<Piece> pieces, std::int64_t stripe_size, Plan& plan) {
  // On slow storage a stripe takes one request.
  Plan stripe = plan_reads(std::move(pieces), {.read_size = read_size_,
                                               .stripe = stripe_size,
                                               .avoids_staging = files_.limits().in_flight == 1});
  require_ranges(stripe);
  std::move(stripe.reads.begin(), stripe.reads.end(), std::back_inserter(plan.reads));
  std::move(stripe.copies.begin(), stripe.copies.end(), std::back_inserter(plan.copies));
  options_.pulse();
}

void Engine::run_step(const Plan& plan, std::size_t step, const PlanLimits& limits, Worker& worker,
                      Caching caching) {
  const auto copy = [&](const Piece& piece) { worker.runner.mover().copy(piece, caching); };
  if (step < plan.reads.size()) {
    const Read& read = plan.reads[step];
    if (read.end - read.begin > limits.read_size / 2) worker.scratch.shrink_to(0);
    worker.runner.run(read, *files_.get(read.file()), caching);
  } else if ((step -= plan.reads.size()) < plan.copies.size()) {
    shared_.fresh_pages.fault_in(plan.copies[step]);
    copy(plan.copies[step]);
  } else {
    compute(plan.computed[step - plan.copies.size()], limits, worker, copy);
  }
}

void Engine::produce(const Batch& batch, const PlanLimits& limits, Worker& worker) {
  const std::span<std::byte> bytes = worker.buffer.take(batch.nbytes());
  std::vector<Piece> pieces;
  collect(batch, bytes.data(), pieces);
  // Host memory that is in the right order already needs no copy.
  if (batch.consume && pieces.size() == 1 && pieces[0].source.memory &&
      pieces[0].source.device.is_host()) {
    Piece& only = pieces[0];
    simplify_axes(only.axes, size_of(only.conversion.stored()), size_of(only.conversion.result()));
    if (is_plain_run(only))
      return batch.consume({only.source.memory.get() + only.offset, bytes.size()});
  }
  const Plan plan = plan_reads(std::move(pieces), limits);
  const Caching caching = batch.consume ? Caching::cached : Caching::discarded;
  for (std::size_t step = 0; step < plan.steps() - plan.computed.size(); ++step)
    run_step(plan, step, limits, worker, caching);
  const auto copy = [&](const Piece& piece) { worker.runner.mover().copy(piece, caching); };
  for (const Piece& piece : plan.computed)
    compute(piece, limits, worker, copy, /*is_of_batch=*/true);
  if (batch.consume) batch.consume(bytes);
}

std::vector<std::uint32_t> Engine::digests(const std::vector<Slot>& slots) {
  std::vector<std::uint32_t> sums;
  if (!slots.empty()) stream(sum_slots(slots, sums));
  return sums;
}

std::vector<ColumnSums::Item> Engine::take_column_sums() {
  if (!shared_.column_sums) return {};
  std::vector<ColumnSums::Item> items = shared_.column_sums->take();
  shared_.column_sums.reset();
  return items;
}

// The sum must be of the very bytes that were copied, so those are not read again.
std::uint32_t Engine::sum_whole_rows(const ColumnSums::Item& item) {
  const auto& [path, begin, end, pitch] = item.rows;
  const std::int64_t own_end = item.columns.first + item.columns.width;
  ColumnCrc left(item.columns.first, pitch);
  ColumnCrc right(pitch - own_end, pitch);
  const std::int64_t most = std::max<std::int64_t>(kLeastMemory / pitch, 1) * pitch;
  for (std::int64_t at = begin; at < end; at += most) {
    const std::span<std::byte> rows = workers_[0].buffer.take(std::min(most, end - at));
    files_.get(*item.file)->read(at, rows);
    for (std::size_t row = 0; row < rows.size(); row += pitch) {
      left.add_row(rows.data() + row);
      right.add_row(rows.data() + row + own_end);
    }
    options_.pulse();
  }
  return crc32_of_zeros(end - begin) ^ left.term(pitch - item.columns.first) ^ item.columns.term ^
         right.term(0);
}

std::uint32_t Engine::sum_more(const std::string& path, std::int64_t begin, std::int64_t end) {
  const auto file = files_.get(ledger_.source_of(path));
  std::uint32_t sum = 0;
  for (std::int64_t at = begin; at < end; at += read_size_) {
    const std::span<std::byte> bytes = workers_[0].buffer.take(std::min(read_size_, end - at));
    file->read(at, bytes);
    sum = crc32_of(bytes, sum);
    options_.pulse();
  }
  return sum;
}

RankCost Engine::finish() {
  const auto files = files_.open_now();
  for_each(
      files.size(), files_.limits().in_flight,
      [&](std::size_t, std::size_t i) { files[i]->require_unchanged(); }, [] {});
  ledger_.settle();
  return {tally_.bytes_needed, tally_.bytes_read, tally_.bytes_unchecked, tally_.reads,
          files_.count()};
}

}  // namespace shardwright
