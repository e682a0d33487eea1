#include "formats/deepspeed/master_weights.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "formats/common/ranks/replicas.h"
#include "shard/geometry.h"
#include "shard/strided_loop.h"

namespace shardwright::frameworks {
namespace {

constexpr std::int64_t kSampledElements = 1024;

// Sorts tensors by their shape and rounded values.
class Lookalikes {
 public:
  using Positions = std::set<std::size_t>;

  Lookalikes(PayloadReader& payload, const std::vector<EntryPtr>& weights) : payload_(payload) {
    for (const EntryPtr& weight : weights) {
      if (weight->dtype == DType::float16 || weight->dtype == DType::bfloat16)
        precision_ = weight->dtype;
    }
    std::vector<Key> keys;
    for (const EntryPtr& weight : weights) ++sample_counts_[keys.emplace_back(sample_key(*weight))];
    for (std::size_t i = 0; i < weights.size(); ++i)
      positions_[refined(keys[i], *weights[i])].insert(i);
  }

  /// The weights that `master` rounds to. Masters that look alike share the set.
  Positions& of(const Entry& master) { return positions_[refined(sample_key(master), master)]; }

 private:
  // The shape, the digest of a sample, and where that does not suffice the digest of all.
  using Key = std::tuple<Shape, std::uint32_t, std::uint32_t>;

  std::uint32_t digest(const Entry& entry, const Box& box) {
    const std::optional<Piece> piece = sole_piece(entry, box);
    if (!piece || !is_roundable(piece->conversion.stored())) return 0;
    // A broadcast tensor may have any number of elements, and no optimizer can update one.
    if (source_span(piece->axes, 1) < element_count(piece->axes)) return 0;
    return payload_.digests({slot_of(*piece, precision_)})[0];
  }
  Key sample_key(const Entry& entry) {
    const std::int64_t count = std::min(numel(entry.shape), kSampledElements);
    if (count == 0) return {entry.shape, 0, 0};
    return {entry.shape, digest(entry, boxes_of_range(Box::whole(entry.shape), 0, count)[0]), 0};
  }
  Key refined(Key key, const Entry& entry) {
    if (sample_counts_[key] > 1) std::get<2>(key) = digest(entry, Box::whole(entry.shape));
    return key;
  }

  PayloadReader& payload_;
  DType precision_ = DType::float32;
  std::map<Key, int> sample_counts_;
  std::map<Key, Positions> positions_;
};

struct Master {
  Lookalikes::Positions* unclaimed;
  std::optional<std::size_t> owner;

  void claim(std::size_t position) {
    owner = position;
    unclaimed->erase(position);
  }
};

// The earliest weight that each master can have if the group is in the model's order; empty if it
// cannot be.
std::vector<std::size_t> earliest_owners(const std::vector<Master>& group) {
  std::vector<std::size_t> owners;
  for (const auto& [unclaimed, owner] : group) {
    const std::size_t least = owners.empty() ? 0 : owners.back() + 1;
    const auto next = unclaimed->lower_bound(least);
    if (owner ? *owner < least : next == unclaimed->end()) return {};
    owners.push_back(owner ? *owner : *next);
  }
  return owners;
}

// Where the latest possible weight is also the earliest, the order leaves no choice.
bool settle_by_order(std::vector<Master>& group) {
  const std::vector<std::size_t> earliest = earliest_owners(group);
  bool has_settled = false;
  std::size_t bound = SIZE_MAX;
  for (std::size_t i = earliest.size(); i-- > 0;) {
    Master& master = group[i];
    bound = master.owner ? *master.owner : *std::prev(master.unclaimed->lower_bound(bound));
    if (master.owner || bound != earliest[i]) continue;
    master.claim(bound);
    has_settled = true;
  }
  return has_settled;
}

// A master has the only weight that it rounds to, unless another master rounds to it as well.
bool settle_by_value(std::vector<std::vector<Master>>& groups) {
  std::map<const Lookalikes::Positions*, std::vector<Master*>> claimants;
  for (std::vector<Master>& group : groups) {
    for (Master& master : group) {
      if (!master.owner) claimants[master.unclaimed].push_back(&master);
    }
  }
  bool has_settled = false;
  for (const auto& [positions, masters] : claimants) {
    if (positions->size() != 1 || masters.size() != 1) continue;
    masters[0]->claim(*positions->begin());
    has_settled = true;
  }
  return has_settled;
}

}  // namespace

MasterPairing pair_master_weights(PayloadReader& payload,
                                  const std::vector<std::vector<EntryPtr>>& groups,
                                  const std::vector<EntryPtr>& weights) {
  Lookalikes lookalikes(payload, weights);
  std::vector<std::vector<Master>> masters;
  for (const std::vector<EntryPtr>& group : groups) {
    std::vector<Master>& own = masters.emplace_back();
    for (const EntryPtr& master : group) own.push_back({&lookalikes.of(*master), std::nullopt});
  }
  // Each weight that is claimed narrows the choice for the rest.
  for (bool has_settled = true; has_settled;) {
    has_settled = settle_by_value(masters);
    for (std::vector<Master>& group : masters) has_settled = settle_by_order(group) || has_settled;
  }

  MasterPairing pairing;
  for (const std::vector<Master>& group : masters) {
    auto& owners = pairing.owners.emplace_back();
    for (const auto& [unclaimed, owner] : group) {
      owners.push_back(owner);
      if (owner) continue;
      pairing.contested.insert(pairing.contested.end(), unclaimed->begin(), unclaimed->end());
      unclaimed->clear();
    }
  }
  return pairing;
}

}  // namespace shardwright::frameworks
