#include "runtime/engine/job.h"

#include <algorithm>
#include <utility>

#include "runtime/engine/exchange/copies.h"
#include "runtime/engine/exchange/directory.h"
#include "runtime/engine/exchange/needs.h"
#include "runtime/engine/exchange/negotiation.h"
#include "runtime/engine/exchange/shared_frames.h"
#include "runtime/engine/exchange/snapshots.h"
#include "shard/fail.h"
#include "shard/relay.h"
#include "shard/strided_loop.h"

namespace shardwright {
namespace {

constexpr std::string_view kPlanningReads = "planning the reads";
constexpr std::string_view kAsking = "asking other ranks for bytes";
// Below this many reads of each byte, passing bytes on costs more than it saves.
constexpr double kLeastOverlap = 1.25;

// A compressed frame is left to its one reader, since finding its header means decoding all of it.
bool has_large_frame(const Piece& piece) {
  const Frame* frame = piece.source.frame.get();
  return frame != nullptr && !frame->is_small() && !frame->is_encoded;
}

Needs needs_of(const std::vector<Piece>& pieces, Stores stores, Engine& engine, ReadMode mode,
               int hosts) {
  Needs needs{{.mode = mode, .stripe = engine.stripe_size(), .memory = engine.memory()}};
  std::unordered_set<std::string_view> seen;
  std::vector<const SourceFile*> sources;
  for (const Piece& piece : pieces) {
    engine.use(piece.target_device);
    needs.facts.has_gpu |= !piece.target_device.is_host();
    needs.facts.has_large_frame |= has_large_frame(piece);
    needs.facts.has_held |= piece.source.held != nullptr;
    const SourceFile* file = piece.source.file.get();
    if (file != nullptr && seen.insert(file->path).second) sources.push_back(file);
  }
  std::mutex mutex;
  engine.overlap(sources.size(), [&](std::size_t i) {
    const bool is_hidden = stores.at(sources[i]->path).kind(sources[i]->path) == PathKind::missing;
    const bool is_remote = !is_hidden && mode == ReadMode::automatic && hosts > 1 &&
                           !engine.open(*sources[i])->is_local();
    const std::lock_guard lock(mutex);
    if (is_hidden) needs.hidden.insert(sources[i]->path);
    needs.facts.has_network_file |= is_remote;
  });
  return needs;
}

// Where the compressed range that holds a piece starts in its file, and about how much it holds.
struct Stream {
  std::int64_t offset = 0;
  std::int64_t size = 0;
};

std::optional<Stream> stream_of(const Piece& piece) {
  const Source& source = piece.source;
  if (const auto& encoding = source.file->encoding) return Stream{encoding->offset, encoding->size};
  if (!source.frame || !source.frame->is_encoded) return std::nullopt;
  return Stream{source.frame->offset,
                numel(source.frame->shape) * size_of(piece.conversion.stored())};
}

// All ranks cut a file at the same places, which are those of its checksum blocks. A frame, which
// by now is a small one, goes whole to the stripe that it starts in.
void cut_for_readers(Piece piece, std::int64_t stripe,
                     const std::function<void(std::int64_t, Piece)>& emit) {
  const Source& source = piece.source;
  const std::int64_t element = size_of(piece.conversion.stored());
  if (const auto stream = stream_of(piece)) {
    // Readers serve stripes in the order of their numbers, so these keep a long stream in one run.
    const std::int64_t first = stream->size > stripe ? stream->offset : stream->offset / stripe;
    if (!source.frame) simplify_axes(piece.axes, element, size_of(piece.conversion.result()));
    return cut_into_stripes(std::move(piece), 0, stripe, [&](std::int64_t number, Piece cut) {
      emit(first + number, std::move(cut));
    });
  }
  if (source.frame) {
    return split_piece(piece, stripe / element,
                       [&](Piece cut) { emit(source.frame->offset / stripe, std::move(cut)); });
  }
  std::int64_t base = 0;
  if (source.checksum.kind == Checksum::Kind::blocks)
    base -= source.checksum.begin % source.checksum.block_size;
  simplify_axes(piece.axes, element, size_of(piece.conversion.result()));
  cut_into_stripes(std::move(piece), base, stripe, emit);
}

// A rank's pieces of files, cut into stripes that wait for their readers.
class Wishes {
 public:
  explicit Wishes(std::int64_t stripe) : stripe_(stripe) {}

  void add(const Piece& piece) {
    const std::size_t file = number_of(piece.source.file->path);
    cut_for_readers(piece, stripe_, [&](std::int64_t number, Piece cut) {
      const Frame* frame = cut.source.frame.get();
      direct_bytes_ += frame != nullptr && !frame->is_encoded
                           ? frame->size
                           : source_span(cut.axes, size_of(cut.conversion.stored()));
      cuts_[file].push_back({0, number, std::move(cut)});
    });
  }

  /// Also tells which of the files that others cannot see this rank can.
  std::string encode(const std::set<std::string>& hidden, Stores stores) {
    for (const std::string& path : hidden) number_of(path);
    std::vector<FileWish> wishes(numbers_.size());
    for (const auto& [path, file] : numbers_) {
      std::vector<std::int64_t> stripes;
      for (const Assignment& cut : cuts_[file]) stripes.push_back(dealt_with(cut));
      wishes[file] = {path,
                      !hidden.contains(path) || stores.at(path).kind(path) != PathKind::missing,
                      ranges_of(std::move(stripes))};
    }
    return encode_wishes(wishes, direct_bytes_);
  }

  /// Moves out the cuts of the files that `is_shared`.
  void assign(const Directory& directory, const std::function<bool(const std::string&)>& is_shared,
              std::vector<Assignment>& assignments) {
    for (const auto& [path, file] : numbers_) {
      if (!is_shared(path)) continue;
      for (Assignment& cut : std::exchange(cuts_[file], {})) {
        cut.reader = directory.reader(file, dealt_with(cut));
        assignments.push_back(std::move(cut));
      }
    }
  }

 private:
  // A stream can only be decoded from its start, so all of it goes to the reader of that stripe.
  std::int64_t dealt_with(const Assignment& cut) const {
    const auto stream = stream_of(cut.piece);
    return stream ? stream->offset / stripe_ : cut.stripe;
  }

  std::size_t number_of(const std::string& path) {
    const auto known = numbers_.try_emplace(path, cuts_.size());
    if (known.second) cuts_.emplace_back();
    return known.first->second;
  }

  std::int64_t stripe_;
  std::map<std::string, std::size_t> numbers_;
  std::vector<std::vector<Assignment>> cuts_;
  std::int64_t direct_bytes_ = 0;
};

}  // namespace

void Job::resolve_own(std::vector<Piece>& pieces) const {
  for (Piece& piece : pieces) {
    if (piece.source.held && piece.source.held->rank == group_.rank()) find_held(piece);
  }
}

ExchangePlan Job::prepare(const std::function<std::vector<Piece>()>& collect) {
  return plan_reads(collect, /*compares_copies=*/true);
}

ExchangePlan Job::plan_reads(const std::function<std::vector<Piece>()>& collect,
                             bool compares_copies) {
  const int hosts = group_.topology().hosts;
  std::vector<Piece> pieces;
  std::optional<Snapshots> snapshots;
  const Needs all = Needs::decode(group_.round(
      kPlanningReads,
      [&] {
        pieces = collect();
        engine_->synchronize();  // Hooks may have queued work since the GPUs came into use.
        resolve_own(pieces);
        snapshots.emplace(*engine_, pieces);
        for (Piece& piece : pieces) snapshots->protect(piece);
        return needs_of(pieces, stores_, *engine_, mode_, hosts).encode();
      },
      Needs::combine));

  if (hosts > 1 && compares_copies) {
    // What hooks have read must be the same on every host too.
    const std::size_t planned = pieces.size();
    for (const auto& [path, piece] : read_early_) pieces.push_back(piece);
    require_equal_copies(group_, stores_, *engine_, pieces);
    pieces.resize(planned);
  }

  bool shares_all = group_.size() > 1 && (mode_ == ReadMode::shared || all.facts.has_network_file);
  const auto is_shared = [&](const std::string& path) {
    return shares_all || all.hidden.contains(path);
  };
  const auto has_partners = [&] {
    return group_.size() > 1 && (shares_all || !all.hidden.empty() || all.facts.has_held);
  };

  Wishes wishes(all.facts.stripe);
  std::string directory;
  if (has_partners() && all.facts.has_large_frame) {
    resolve_frames_together(group_, stores_, *engine_, reader_, all.hidden, [&] {
      std::vector<Piece*> framed;
      for (Piece& piece : pieces) {
        if (has_large_frame(piece) && is_shared(piece.source.file->path)) framed.push_back(&piece);
      }
      return framed;
    });
  }
  if (has_partners()) {
    const auto wish = [&] {
      for (const Piece& piece : pieces) {
        if (piece.source.file && is_shared(piece.source.file->path)) wishes.add(piece);
      }
      return wishes.encode(all.hidden, stores_);
    };
    // Each rank's share ends with whether sharing pays.
    const auto decide = [&](std::vector<std::string>& of_ranks) {
      Directories made = assign_stripes(of_ranks);
      const bool pays = static_cast<double>(made.direct_bytes) >
                        kLeastOverlap * static_cast<double>(made.stripes * all.facts.stripe);
      for (std::string& share : made.encoded) share += pays ? '1' : '0';
      return std::move(made.encoded);
    };
    directory = group_.deal(kPlanningReads, wish, decide);
    shares_all = shares_all && (mode_ == ReadMode::shared || directory.back() == '1');
    directory.pop_back();
  }
  has_shared_ = has_shared_ || shares_all;

  ExchangePlan plan;
  if (!has_partners()) {
    group_.together(kPlanningReads, [&] { plan.alone = engine_->prepare(std::move(pieces)); });
    return plan;
  }

  Terms terms{all.facts.stripe, all.facts.memory / 4 / 256 * 256};
  if (all.facts.has_gpu) {
    terms.nccl =
        group_.device_transport(engine_->gpus().empty() ? Device() : engine_->gpus().front());
    if (terms.nccl == nullptr) nccl_obstacle_ = group_.nccl_obstacle();
  }
  const auto assign = [&] {
    std::vector<Assignment> assignments;
    wishes.assign(Directory(directory), is_shared, assignments);
    std::vector<Piece> alone;
    for (Piece& piece : std::exchange(pieces, {})) {
      if (const auto held = piece.source.held) {
        split_piece(piece, terms.stripe / size_of(piece.conversion.stored()), [&](Piece cut) {
          assignments.push_back({held->rank, 0, std::move(cut)});
        });
      } else if (!piece.source.file || !is_shared(piece.source.file->path)) {
        alone.push_back(std::move(piece));
      }
    }
    plan.alone = engine_->prepare(std::move(alone));
    return assignments;
  };
  const auto localize = [&](Piece& piece) {
    find_held(piece);
    engine_->use(piece.source.device);
    snapshots->protect(piece);
  };
  negotiate_rounds(group_, *engine_, terms, reader_, assign, localize, plan);
  return plan;
}

void Job::run(const ExchangePlan& plan, const std::function<void()>& after_step) {
  run_exchange(group_, *engine_, plan, after_step);
  if (plan.rounds.empty()) return;
  for (const std::size_t side : {0, 1}) {
    bool has_sent = false;
    for (const ExchangePlan::Round& round : plan.rounds) {
      for (const auto& window : round.windows[side]) {
        for (const Transfer& sent : window.second.sends)
          traffic_.bytes_sent += std::ssize(sent.bytes);
        for (const Transfer& got : window.second.receives)
          traffic_.bytes_received += std::ssize(got.bytes);
        has_sent = true;
      }
    }
    has_used_[side] = group_.any("exchanging", has_sent) || has_used_[side];
  }
}

void Job::note_files(const std::vector<Piece>& pieces) {
  for (const Piece& piece : pieces) {
    if (piece.source.file) read_early_.try_emplace(piece.source.file->path, piece);
  }
}

// No rank knows how often the others will ask. So each request starts with a vote, and a rank that
// has finished keeps voting, and serving, until nobody asks.
void Job::fetch_on_demand(std::vector<Piece> pieces) {
  group_.any(kAsking, true);
  note_files(pieces);
  run(plan_reads([&] { return std::move(pieces); }, /*compares_copies=*/false));
}

void Job::serve_others() {
  while (group_.any(kAsking, false))
    run(plan_reads([] { return std::vector<Piece>(); }, /*compares_copies=*/false));
}

void Job::fetch_alone(std::vector<Piece> pieces) {
  note_files(pieces);
  resolve_own(pieces);
  for (const Piece& piece : pieces) {
    if (!piece.source.held) continue;
    fail<UsageError>("a hook cannot read a tensor that rank {} holds part of",
                     piece.source.held->rank);
  }
  engine_->run(engine_->prepare(std::move(pieces)));
  engine_->ledger().settle();
}

void Job::describe(LoadReport& report) const {
  report.read = has_shared_ ? ReadMode::shared : ReadMode::direct;
  if (has_used_[0]) report.transports.emplace_back(group_.channel().name());
  if (has_used_[1]) report.transports.emplace_back("nccl");
  if (has_used_[0] && !nccl_obstacle_.empty()) {
    report.warnings.push_back(
        fmt::format("device memory went through the host and {}, not NCCL: {}",
                    group_.channel().name() == "mpi" ? "MPI" : "TCP", nccl_obstacle_));
  }
}

}  // namespace shardwright
