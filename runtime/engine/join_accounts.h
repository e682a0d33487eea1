#pragma once

#include <optional>
#include <utility>

#include "runtime/engine/job.h"

namespace shardwright {

/// Collective. The round that ends a job's reading, as Collectives::reduce(). `work` gives a value
/// whose member `read` is from Job::finish_reading(), and `merge` sees to its other members.
/// `finish` gets it once the checksums that span ranks have been joined and found right.
///
/// That takes a second round only if some sums are missing: see local/missing_sums.h.
template <class Work, class Merge, class Finish>
auto join_accounts(Job& job, Communicator& group, std::string_view phase, Work&& work,
                   Merge&& merge, Finish&& finish) {
  using All = decltype(work());
  using Result = decltype(finish(std::declval<All>()));
  using Answer = std::pair<Ledger::Ranges, Result>;
  const auto merge_all = [&](All& into, All&& later) {
    ReadAccount::merge(into.read, std::move(later.read));
    merge(into, later);
  };
  std::optional<All> on_root;
  Answer answer = group.reduce(phase, work, merge_all, [&](All&& all) {
    all.read.settle();
    Ledger::Ranges missing = all.read.order_missing_sums();
    if (missing.empty()) return Answer({}, finish(std::move(all)));
    on_root.emplace(std::move(all));
    return Answer(std::move(missing), {});
  });
  if (answer.first.empty()) return std::move(answer.second);

  const auto sum_own = [&] { return job.sum_missing(std::move(answer.first)); };
  return group.reduce(phase, sum_own, Ledger::merge, [&](Ledger::Ranges&& found) {
    Ledger::merge(on_root->read.sums, std::move(found));
    on_root->read.settle();
    return finish(std::move(*on_root));
  });
}

}  // namespace shardwright
