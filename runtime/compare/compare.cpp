#include "runtime/compare/compare.h"

#include <map>
#include <set>

#include "runtime/compare/differing_slots.h"
#include "runtime/engine/job.h"
#include "runtime/exchange/open_together.h"
#include "runtime/live/live_state.h"
#include "runtime/policy/policy_rules.h"
#include "shard/any_tensor.h"
#include "shard/fail.h"
#include "shard/geometry.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

constexpr std::string_view kPhase = "comparing states";

// By name. Dicts only give names: a flat format may have lost the nesting.
std::multimap<std::string, const Value*> leaves_of(const Value& root) {
  std::multimap<std::string, const Value*> leaves;
  walk(root, [&](const std::string& name, const Value& node) {
    const bool is_leaf = is_tensor(node) || (!node.is<Dict>() && !contains_tensor(node));
    if (is_leaf) leaves.emplace(name, &node);
    return !is_leaf;
  });
  return leaves;
}

struct Pairing {
  std::vector<std::string> differences;
  std::vector<std::string> names;
  std::vector<SlotPair> tensors;
};

Pairing pair_leaves(const Value& first, const Value& second, std::string_view first_title,
                    std::string_view second_title) {
  Pairing pairing;
  auto others = leaves_of(second);
  const auto describe = [](const Value& value) {
    return is_tensor(value) ? form_of(value) : repr(value);
  };
  for (const auto& [name, value] : leaves_of(first)) {
    const auto found = others.lower_bound(name);
    if (found == others.end() || found->first != name) {
      pairing.differences.push_back(fmt::format("{} is only in {}", quote(name), first_title));
      continue;
    }
    const Value& other = *others.extract(found).mapped();
    if (is_tensor(*value) && form_of(*value) == form_of(other)) {
      pairing.names.push_back(name);
      pairing.tensors.push_back({entry_of(*value), entry_of(other), Box::whole(shape_of(other))});
    } else if (*value != other) {
      pairing.differences.push_back(fmt::format("{} is {} in {}, but {} in {}", quote(name),
                                                describe(*value), first_title, describe(other),
                                                second_title));
    }
  }
  for (const auto& other : others) {
    pairing.differences.push_back(
        fmt::format("{} is only in {}", quote(other.first), second_title));
  }
  return pairing;
}

// Collective. Each rank takes an equal part of every tensor.
std::vector<std::string> finish_comparing(Fetcher& fetcher, Pairing pairing) {
  Communicator& group = fetcher.group();
  std::vector<SlotPair> own;
  std::vector<std::size_t> tensor_of;
  for (std::size_t i = 0; i < pairing.tensors.size(); ++i) {
    const SlotPair& whole = pairing.tensors[i];
    fetcher.engine().set_name(*whole.second, pairing.names[i]);
    const std::int64_t count = numel(whole.box.shape);
    const auto bound = [&](int rank) { return std::min(count, (count / group.size() + 1) * rank); };
    for (Box& box : boxes_of_range(whole.box, bound(group.rank()), bound(group.rank() + 1))) {
      own.push_back({whole.first, whole.second, std::move(box)});
      tensor_of.push_back(i);
    }
  }
  const std::vector<bool> differs = find_differing(fetcher, own);
  std::set<std::size_t> differing;
  for (const std::string& encoded : group.all_gather(kPhase, [&] {
         BinaryWriter out;
         for (std::size_t i = 0; i < own.size(); ++i) {
           if (differs[i]) out.number(tensor_of[i]);
         }
         return out.take();
       })) {
    for (BinaryReader in(encoded); !in.done();) differing.insert(in.number());
  }
  for (const std::size_t tensor : differing) {
    pairing.differences.push_back(
        fmt::format("{} has different values", quote(pairing.names[tensor])));
  }
  return std::move(pairing.differences);
}

}  // namespace

std::vector<std::string> compare_states(const Dict& first, const Dict& second,
                                        const Group& group) try {
  Communicator& communicator = group.communicator();
  const auto engine = start_engine(communicator, local_file_system(), kDefaultMemory, 0, true);
  Fetcher fetcher(communicator, local_file_system(), *engine, ReadMode::direct);
  const LiveState live(fetcher, [&] { return Dict{{"first", first}, {"second", second}}; });
  const Dict& both = live.root().as<Dict>();
  Pairing pairing =
      pair_leaves(both.at("first"), both.at("second"), "the first state", "the second state");
  for (const std::string& name : live.compare_replicas().names()) {
    pairing.differences.push_back(fmt::format("{} differs between its replicas", quote(name)));
  }
  return finish_comparing(fetcher, std::move(pairing));
} catch (const MismatchError& error) {
  return {error.what()};
}

std::vector<std::string> compare_with_checkpoint(const Dict& state, const std::string& path,
                                                 const LoadOptions& options) try {
  Communicator& group = options.group.communicator();
  const auto engine =
      start_engine(group, local_file_system(), options.memory, options.threads, options.verify);
  Fetcher fetcher(group, local_file_system(), *engine, options.read);
  const LiveState live(fetcher, [&] { return state; });
  Catalog saved = open_together(group, local_file_system(), path, fetcher.versions);
  Pairing pairing;
  group.round(
      kPhase,
      [&] {
        saved = options.policy.rules().apply(std::move(saved));
        pairing = pair_leaves(live.root(), saved.root, "the state", "the checkpoint");
        BinaryWriter outline;
        for (const std::string& name : pairing.names) outline.text(name);
        return encode_fixed(std::hash<std::string>()(outline.bytes()));
      },
      [](std::vector<std::string>& outlines) {
        if (std::equal(outlines.begin() + 1, outlines.end(), outlines.begin()))
          return std::string();
        fail<UsageError>(
            "to compare a state with a checkpoint, all ranks need the same path and policy");
      });
  for (const std::string& name : live.compare_replicas().names()) {
    pairing.differences.push_back(fmt::format("{} differs between its replicas", quote(name)));
  }
  std::vector<std::string> differences = finish_comparing(fetcher, std::move(pairing));
  join_costs(group, *engine);
  return differences;
} catch (const MismatchError& error) {
  return {error.what()};
}

}  // namespace shardwright
