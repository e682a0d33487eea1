#include "runtime/state/union/united_state.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>
#include <utility>

#include "runtime/names/advice/mismatch.h"
#include "runtime/state/union/large_values.h"
#include "runtime/state/union/union.h"
#include "shard/any_tensor.h"
#include "shard/binary.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

using MakeEntry = std::function<EntryPtr(std::size_t, const UnitedTensor&)>;

// Walks the union beside this rank's own tree, and replaces the notes by entries.
class Attacher {
 public:
  Attacher(std::vector<UnitedTensor>& tensors, const MakeEntry& make_entry)
      : tensors_(tensors), make_entry_(make_entry) {}

  void attach(const std::string& name, Value& node, const Value* own) {
    if (is_tensor(node)) {
      const auto note = std::static_pointer_cast<const TensorNote>(entry_of(node));
      const auto known = positions_.emplace(note.get(), tensors_.size());
      if (known.second) {
        UnitedTensor& tensor =
            tensors_.emplace_back(UnitedTensor{name, note, own != nullptr ? *own : Value()});
        tensor.entry = make_entry_(known.first->second, tensor);
      }
      node = StoredTensor(tensors_[known.first->second].entry);
      return;
    }
    for_each_child(node, [&](const Value& key, Value& child) {
      attach(child_name(name, key), child, child_of(own, key));
    });
    if (auto* dict = node.get_if<Dict>(); dict != nullptr) {
      for (const DictItem& attribute : std::as_const(*dict).attributes()) {
        if (!contains_tensor(attribute.value)) continue;
        fail<UsageError>("the attribute {} of {} holds a tensor, which would have no name",
                         repr(attribute.key), quote(name));
      }
    }
  }

 private:
  std::vector<UnitedTensor>& tensors_;
  const MakeEntry& make_entry_;
  std::unordered_map<const Entry*, std::size_t> positions_;
};

// Takes the PerRank values out of a tree, and returns them in the dicts that lead to them.
Dict take_per_rank(Dict& tree) {
  Dict taken;
  for (auto& [key, value] : tree) {
    auto* dict = value.get_if<Dict>();
    if (dict == nullptr) continue;
    Dict own =
        dict->kind() == Dict::Kind::per_rank ? std::exchange(*dict, {}) : take_per_rank(*dict);
    if (!own.empty()) taken[key] = std::move(own);
  }
  return taken;
}

// Equal on two ranks if they hold the same names and values, whole or on the same meshes.
std::string likeness_of(const Value& shared, int ranks) {
  const std::vector<int>* checked = nullptr;
  const auto spans_all = [&](const Sharding& sharding) {
    if (!sharding.is_regular()) return false;
    const std::vector<int>& members = sharding.mesh().ranks();
    return std::exchange(checked, &members) == &members ||
           (std::ssize(members) == ranks && std::ranges::max(members) < ranks);
  };
  bool is_regular = true;
  walk(shared, [&](const std::string&, const Value& node) {
    const auto* sharded = node.get_if<ShardedTensor>();
    is_regular = is_regular && (sharded == nullptr || spans_all(sharded->sharding()));
    return is_regular;
  });
  return is_regular ? digest_of(encode_notes(shared, 0)) : "";
}

// Collective. Where the ranks are alike, rank 0 hears only of their PerRank values.
std::string unite_anew(Communicator& group, std::string_view phase, const Value& own) {
  Dict per_rank;
  std::string likeness;
  const auto find_likeness = [&] {
    Value shared = own;
    per_rank = take_per_rank(shared.as<Dict>());
    return likeness = likeness_of(shared, group.size());
  };
  const bool are_alike = group.size() > 1 && group.agree(phase, find_likeness) && !likeness.empty();
  return group.gather(
      phase,
      [&] {
        return encode_notes(are_alike && group.rank() > 0 ? Value(per_rank) : own, group.rank());
      },
      [&](const std::vector<std::string>& messages) {
        std::vector<Value> states;
        for (const std::string& message : messages) states.push_back(decode_notes(message));
        return encode_notes(unite_states(states, are_alike), 0);
      });
}

// A box of a tensor that several ranks hold, as the tensor's position, an offset and a shape; and
// the CRC-32 of one rank's copy.
using ReplicatedBox = std::tuple<std::size_t, Shape, Shape>;
using ReplicaDigests = std::vector<std::pair<ReplicatedBox, std::uint32_t>>;

ReplicaDigests digest_replicas(Engine& engine, const std::vector<UnitedTensor>& tensors) {
  std::vector<Slot> slots;
  ReplicaDigests digests;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (!tensors[i].note->has_replicas) continue;
    for (const LocalShard& shard : tensors[i].own_shards()) {
      slots.push_back({make_memory_entry(shard.tensor), Box::whole(shard.box.shape)});
      digests.emplace_back(ReplicatedBox(i, shard.box.offset, shard.box.shape), 0);
    }
  }
  const std::vector<std::uint32_t> sums = engine.digests(slots);
  for (std::size_t i = 0; i < sums.size(); ++i) digests[i].second = sums[i];
  return digests;
}

ReplicaFaults compare_digests(const std::vector<ReplicaDigests>& of_ranks,
                              const std::vector<UnitedTensor>& tensors) {
  std::map<ReplicatedBox, std::pair<int, std::uint32_t>> first_seen;
  std::set<std::size_t> differing;
  std::set<int> ranks;
  for (int rank = 0; rank < std::ssize(of_ranks); ++rank) {
    for (const auto& [box, sum] : of_ranks[rank]) {
      const auto& first = first_seen.try_emplace(box, rank, sum).first->second;
      if (first.second == sum) continue;
      differing.insert(std::get<0>(box));
      if (tensors[std::get<0>(box)].note->role != Role::buffer) ranks.insert({first.first, rank});
    }
  }
  ReplicaFaults faults{.ranks = describe_ranks(std::vector<int>(ranks.begin(), ranks.end()))};
  for (const std::size_t i : differing)
    (tensors[i].note->role == Role::buffer ? faults.buffers : faults.others)
        .push_back(tensors[i].name);
  return faults;
}

}  // namespace

std::vector<LocalShard> UnitedTensor::own_shards() const {
  std::vector<LocalShard> shards;
  for_each_local_shard(own, [&](const Box& box, const Tensor& held) {
    shards.push_back({box, held});
  });
  return shards;
}

std::vector<std::string> ReplicaFaults::names() const {
  std::vector<std::string> all = others;
  all.insert(all.end(), buffers.begin(), buffers.end());
  return all;
}

void ReplicaFaults::require_only_buffers(std::string_view verb) const {
  constexpr std::size_t kMostLines = 10;
  if (others.empty()) return;
  fail<MismatchError>(
      "cannot {}: these tensors differ between {}, which hold them under one name:\n  {}\nMark "
      "state that belongs to one rank PerRank, and give each pipeline stage its own names",
      verb, ranks, fmt::join(summarise_names(others, kMostLines), "\n  "));
}

void ReplicaFaults::warn(std::vector<std::string>& warnings) const {
  if (buffers.empty()) return;
  warnings.push_back(
      fmt::format("buffers differ between ranks, and the lowest rank's were taken: {}",
                  fmt::join(summarise_names(buffers, 3), "; ")));
}

// Large plain values are first set aside, so that they travel at most once. If no rank's structure
// has changed since the last save, the ranks only merge their plain values. Otherwise rank 0 unites
// their trees, and every rank then finds its own tensors in that union.
UnitedState::UnitedState(Communicator& group, Engine& engine, const std::function<Dict()>& state,
                         const MakeEntry& make_entry, UnionCache* cache) {
  constexpr std::string_view kPhase = "collecting the state";
  Value own;
  LargeValues large;
  const auto flatten = [&] {
    own = flatten_state(state(), group.rank(), group.size(), cache != nullptr);
    return large.list(own, group.rank());
  };
  const LargeValues::List listed = group.reduce(kPhase, flatten, LargeValues::merge);
  const auto describe = [&] {
    large.set_aside(own, listed, group.size());
    return cache != nullptr ? cache->plain_values(own, group.rank()) : std::nullopt;
  };
  // Merging parameter groups is not associative, so rank 0 does it all, as it does in a new union.
  const auto merge = [](std::vector<UnionCache::PlainValues>&& by_rank) {
    for (auto& later : std::span(by_rank).subspan(1))
      UnionCache::merge(by_rank[0], std::move(later));
    return std::move(by_rank[0]);
  };
  const UnionCache::PlainValues values = group.gather(kPhase, describe, merge);
  is_reused = values.has_value();
  const std::string united = is_reused ? "" : unite_anew(group, kPhase, own);
  large.share(group);
  group.together(kPhase, [&] {
    root = is_reused ? cache->renewed(values) : decode_notes(united);
    if (cache != nullptr && !is_reused) cache->remember(root);
    Attacher(tensors, make_entry).attach("", root, &own);
    large.restore(root, group.size());
    for (const UnitedTensor& tensor : tensors) engine.use_devices_of(tensor.own);
  });
}

ReplicaFaults UnitedState::compare_replicas(Communicator& group, Engine& engine) const {
  constexpr std::string_view kPhase = "comparing replicas";
  ReplicaDigests own;
  // Ranks that hold the same boxes with the same values need not send more than one digest.
  if (group.agree(kPhase,
                  [&] { return digest_of(encode(own = digest_replicas(engine, tensors))); }))
    return {};
  return group.gather(
      kPhase, [&] { return own; },
      [&](const std::vector<ReplicaDigests>& all) { return compare_digests(all, tensors); });
}

}  // namespace shardwright
