#include "runtime/state/target/per_rank.h"

#include <fmt/format.h>

#include "shard/any_tensor.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

// Objects get their state, and tensors their elements, since the program holds them elsewhere too.
void put_in_place(Value& old, Value fresh) {
  if (old.is<StatefulPtr>()) return old.as<StatefulPtr>()->load_state_dict(fresh.as<Dict>());
  if (old.is<Tensor>() && fresh.is<Tensor>() && form_of(old) == form_of(fresh))
    return old.as<Tensor>().copy_from(fresh.as<Tensor>());
  const auto put_item = [](Value& before, Value& item) {
    put_in_place(before, std::move(item));
    item = before;
  };
  if (old.is<Dict>() && fresh.is<Dict>()) {
    for (DictItem& item : fresh.as<Dict>()) put_item(old.as<Dict>()[item.key], item.value);
  } else if (sequence_in(old) != nullptr && sequence_in(fresh) != nullptr) {
    std::vector<Value>& items = *sequence_in(fresh);
    sequence_in(old)->resize(items.size());
    for (std::size_t i = 0; i < items.size(); ++i) put_item((*sequence_in(old))[i], items[i]);
  }
  old = std::move(fresh);
}

// Every rank reads all the saved values, and the hook runs once their tensors are filled.
void redistribute(const std::string& name, PerRank& own, const std::string& saved_name,
                  const Dict& by_rank, const PerRankFit& fit, MatchResults& results) {
  const auto saved = std::make_shared<List>(by_rank.size());
  const Value* count = by_rank.attributes().find("world_size");
  for (std::size_t i = 0; i < saved->size(); ++i) {
    const Value* one = by_rank.find(i);
    if (one == nullptr || count == nullptr || *count != Value(saved->size())) {
      results.matching.mismatch.other.push_back(
          fmt::format("{} cannot be redistributed, since only some of its {} saved a value",
                      quote(name), fit.saved_by));
      return;
    }
    // Python's merger knows the values by these names.
    results.replacer.replace(fmt::format("{}[{}]", name, i), (*saved)[i], saved_name, *one);
  }
  results.matching.finishers.emplace_back([&own, saved, fit] {
    put_in_place(own.value(), own.options().redistribute(*saved, fit.position, fit.positions));
  });
  results.matching.report.warnings.push_back(fmt::format(
      "{} was saved by {}, and is redistributed to {}", quote(name), fit.saved_by, fit.loaded_by));
}

}  // namespace

PerRankFit::PerRankFit(const PerRank& target, const Dict& by_rank, int rank, int world_size) {
  const bool is_along_mesh = target.options().positions > 0;
  position = is_along_mesh ? target.options().position : rank;
  positions = is_along_mesh ? target.options().positions : world_size;
  const Value* saved = by_rank.attributes().find("world_size");
  const bool was_along_mesh = by_rank.attributes().contains(kAlongMeshAttribute);
  // Values that were saved by rank do not say which ranks had one position. They fit a mesh only
  // where it has a position for each rank.
  is_exact =
      saved != nullptr && *saved == Value(positions) && (was_along_mesh || positions == world_size);
  const auto unit = [](bool is_mesh) { return is_mesh ? "positions along a mesh" : "ranks"; };
  saved_by = fmt::format("{} {}", saved != nullptr ? repr(*saved) : "?", unit(was_along_mesh));
  loaded_by =
      is_along_mesh ? fmt::format("{} {}", positions, unit(true)) : fmt::to_string(positions);
}

void match_other_number(const std::string& name, Value& target, const std::string& saved_name,
                        const Dict& by_rank, const PerRankFit& fit, const MatchContext& context,
                        MatchResults& results) {
  Matching& matching = results.matching;
  if (auto& own = target.as<PerRank>(); own.options().redistribute) {
    redistribute(name, own, saved_name, by_rank, fit, results);
  } else if (context.policy.keeps_per_rank()) {
    matching.report.kept.push_back(name);
    matching.report.warnings.push_back(fmt::format(
        "{} was saved by another number of ranks, and each rank keeps its own", printable(name)));
  } else {
    matching.mismatch.misfits.push_back(
        {name, saved_name, form_of(target), "PerRank of " + fit.saved_by,
         fmt::format("this job has {}; name it under `keep`, or set `per_rank: keep`, to go on "
                     "without it. A `redistribute` hook can share it out instead",
                     fit.loaded_by)});
  }
}

}  // namespace shardwright
