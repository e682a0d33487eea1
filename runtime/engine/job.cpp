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
  RankCost& cost = account.costs.emplace_back(engine_->finish());
  if (!shares_all_sums) account.sums = engine_->ledger().unsettled(group_.rank());
  cost.bytes_sent = bytes_sent_;
  cost.bytes_received = bytes_received_;
  return account;
}

std::vector<RankCost> Job::join_costs(double seconds) {
  const auto finish = [&] {
    ReadAccount own = finish_reading();
    own.costs[0].seconds = seconds;
    return own;
  };
  return group_.reduce("reading", finish, ReadAccount::merge, [](ReadAccount&& all) {
    all.settle();
    return std::move(all.costs);
  });
}

void ReadAccount::merge(ReadAccount& into, ReadAccount&& later) {
  into.costs.insert(into.costs.end(), later.costs.begin(), later.costs.end());
  into.sums.merge(later.sums);
  // Left behind are the ranges of which both have read a part.
  for (const auto& [place, range] : later.sums)
    std::ranges::copy(range.segments, std::back_inserter(into.sums[place].segments));
}

RankCost ReadAccount::settle(std::set<std::string>* faults) {
  Ledger ledger(std::move(sums));
  if (faults != nullptr) ledger.list_faults();
  ledger.settle();
  if (faults != nullptr) faults->merge(ledger.faults());
  ledger.count_unsettled(costs);
  RankCost total;
  for (const RankCost& cost : costs) {
    total.bytes_read += cost.bytes_read;
    total.bytes_unverified += cost.bytes_unverified;
  }
  return total;
}

}  // namespace shardwright
