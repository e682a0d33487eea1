#include "runtime/engine/exchange/read_survey.h"

#include <algorithm>
#include <unordered_set>

#include "formats/store/urls.h"
#include "shard/fail.h"
#include "shard/relay.h"

namespace shardwright {
namespace {

void merge_surveys(ReadSurvey& all, ReadSurvey&& later) {
  if (later.mode != all.mode)
    fail<UsageError>("ranks {} and {} ask for different read modes", all.rank, later.rank);
  all.stripe = std::min(all.stripe, later.stripe);
  all.memory = std::min(all.memory, later.memory);
  all.computed_bytes += later.computed_bytes;
  all.has_held |= later.has_held;
  all.has_large_frame |= later.has_large_frame;
  all.has_gpu |= later.has_gpu;
  all.has_network_file |= later.has_network_file;
  all.has_remote_file |= later.has_remote_file;
  all.hidden.merge(later.hidden);
}

}  // namespace

bool has_large_frame(const Piece& piece) {
  const Frame* frame = piece.source.frame.get();
  return frame != nullptr && !frame->is_small() && !frame->is_encoded;
}

ReadSurvey survey_reads(Communicator& group, Stores stores, Engine& engine, ReadMode mode,
                        const std::function<const std::vector<Piece>&()>& pieces) {
  const bool spans_hosts = group.topology().hosts > 1;
  const auto survey_own = [&] {
    ReadSurvey own{group.rank(), mode, engine.read_size() / 2, engine.options().memory};
    std::unordered_set<std::string_view> seen;
    std::vector<std::shared_ptr<const SourceFile>> files;
    const auto note_source = [&](const Piece& piece) {
      own.has_held |= piece.source.held != nullptr;
      const auto& file = piece.source.file;
      if (file && !seen.contains(file->path)) seen.insert(files.emplace_back(file)->path);
    };
    for (const Piece& piece : pieces()) {
      engine.use(piece.target_device);
      own.has_gpu |= !piece.target_device.is_host();
      own.has_large_frame |= has_large_frame(piece);
      note_source(piece);
      if (!piece.source.computed) continue;
      for_each_stored(piece, [&](const Piece& input) {
        engine.use(input.source.device);
        note_source(input);
        own.computed_bytes += stored_bytes(input);
      });
    }
    std::mutex mutex;
    engine.overlap(files.size(), [&](std::size_t i) {
      const std::string& path = files[i]->path;
      // All ranks see the same behind a URL, so what is missing there is an error.
      const bool is_hidden = !is_url(path) && stores.files().kind(path) == PathKind::missing;
      const bool may_share = mode == ReadMode::automatic && (spans_hosts || is_url(path));
      const bool is_remote = !is_hidden && may_share && !engine.open(*files[i])->is_local();
      const std::lock_guard lock(mutex);
      if (is_hidden) own.hidden.insert(path);
      own.has_network_file |= is_remote;
      own.has_remote_file |= is_remote && is_url(path);
    });
    return own;
  };
  return group.reduce(kPlanningReads, survey_own, merge_surveys);
}

}  // namespace shardwright
