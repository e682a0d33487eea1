#pragma once

#include <map>

#include <shardwright/report.h>

#include "runtime/engine/exchange/exchange.h"
#include "runtime/engine/exchange/order.h"

namespace shardwright {

/// Fills pieces on all ranks of a group, wherever their sources are: in files that the rank sees,
/// in files that only others see, or in other ranks' memory. It chooses who reads what; the engine
/// moves the bytes. For one job.
class Fetcher {
 public:
  Fetcher(Communicator& group, Store& files, Engine& engine, ReadMode mode)
      : group_(group), files_(files), engine_(engine), mode_(mode) {}

  Communicator& group() { return group_; }
  Engine& engine() { return engine_; }

  /// Of the files from which the catalog was read.
  OrderReader::Versions versions;
  /// Turns a piece of a shard that this rank holds into a piece of its memory.
  std::function<void(Piece&)> find_held;

  /// Collective. Plans the pieces that `collect` gives, and checks that their files are there and
  /// long enough. Touches no target.
  ExchangePlan prepare(const std::function<std::vector<Piece>()>& collect);
  /// Collective. Calls `landed` whenever this rank has finished a step.
  void run(
      const ExchangePlan& plan, const std::function<void()>& landed = [] {});
  /// Collective. Fills pieces at once. The job's prepare() compares the hosts' copies of their
  /// files.
  void fetch_early(std::vector<Piece> pieces);
  /// Not collective, and so limited to what this rank can reach itself.
  void fetch_alone(std::vector<Piece> pieces);

  /// Sets what the report says of the way taken.
  void describe(LoadReport& report) const;
  /// Only the bytes sent and received are set.
  RankCost traffic() const { return traffic_; }

 private:
  ExchangePlan plan_reads(const std::function<std::vector<Piece>()>& collect, bool compares_copies);
  void note_files(const std::vector<Piece>& pieces);
  void resolve_own(std::vector<Piece>& pieces) const;

  Communicator& group_;
  Store& files_;
  Engine& engine_;
  ReadMode mode_;
  OrderReader reader_{versions};
  bool has_shared_ = false;
  std::array<bool, 2> has_used_{};  // MPI and NCCL, on any rank.
  std::string nccl_obstacle_;
  RankCost traffic_;
  // A piece of each file that has been read ahead of the plan, by its path.
  std::map<std::string, Piece> read_early_;
};

}  // namespace shardwright
