// How a job fills memory: who reads what, and then the reading itself.
#include <algorithm>
#include <iterator>
#include <utility>

#include "runtime/engine/exchange/choose_readers.h"
#include "runtime/engine/exchange/copies.h"
#include "runtime/engine/exchange/read_survey.h"
#include "runtime/engine/exchange/shared_frames.h"
#include "runtime/engine/exchange/snapshots.h"
#include "runtime/engine/exchange/wanted_stripes.h"
#include "runtime/engine/job.h"
#include "shard/fail.h"
#include "shard/relay.h"

namespace shardwright {
namespace {

constexpr std::string_view kAsking = "asking other ranks for bytes";

}  // namespace

ExchangePlan Job::prepare(const std::function<std::vector<Piece>()>& collect) {
  return plan_reads(collect, /*may_compare_copies=*/true);
}

// Most jobs need only the first round here, and the last: each rank reads its own pieces. The
// rounds between are for bytes that must pass between ranks; exchange/exchange.h tells how.
ExchangePlan Job::plan_reads(const std::function<std::vector<Piece>()>& collect,
                             bool may_compare_copies) {
  Engine& engine = *engine_;
  std::vector<Piece> pieces;
  std::optional<Snapshots> snapshots;
  const ReadSurvey all =
      survey_reads(group_, stores_, engine, mode_, [&]() -> const std::vector<Piece>& {
        pieces = collect();
        engine.synchronize();  // Hooks may have queued work since the GPUs came into use.
        resolve_own(pieces);
        snapshots.emplace(engine, pieces);
        for (Piece& piece : pieces) snapshots->protect(piece);
        return pieces;
      });
  if (may_compare_copies) compare_copies(pieces);

  // A file is shared if some rank cannot see it. All are, if the user asks for that, or if they
  // are on a network and the ranks turn out to want the same bytes. Behind a URL they always are:
  // that also joins the ranks' small reads into few requests.
  bool shares_all = group_.size() > 1 && (mode_ == ReadMode::shared || all.has_network_file);
  const auto is_shared = [&](const std::string& path) {
    return shares_all || all.hidden.contains(path);
  };
  // With direct reads, a rank that sees such a file serves the others, but asks nothing of them.
  std::set<std::string> read_alone;
  const auto is_asked_for = [&](const std::string& path) {
    return is_shared(path) && !read_alone.contains(path);
  };
  const auto needs_exchange = [&] {
    return group_.size() > 1 && (shares_all || !all.hidden.empty() || all.has_held);
  };
  ExchangePlan plan;
  if (all.computed_bytes > 0 && (needs_exchange() || all.has_held)) {
    const auto is_computed = [](const Piece& piece) { return piece.source.computed != nullptr; };
    std::ranges::copy_if(pieces, std::back_inserter(plan.computed.emplace()), is_computed);
    std::erase_if(pieces, is_computed);
  }
  // A request costs a remote server far more than its bytes do.
  const std::int64_t stripe =
      all.has_remote_file && all.memory >= kDefaultRemoteMemory ? 2 * all.stripe : all.stripe;
  WantedStripes wanted(stripe);
  StripeReaders readers;
  if (needs_exchange()) {
    if (all.has_large_frame) {
      resolve_frames_together(group_, stores_, engine, reader_, all.hidden, pieces, is_shared);
    }
    StripeRequest request;
    const auto make_request = [&] {
      for (const std::string& path : all.hidden) {
        if (mode_ == ReadMode::direct && stores_.files().kind(path) != PathKind::missing)
          read_alone.insert(path);
      }
      for (const Piece& piece : pieces) {
        if (piece.source.file && is_asked_for(piece.source.file->path)) wanted.add(piece);
      }
      request = wanted.request(all.hidden, stores_);
    };
    group_.together(kPlanningReads, make_request);
    if (shares_all && mode_ != ReadMode::shared && !all.has_remote_file)
      shares_all = sharing_pays(group_, request, stripe);
    if (shares_all || !all.hidden.empty()) readers = choose_readers(group_, std::move(request));
  }
  has_shared_ = has_shared_ || shares_all;

  if (!needs_exchange()) {
    const auto plan_own = [&] {
      return (plan.alone = engine.prepare(std::move(pieces))).bytes_read();
    };
    plan.bytes_of_all = group_.reduce(kPlanningReads, plan_own,
                                      [](std::int64_t& sum, std::int64_t more) { sum += more; });
    if (plan.computed) plan.bytes_of_all += all.computed_bytes;
    return plan;
  }

  ExchangeLimits limits{stripe, all.memory / 4 / 256 * 256};
  // A round's reads are all that is in flight. Those for the rank itself take no room in the
  // buffer.
  if (all.has_remote_file) limits.reads = all.memory / 4 * 3;
  if (all.has_gpu) {
    limits.nccl = group_.device_transport(engine.gpus().empty() ? Device() : engine.gpus().front());
    if (limits.nccl == nullptr) nccl_obstacle_ = group_.nccl_obstacle();
  }
  // A shared file's stripes go to their readers, and a live shard to the rank that holds it. The
  // rest this rank reads alone.
  const auto assign = [&] {
    std::vector<Assignment> of_live_shards;
    std::vector<Piece> alone;
    for (Piece& piece : std::exchange(pieces, {})) {
      if (const auto held = piece.source.held) {
        split_piece(piece, limits.stripe / size_of(piece.conversion.stored()), [&](Piece cut) {
          of_live_shards.push_back({held->rank, 0, std::move(cut)});
        });
      } else if (!piece.source.file || !is_asked_for(piece.source.file->path)) {
        alone.push_back(std::move(piece));
      }
    }
    plan.alone = engine.prepare(std::move(alone));
    // Only now, so that the memory of `pieces` can be used again.
    std::vector<Assignment> assignments = wanted.assign(readers, is_shared);
    std::ranges::move(of_live_shards, std::back_inserter(assignments));
    return assignments;
  };
  const auto localize = [&](Piece& piece) {
    find_held(piece);
    engine.use(piece.source.device);
    snapshots->protect(piece);
  };
  negotiate_rounds(group_, engine, limits, reader_, assign, localize, plan);
  plan.bytes_of_all += all.computed_bytes;
  return plan;
}

void Job::run(const ExchangePlan& plan, const std::function<void()>& after_step) {
  const ProgressBoard::Meter meter(group_.progress(), "reading", plan.bytes_of_all,
                                   [&] { return engine_->bytes_arrived(); });
  run_steps(plan, after_step);
  release_peers();
}

// An exchange may have connected each rank with every other.
void Job::release_peers() {
  if (has_used_[0] || has_used_[1]) group_.channel().release_peers();
}

void Job::run_steps(const ExchangePlan& plan, const std::function<void()>& after_step) {
  const std::array<bool, 2> has_used = run_exchange(group_, *engine_, plan, after_step);
  for (const std::size_t side : {0, 1}) {
    has_used_[side] = has_used_[side] || has_used[side];
    for (const ExchangePlan::Round& round : plan.rounds) {
      for (const auto& [number, window] : round.windows[side]) {
        for (const Transfer& sent : window.sends) bytes_sent_ += std::ssize(sent.bytes);
        for (const Transfer& got : window.receives) bytes_received_ += std::ssize(got.bytes);
      }
    }
  }
  if (!plan.computed) return;
  compute_in_lockstep(*plan.computed);
  after_step();
}

// No rank knows how often the others will ask. So each request starts with a vote, and a rank that
// has finished keeps voting, and serving, until nobody asks.
bool Job::fetch_if_anyone_asks(bool asks, std::vector<Piece> pieces) {
  if (!group_.any(kAsking, asks)) return false;
  run_steps(plan_reads([&] { return std::move(pieces); }, /*may_compare_copies=*/false), [] {});
  return true;
}

void Job::fetch_on_demand(std::vector<Piece> pieces) {
  note_files(pieces);
  fetch_if_anyone_asks(true, std::move(pieces));
}

void Job::serve_others() {
  while (fetch_if_anyone_asks(false, {})) {
  }
  release_peers();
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

void Job::resolve_own(std::vector<Piece>& pieces) const {
  for (Piece& piece : pieces) {
    if (piece.source.held && piece.source.held->rank == group_.rank()) find_held(piece);
  }
}

bool Job::may_see_copies() const {
  return group_.topology().hosts > 1 || (reads_remotely && group_.size() > 1);
}

void Job::compare_copies(const std::vector<Piece>& pieces) {
  if (!compares_copies || !may_see_copies()) return;
  note_files(pieces);
  require_equal_copies(group_, stores_, *engine_, std::exchange(files_to_compare_, {}));
}

void Job::note_files(const std::vector<Piece>& pieces) {
  const std::function note = [this](const Piece& piece) {
    if (piece.source.file) files_to_compare_.try_emplace(piece.source.file->path, piece.source);
  };
  for (const Piece& piece : pieces) for_each_stored(piece, note);
}

void Job::describe(LoadReport& report) const {
  report.own = own_cost_;
  report.total = total_cost_;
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
