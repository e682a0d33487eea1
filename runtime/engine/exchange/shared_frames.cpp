#include "runtime/engine/exchange/shared_frames.h"

#include <algorithm>

#include "formats/registry/frames.h"

namespace shardwright {
namespace {

constexpr std::string_view kReadingHeaders = "reading the tensors' headers";

// A question is a path and a frame.
std::string question_about(const Source& source) {
  BinaryWriter out;
  out.text(source.file->path);
  source.frame->encode(out);
  return out.take();
}

std::string answer(std::string_view question, Engine& engine, OrderReader& reader) {
  BinaryReader in(question);
  const auto file = reader.file_at(std::string(in.text()));
  const StoredView view = engine.resolve(decode_frame(in), *file);
  BinaryWriter out;
  out.integer(view.offset);
  out.shape(view.strides);
  out.fixed(view.ops);
  out.fixed(view.source.checksum);
  return out.take();
}

StoredView decode_answer(std::string_view encoded) {
  BinaryReader in(encoded);
  StoredView view{.source = Source{},
                  .offset = in.integer(),
                  .strides = in.shape(),
                  .ops = in.fixed<ElementOps>()};
  view.source.checksum = in.fixed<Checksum>();
  return view;
}

// Rank 0's part. A request is the hidden files that its rank sees, and then its questions.
class Switchboard {
 public:
  /// Returns the questions for each rank.
  std::vector<std::string> deal(std::vector<std::string> requests) {
    requests_ = std::move(requests);
    std::map<std::string_view, std::vector<int>> viewers;
    std::map<std::string_view, std::vector<int>> askers;
    for (int rank = 0; rank < std::ssize(requests_); ++rank) {
      BinaryReader in(requests_[rank]);
      for (BinaryReader seen(in.text()); !seen.done();) viewers[seen.text()].push_back(rank);
      while (!in.done()) askers[in.text()].push_back(rank);
    }
    dealt_.resize(requests_.size());
    std::vector<BinaryWriter> out(requests_.size());
    for (const auto& [question, ranks] : askers) {
      const std::string_view path = BinaryReader(question).text();
      // If nobody sees the file, an asker will say so.
      const std::vector<int>& able = viewers.contains(path) ? viewers[path] : ranks;
      const int rank = *std::min_element(able.begin(), able.end(), [&](int a, int b) {
        return dealt_[a].size() < dealt_[b].size();
      });
      dealt_[rank].push_back(question);
      out[rank].text(question);
    }
    return taken(out);
  }

  /// Returns each rank's answers, in the order of its questions.
  std::vector<std::string> forward(const std::vector<std::string>& answers) const {
    std::unordered_map<std::string_view, std::string_view> known;
    for (std::size_t rank = 0; rank < answers.size(); ++rank) {
      BinaryReader in(answers[rank]);
      for (const std::string_view question : dealt_[rank]) known.emplace(question, in.text());
    }
    std::vector<BinaryWriter> out(requests_.size());
    for (std::size_t rank = 0; rank < requests_.size(); ++rank) {
      BinaryReader in(requests_[rank]);
      for (in.text(); !in.done();) out[rank].text(known.at(in.text()));
    }
    return taken(out);
  }

 private:
  static std::vector<std::string> taken(std::vector<BinaryWriter>& writers) {
    std::vector<std::string> texts;
    for (BinaryWriter& writer : writers) texts.push_back(writer.take());
    return texts;
  }

  std::vector<std::string> requests_;
  std::vector<std::vector<std::string_view>> dealt_;
};

}  // namespace

void resolve_frames_together(Communicator& group, Stores stores, Engine& engine,
                             OrderReader& reader, const std::set<std::string>& hidden,
                             const std::function<std::vector<Piece*>()>& pieces) {
  std::map<std::string, std::vector<Piece*>> waiting;
  const auto ask = [&] {
    for (Piece* piece : pieces()) waiting[question_about(piece->source)].push_back(piece);
    BinaryWriter seen;
    for (const std::string& path : hidden) {
      if (stores.at(path).kind(path) != PathKind::missing) seen.text(path);
    }
    BinaryWriter out;
    out.text(seen.bytes());
    for (const auto& question : waiting) out.text(question.first);
    return out.take();
  };
  Switchboard switchboard;
  const std::string questions = group.deal(
      kReadingHeaders, ask,
      [&](std::vector<std::string>& requests) { return switchboard.deal(std::move(requests)); });

  const auto answer_own = [&] {
    BinaryWriter out;
    for (BinaryReader in(questions); !in.done(); group.pulse())
      out.text(answer(in.text(), engine, reader));
    return out.take();
  };
  const std::string answers =
      group.deal(kReadingHeaders, answer_own,
                 [&](std::vector<std::string>& of_ranks) { return switchboard.forward(of_ranks); });

  BinaryReader in(answers);
  for (const auto& question : waiting) {
    const StoredView view = decode_answer(in.text());
    for (Piece* piece : question.second) apply_frame(*piece, view);
  }
}

}  // namespace shardwright
