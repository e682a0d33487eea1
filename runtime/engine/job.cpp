#include "runtime/engine/job.h"

#include <algorithm>
#include <iterator>

namespace shardwright {

Job::Job(Communicator& group, Stores stores, const JobOptions& options)
    : group_(group), stores_(stores), mode_(options.read) {
  const int threads = group.topology().threads;
  group.together("starting", [&] {
    engine_ = std::make_unique<Engine>(
        stores, EngineOptions{options.memory, options.threads > 0 ? options.threads : threads,
                              options.verify, [&group] { group.pulse(); }});
  });
}

ReadAccount Job::finish_reading(bool shares_all_sums) {
  ReadAccount account;
  if (shares_all_sums) account.sums = engine_->ledger().unsettled(group_.rank());
  own_cost_ = engine_->finish();
  if (!shares_all_sums) account.sums = engine_->ledger().unsettled(group_.rank());
  own_cost_.bytes_sent = bytes_sent_;
  own_cost_.bytes_received = bytes_received_;
  account.total = own_cost_;
  return account;
}

std::vector<RankCost> Job::join_costs(double seconds) {
  const auto finish = [&] {
    ReadAccount own = finish_reading();
    own_cost_.seconds = own.total.seconds = seconds;
    if (group_.size() <= LoadReport::kMostListedRanks) own.costs = {own_cost_};
    return own;
  };
  auto [total, costs, unverified] =
      group_.reduce("reading", finish, ReadAccount::merge, [](ReadAccount&& all) {
        std::map<int, std::int64_t> left = all.settle();
        return std::tuple(all.total, std::move(all.costs), std::move(left));
      });
  total_cost_ = total;
  own_cost_.bytes_unverified += unverified[group_.rank()];
  return std::move(costs);
}

void ReadAccount::merge(ReadAccount& into, ReadAccount&& later) {
  for (const auto count : {&RankCost::bytes_needed, &RankCost::bytes_read,
                           &RankCost::bytes_unverified, &RankCost::reads, &RankCost::files_opened,
                           &RankCost::bytes_sent, &RankCost::bytes_received})
    into.total.*count += later.total.*count;
  into.total.seconds = std::max(into.total.seconds, later.total.seconds);
  into.costs.insert(into.costs.end(), later.costs.begin(), later.costs.end());
  into.ranks += later.ranks;
  into.sums.merge(later.sums);
  // Left behind are the ranges of which both have read a part.
  for (const auto& [place, range] : later.sums)
    std::ranges::copy(range.segments, std::back_inserter(into.sums[place].segments));
}

std::map<int, std::int64_t> ReadAccount::settle(std::set<std::string>* faults) {
  Ledger ledger(std::move(sums));
  if (faults != nullptr) ledger.list_faults();
  ledger.settle();
  if (faults != nullptr) faults->merge(ledger.faults());
  std::vector<RankCost> left(ranks);
  ledger.count_unsettled(left);
  std::map<int, std::int64_t> unverified;
  for (int rank = 0; rank < ranks; ++rank) {
    const std::int64_t bytes = left[rank].bytes_unverified;
    if (bytes == 0) continue;
    unverified[rank] = bytes;
    total.bytes_unverified += bytes;
    if (!costs.empty()) costs[rank].bytes_unverified += bytes;
  }
  return unverified;
}

}  // namespace shardwright
