// Two rounds. In the first, ranks name the frames that they need, and rank 0 gives each frame to
// one rank to read. In the second, those ranks send the headers, and rank 0 passes them on.
#include "runtime/engine/exchange/shared_frames.h"

#include <algorithm>

#include "runtime/engine/exchange/read_survey.h"

namespace shardwright {
namespace {

constexpr std::string_view kReadingHeaders = "reading the tensors' headers";

// These sort in the order of each file.
struct FrameName {
  std::string path;
  std::int64_t offset = 0;
  std::string encoded;

  friend auto operator<=>(const FrameName&, const FrameName&) = default;
};

struct HeaderRequest {
  std::vector<FrameName> frames;
  /// The files that this rank sees, of those that others cannot.
  std::vector<std::string> can_read;
};

// A StoredView of a file that both ends know.
struct FrameHeader {
  std::int64_t offset = 0;
  Strides strides;
  ElementOps ops;
  Checksum checksum;
};
using FrameHeaders = std::map<FrameName, FrameHeader>;

// For each rank, the frames whose headers it is to read.
std::vector<std::vector<FrameName>> assign_frames(const std::vector<HeaderRequest>& requests) {
  std::map<std::string, std::vector<int>> viewers;
  std::map<FrameName, std::vector<int>> askers;
  for (int rank = 0; rank < std::ssize(requests); ++rank) {
    for (const std::string& path : requests[rank].can_read) viewers[path].push_back(rank);
    for (const FrameName& frame : requests[rank].frames) askers[frame].push_back(rank);
  }
  std::vector<std::vector<FrameName>> assigned(requests.size());
  // Neighbours in a file share a request, so a rank gets several in a row.
  constexpr std::size_t kInARow = 16;
  int reader = -1;
  for (const auto& [frame, ranks] : askers) {
    // If nobody sees the file, an asker will say so.
    const std::vector<int>& able = viewers.contains(frame.path) ? viewers[frame.path] : ranks;
    if (!std::ranges::binary_search(able, reader) || assigned[reader].size() % kInARow == 0)
      reader = std::ranges::min(able, {}, [&](int one) { return assigned[one].size(); });
    assigned[reader].push_back(frame);
  }
  return assigned;
}

}  // namespace

void resolve_frames_together(Communicator& group, Stores stores, Engine& engine,
                             OrderReader& reader, const std::set<std::string>& hidden,
                             std::vector<Piece>& pieces,
                             const std::function<bool(const std::string&)>& is_shared) {
  std::map<FrameName, std::vector<Piece*>> waiting;
  const auto ask = [&] {
    for (Piece& piece : pieces) {
      if (!has_large_frame(piece) || !is_shared(piece.source.file->path)) continue;
      const Frame* frame = piece.source.frame.get();
      waiting[{piece.source.file->path, frame->offset, encode_frame(frame)}].push_back(&piece);
    }
    HeaderRequest request;
    for (const auto& frame : waiting) request.frames.push_back(frame.first);
    for (const std::string& path : hidden) {
      if (stores.files().kind(path) != PathKind::missing) request.can_read.push_back(path);
    }
    return request;
  };
  std::vector<HeaderRequest> requests;  // On rank 0.
  const std::vector<FrameName> to_read = group.scatter(
      kReadingHeaders, ask,
      [&](std::vector<HeaderRequest>&& all) { return assign_frames(requests = std::move(all)); });

  const auto read_own = [&] {
    std::vector<Source> frames;
    for (const auto& [path, offset, frame] : to_read) {
      const auto file = reader.file_at(path);
      frames.push_back({.file = file, .frame = reader.frame_in(*file, frame)});
    }
    engine.resolve_all(frames);
    FrameHeaders headers;
    for (std::size_t i = 0; i < frames.size(); ++i) {
      const StoredView view = engine.resolve(frames[i].frame, *frames[i].file);
      headers[to_read[i]] = {view.offset, view.strides, view.ops, view.source.checksum};
    }
    return headers;
  };
  const auto pass_on = [&](std::vector<FrameHeaders>&& read) {
    FrameHeaders all;
    for (FrameHeaders& some : read) all.merge(some);
    std::vector<FrameHeaders> answers(requests.size());
    for (std::size_t rank = 0; rank < requests.size(); ++rank) {
      for (const FrameName& name : requests[rank].frames) answers[rank][name] = all.at(name);
    }
    return answers;
  };
  for (const auto& [name, header] : group.scatter(kReadingHeaders, read_own, pass_on)) {
    const StoredView view{Source{.checksum = header.checksum}, header.offset, header.strides,
                          header.ops};
    for (Piece* piece : waiting[name]) apply_frame(*piece, view);
  }
}

}  // namespace shardwright
