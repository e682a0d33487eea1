#include "runtime/jobs/diff/compare.h"

#include "runtime/engine/differing_slots.h"
#include "runtime/engine/job.h"
#include "runtime/jobs/diff/leaf_pairs.h"
#include "runtime/jobs/open/apply_policy.h"
#include "runtime/jobs/open/open_together.h"
#include "runtime/jobs/save/flight.h"
#include "runtime/state/union/live_state.h"
#include "shard/any_tensor.h"
#include "shard/binary.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

constexpr std::string_view kPhase = "comparing states";

struct Pairing {
  std::vector<StateDifference> differences;
  std::vector<std::string> names;
  std::vector<SlotPair> tensors;
};

Pairing pair_tensors(const Value& first, const Value& second, std::string_view first_title,
                     std::string_view second_title) {
  Pairing pairing;
  for (const auto& [name, a, b] : pair_leaves(first, second)) {
    if (a == nullptr || b == nullptr) {
      pairing.differences.push_back({name, fmt::format("{} is only in {}", quote(name),
                                                       a != nullptr ? first_title : second_title)});
    } else if (is_tensor(*a) && form_of(*a) == form_of(*b)) {
      pairing.names.push_back(name);
      pairing.tensors.push_back({entry_of(*a), entry_of(*b), Box::whole(shape_of(*b))});
    } else if (*a != *b) {
      pairing.differences.push_back(
          {name, fmt::format("{} is {} in {}, but {} in {}", quote(name), describe_leaf(*a, b),
                             first_title, describe_leaf(*b, a), second_title)});
    }
  }
  return pairing;
}

// Collective.
std::vector<StateDifference> finish_comparing(Job& job, const LiveState& live, Pairing pairing) {
  for (const std::string& name : live.compare_replicas().names()) {
    pairing.differences.push_back(
        {name, fmt::format("{} differs between its replicas", quote(name))});
  }
  for (std::size_t i = 0; i < pairing.names.size(); ++i)
    job.engine().set_name(*pairing.tensors[i].second, pairing.names[i]);
  const std::vector<bool> differs = find_differing_together(job, pairing.tensors);
  for (std::size_t i = 0; i < differs.size(); ++i) {
    if (differs[i])
      pairing.differences.push_back(
          {pairing.names[i], fmt::format("{} has different values", quote(pairing.names[i]))});
  }
  return std::move(pairing.differences);
}

}  // namespace

std::vector<StateDifference> compare_states(const Dict& first, const Dict& second,
                                            const Group& group) try {
  Communicator& communicator = group.communicator();
  Job job(communicator);
  const LiveState live(job, [&] { return Dict{{"first", first}, {"second", second}}; });
  const Dict& both = live.root().as<Dict>();
  Pairing pairing =
      pair_tensors(both.at("first"), both.at("second"), "the first state", "the second state");

  return finish_comparing(job, live, std::move(pairing));
} catch (const MismatchError& error) {
  return {{"", error.what()}};
}

std::vector<StateDifference> compare_with_checkpoint(const Dict& state, const std::string& path,
                                                     const LoadOptions& options) try {
  Flight::finish_saves_to(options.group, path);
  Communicator& group = options.group.communicator();
  Job job(group, {}, {options.memory, options.threads, options.verify, options.read});
  const LiveState live(job, [&] { return state; });
  Catalog saved = open_together(job, path);
  apply_and_check(options.policy, saved, job);
  Pairing pairing;
  group.round(
      kPhase,
      [&] {
        pairing = pair_tensors(live.root(), saved.root, "the state", "the checkpoint");
        BinaryWriter outline;
        for (const std::string& name : pairing.names) outline.text(name);
        return digest_of(outline.bytes());
      },
      [](std::vector<std::string>& outlines) {
        if (all_alike(outlines)) return std::string();
        fail<UsageError>(
            "to compare a state with a checkpoint, all ranks need the same path and policy");
      });

  std::vector<StateDifference> differences = finish_comparing(job, live, std::move(pairing));
  join_costs(group, job.engine());
  return differences;
} catch (const MismatchError& error) {
  return {{"", error.what()}};
}

}  // namespace shardwright
