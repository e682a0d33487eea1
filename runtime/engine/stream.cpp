// How a job goes over payload that does not stay in memory.
//
// Usually each rank can reach all that it needs, and its threads run on at their own pace. If not,
// or if ranks would read the same bytes over a network, the ranks go in lockstep: each takes a
// bufferful of batches, and they fill those buffers together as they would the targets of a load.
#include <algorithm>
#include <utility>

#include "runtime/engine/exchange/read_survey.h"
#include "runtime/engine/exchange/stripe_readers.h"
#include "runtime/engine/job.h"
#include "shard/strided_loop.h"

namespace shardwright {
namespace {

// A multiple of every element size.
constexpr std::int64_t kBatchAlignment = 64;

constexpr std::int64_t kMostOfHeldBytes = std::int64_t{16} << 20;

// What a rank's streams will read.
struct Preview {
  /// One for each file. Keeping all would take memory in proportion to the
  /// job.
  std::vector<Piece> pieces;
  std::vector<Source> frames;
  /// The bytes that are wanted, and those of the files that they are spread over.
  std::array<std::int64_t, 2> wanted_and_spanned{};
  bool has_computed = false;
};

Preview preview_of(const Job::Sources& sources, const Engine& engine) {
  Preview preview;
  std::set<std::string> paths;

  const std::function add = [&](const Piece& piece) {
    const SourceFile* file = piece.source.file.get();
    if (file == nullptr) return;
    const std::int64_t element = size_of(piece.conversion.stored());
    preview.wanted_and_spanned[0] += element_count(piece.axes) * element;
    preview.wanted_and_spanned[1] += source_span(piece.axes, element);
    if (paths.insert(file->path).second) preview.pieces.push_back(piece);
    if (has_large_frame(piece)) preview.frames.push_back(piece.source);
  };
  sources([&](const BatchSource& next) {
    while (const std::optional<Batch> batch = next(std::int64_t{1} << 60)) {
      for (const auto& [entry, box] : batch->slots) {
        std::vector<Piece> pieces;
        collect_pieces(*entry, engine.name_of(*entry), box, {nullptr, Strides(box.shape.size())},
                       pieces);
        for (const Piece& piece : pieces) {
          preview.has_computed |= piece.source.computed != nullptr;
          for_each_stored(piece, add);
        }
      }
    }
  });
  return preview;
}

}  // namespace

bool Job::needs_lockstep(const Sources& sources, std::vector<Source>& frames) {
  Preview preview;
  const ReadSurvey all =
      survey_reads(group_, stores_, *engine_, mode_, [&]() -> const std::vector<Piece>& {
        return (preview = preview_of(sources, *engine_)).pieces;
      });
  streams_computed_ = preview.has_computed;
  compare_copies(preview.pieces);
  if (find_held || (mode_ == ReadMode::shared && group_.size() > 1)) return true;
  frames = std::move(preview.frames);
  if (all.hidden.empty()) engine_->open_files_of(preview.pieces);
  // For a file that no rank sees, the rank that needs it gets the usual error.
  const auto can_help = [&] {
    return std::ranges::any_of(all.hidden, [&](const std::string& path) {
      return stores_.files().kind(path) != PathKind::missing;
    });
  };
  if (!all.hidden.empty() &&
      group_.reduce(kPlanningReads, can_help, [](bool& any, bool later) { any = any || later; }))
    return true;
  if (!all.has_network_file) return false;
  // Ranks have different elements to read. They meet in the files where they take columns.
  return group_.reduce(
      kPlanningReads, [&] { return preview.wanted_and_spanned; },
      [](auto& sum, auto later) {
        sum = {sum[0] + later[0], sum[1] + later[1]};
      },
      [](auto sum) {
        return static_cast<double>(sum[1]) > kLeastOverlap * static_cast<double>(sum[0]);
      });
}

void Job::with_streams(const Sources& sources, const std::function<void(const Stream&)>& body) {
  std::vector<Source> frames;
  is_in_lockstep_ = needs_lockstep(sources, frames);
  body([&](const BatchSource& next) {
    is_in_lockstep_ ? stream_in_lockstep(next) : engine_->stream(next, frames);
  });
  if (is_in_lockstep_) serve_others();
}

void Job::stream(const BatchSource& next) {
  with_streams([&](const Stream& preview) { preview(BatchSource(next)); },
               [&](const Stream& stream) { stream(next); });
}

void Job::stream_in_lockstep(const BatchSource& next) {
  // The exchange's buffers take half of the memory, and the scratch of computed pieces a quarter.
  // Other ranks' memory answers at once, so more than a little gains nothing there.
  const std::int64_t capacity = std::min(engine_->options().memory / (streams_computed_ ? 4 : 2),
                                         find_held ? kMostOfHeldBytes : engine_->options().memory);
  const std::int64_t most = engine_->read_size() / 4;
  Buffer memory;
  const std::span<std::byte> buffer = memory.take(capacity);
  while (true) {
    std::vector<std::pair<Batch, std::span<std::byte>>> batches;
    std::vector<Piece> pieces;
    for (std::int64_t used = 0; used + most <= capacity;) {
      std::optional<Batch> batch = next(most);
      if (!batch) break;
      const std::int64_t size = batch->nbytes();
      engine_->collect(*batch, &buffer[used], pieces);
      batches.emplace_back(std::move(*batch), buffer.subspan(used, size));
      used += (size + kBatchAlignment - 1) / kBatchAlignment * kBatchAlignment;
    }
    if (batches.empty()) return;
    fetch_if_anyone_asks(true, std::move(pieces));
    const auto consume = [&](std::size_t i) {
      if (const auto& [batch, bytes] = batches[i]; batch.consume) batch.consume(bytes);
    };
    if (consumers_may_wait) {
      engine_->overlap(batches.size(), consume);
    } else {
      for (std::size_t i = 0; i < batches.size(); ++i) consume(i);
    }
  }
}

}  // namespace shardwright
