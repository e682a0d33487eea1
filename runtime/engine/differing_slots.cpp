#include "runtime/engine/differing_slots.h"

#include <algorithm>
#include <set>

#include "shard/geometry.h"

namespace shardwright {
namespace {

constexpr std::string_view kComparingTensors = "comparing tensors";

}  // namespace

std::vector<bool> find_differing(Job& job, const std::vector<SlotPair>& pairs) {
  if (!job.group().any(kComparingTensors, !pairs.empty())) return {};
  std::vector<Slot> slots;
  for (const auto& [first, second, box] : pairs)
    slots.insert(slots.end(), {{first, box}, {second, box}});
  std::vector<std::uint32_t> sums;
  job.group().together(kComparingTensors, [&] { job.stream(sum_slots(slots, sums)); });
  std::vector<bool> differs;
  for (std::size_t i = 0; i < sums.size(); i += 2) differs.push_back(sums[i] != sums[i + 1]);
  return differs;
}

std::vector<bool> find_differing_together(Job& job, const std::vector<SlotPair>& pairs) {
  Communicator& group = job.group();
  std::vector<SlotPair> own;
  std::vector<std::size_t> pair_of;
  for (std::size_t i = 0; i < pairs.size(); ++i) {
    const std::int64_t count = numel(pairs[i].box.shape);
    const auto bound = [&](int rank) { return std::min(count, (count / group.size() + 1) * rank); };
    for (Box& box : boxes_of_range(pairs[i].box, bound(group.rank()), bound(group.rank() + 1))) {
      own.push_back({pairs[i].first, pairs[i].second, std::move(box)});
      pair_of.push_back(i);
    }
  }
  const std::vector<bool> own_differs = find_differing(job, own);
  const auto list_own = [&] {
    std::set<std::size_t> differing;
    for (std::size_t i = 0; i < own.size(); ++i) {
      if (own_differs[i]) differing.insert(pair_of[i]);
    }
    return differing;
  };
  std::vector<bool> differs(pairs.size());
  for (const std::size_t pair :
       group.reduce(kComparingTensors, list_own, [](auto&all, auto later) { all.merge(later); }))
    differs.at(pair) = true;
  return differs;
}

}  // namespace shardwright
