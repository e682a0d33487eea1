#include "runtime/state/union/large_values.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

// What all ranks together send in one round, and the least that one of them may.
constexpr std::size_t kSharedPerRound = 2 << 20;
constexpr std::size_t kLeastShared = 16 << 10;

// It is worded for the error that tells of ranks with different values.
std::string stand_in_for(const PackedValue& value) {
  return fmt::format("<{} of {} bytes, hash {:016x}>", value.type_name(), value.encoding.size(),
                     std::hash<std::string>()(value.encoding));
}

bool is_by_rank(const Value& node) {
  return node.is<Dict>() && node.as<Dict>().kind() == Dict::Kind::per_rank;
}

void for_each_packed(const Value& node, bool is_per_rank,
                     const std::function<void(const PackedPtr&, bool)>& visit) {
  if (const PackedPtr packed = packed_in(node)) return visit(packed, is_per_rank);
  if (is_tensor(node)) return;
  for_each_child(node, [&](const Value&, const Value& child) {
    for_each_packed(child, is_per_rank || is_by_rank(node), visit);
  });
}

}  // namespace

LargeValues::List LargeValues::list(const Value& own, int rank) {
  List listed;
  for_each_packed(own, false, [&](const PackedPtr& value, bool is_per_rank) {
    const std::string& stand_in = stand_ins_[value.get()] = stand_in_for(*value);
    known_[stand_in].value = value;
    const Description described{1, -1, value->encoding.size(), value->height, value->holds_dict};
    int& sender = listed.emplace(stand_in, described).first->second.sender;
    if (is_per_rank || !value->holds_dict) sender = rank;
  });
  return listed;
}

void LargeValues::merge(List& all, const List& later) {
  for (const auto& [stand_in, described] : later) {
    const auto [known, is_new] = all.emplace(stand_in, described);
    if (is_new) continue;
    known->second.holders += described.holders;
    if (known->second.sender < 0) known->second.sender = described.sender;
  }
}

void LargeValues::set_aside(Value& own, const List& all, int ranks) {
  for (const auto& [stand_in, described] : all)
    static_cast<Description&>(known_[stand_in]) = described;
  if (!stand_ins_.empty()) replace(own, false, ranks);
}

void LargeValues::replace(Value& node, bool is_per_rank, int ranks) const {
  if (const PackedPtr packed = packed_in(node)) {
    const std::string& stand_in = stand_ins_.at(packed.get());
    const bool stays_packed =
        is_per_rank || !packed->holds_dict || known_.at(stand_in).holders == ranks;
    node = stays_packed ? Value(stand_in) : packed->unpacked();
    return;
  }
  const bool is_below = is_per_rank || is_by_rank(node);
  for_each_child(node, [&](const Value&, Value& child) { replace(child, is_below, ranks); });
}

void LargeValues::share(Communicator& group) {
  // Each rank sends its values back to back, a little in each round.
  struct Transit {
    Known* known;
    std::size_t done = 0;
    std::shared_ptr<PackedValue> received;
  };
  std::vector<std::deque<Transit>> queues;
  std::size_t left = 0;
  for (auto& [stand_in, known] : known_) {
    if (known.holders == group.size() || known.sender < 0) continue;
    queues.resize(group.size());
    queues[known.sender].push_back({&known});
    ++left;
  }
  const std::size_t step = std::max(kLeastShared, kSharedPerRound / group.size());
  const auto next_bytes = [&] {
    std::string bytes;
    for (const Transit& transit : queues[group.rank()]) {
      if (bytes.size() == step) break;
      bytes.append(transit.known->value->encoding, transit.done, step - bytes.size());
    }
    return bytes;
  };
  const auto take = [&](Transit& transit, std::string_view part) {
    Known& known = *transit.known;
    transit.done += part.size();
    if (known.value) return;
    if (!transit.received) {
      transit.received = std::make_shared<PackedValue>();
      transit.received->encoding.reserve(known.size);
      transit.received->height = known.height;
      transit.received->holds_dict = known.holds_dict;
    }
    transit.received->encoding += part;
    if (transit.done == known.size) known.value = transit.received;
  };
  while (left > 0) {
    const std::vector<std::string> sent = group.all_gather("sharing large values", next_bytes);
    for (std::size_t rank = 0; rank < sent.size(); ++rank) {
      for (std::string_view rest = sent[rank]; !rest.empty();) {
        Transit& transit = queues[rank].front();
        const std::string_view part = rest.substr(0, transit.known->size - transit.done);
        rest.remove_prefix(part.size());
        take(transit, part);
        if (transit.done < transit.known->size) continue;
        queues[rank].pop_front();
        --left;
      }
    }
  }
}

void LargeValues::restore(Value& united, int ranks) const {
  if (known_.empty()) return;
  std::size_t total = 0;
  walk(united, [&](const std::string&, Value& node) {
    const auto* text = node.get_if<std::string>();
    const auto found = text != nullptr ? known_.find(*text) : known_.end();
    if (found == known_.end() || !found->second.value) return true;
    total += found->second.size;
    node = std::const_pointer_cast<PackedValue>(found->second.value);
    return false;
  });
  // When several ranks load, the whole tree reaches them as one message.
  if (ranks > 1 && total > Channel::kLongestText) {
    fail<UsageError>("the names and plain values of a state exceed {} MiB",
                     Channel::kLongestText >> 20);
  }
}

}  // namespace shardwright
