#include "runtime/jobs/save/save_plan.h"

#include <algorithm>
#include <utility>

#include "formats/registry/registry.h"
#include "runtime/names/export/export.h"
#include "runtime/state/union/united_state.h"
#include "shard/any_tensor.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

// Collective. The tensors that every rank holds whole, and alike.
std::unordered_set<const Entry*> find_replicated(Communicator& group, const UnitedState& united,
                                                 const ReplicaFaults& faults) {
  const std::unordered_set<std::string_view> differing(faults.buffers.begin(),
                                                       faults.buffers.end());
  const auto mark_own = [&] {
    std::vector<bool> marks;
    for (const UnitedTensor& tensor : united.tensors) {
      const std::vector<LocalShard> shards = tensor.own_shards();
      const bool is_whole = shards.size() == 1 && shards[0].box.shape == tensor.note->shape;
      // On one rank, only its type tells a sharded tensor from a replica.
      marks.push_back(is_whole && !differing.contains(tensor.name) &&
                      (group.size() > 1 || tensor.own.is<Tensor>() || tensor.note->shape.empty()));
    }
    return marks;
  };
  const std::vector<bool> everywhere =
      group.reduce("comparing replicas", mark_own, [](auto& all, const auto& later) {
        std::transform(all.begin(), all.end(), later.begin(), all.begin(), std::logical_and());
      });
  std::unordered_set<const Entry*> replicated;
  for (std::size_t i = 0; i < everywhere.size(); ++i) {
    if (everywhere[i]) replicated.insert(united.tensors[i].entry.get());
  }
  return replicated;
}

// A load finds the root's values, and those of a dict with tensors or PerRank values, by their
// names. It replaces any other dict whole if it must. Returns whether `node` is found by names.
bool require_distinct_names(const std::string& name, const Value& node, bool is_root) {
  const auto* dict = node.get_if<Dict>();
  if (dict != nullptr && dict->kind() == Dict::Kind::per_rank) return true;
  bool is_by_names = is_root;
  for_each_child(node, [&](const Value& key, const Value& child) {
    if (is_tensor(child) || require_distinct_names(child_name(name, key), child, false))
      is_by_names = true;
  });
  if (const auto twin =
          is_by_names && dict != nullptr ? find_name_collision(*dict) : std::nullopt) {
    fail<UsageError>(
        "cannot save: two values have the name {}, so a load could not tell them apart; give one "
        "of them another key",
        quote(join_name(name, *twin)));
  }
  return is_by_names;
}

// An attribute of a state's root, by which Python passes ModelExport::own_assets as a dict.
constexpr const char* kOwnAssets = "shardwright.assets";

void take_own_assets(WriteRequest& request) {
  Dict& root = request.catalog.root.as<Dict>();
  if (!std::as_const(root).attributes().contains(kOwnAssets)) return;
  const Value assets = root.attributes().pop(kOwnAssets);
  for (const auto& [name, text] : assets.as<Dict>())
    request.model.own_assets.emplace(name.as<std::string>(), text.as<std::string>());
}

}  // namespace

SaveMemory& SaveMemory::of(const Group& group) {
  thread_local SaveMemory of_lone_groups;
  if (group.size() == 1) return of_lone_groups;
  std::any& memory = group.communicator().save_cache();
  return memory.has_value() ? std::any_cast<SaveMemory&>(memory) : memory.emplace<SaveMemory>();
}

SavePlan plan_save(const SaveTask& task, Engine& engine, UnionCache& cache) {
  Communicator& group = task.options.group.communicator();
  SavePlan plan;
  plan.request.path = task.path;
  plan.request.shards = group.size();
  const auto make_entry = [&](std::size_t, const UnitedTensor& tensor) {
    // A rank is never asked for the elements of a tensor that it does not have.
    EntryPtr entry = tensor.own.is<None>() ? tensor.note : entry_of(tensor.own);
    plan.request.shardings.emplace(entry.get(), tensor.note->sharding);
    if (tensor.note->has_replicas) plan.with_replicas.insert(entry.get());
    return entry;
  };
  UnitedState united(group, engine, task.state, make_entry, &cache);
  const ReplicaFaults faults = united.compare_replicas(group, engine);
  faults.require_only_buffers("save");
  plan.request.replicated = find_replicated(group, united, faults);
  plan.request.catalog.root = std::move(united.root);
  take_own_assets(plan.request);
  // Keys that the caller has spelled stay in DCP, as with dcp.save(), since dcp.load() is given the
  // same ones. Python has already removed the wrappers of the modules that it was given.
  if (format_to_write(task.options.format, task.path).is_model_folder &&
      !task.options.whole_snapshot)
    remove_wrappers(plan.request.catalog.root);
  require_distinct_names("", plan.request.catalog.root, true);
  plan.report.differing_buffers = faults.buffers;
  plan.report.reused_plan = united.is_reused;
  faults.warn(plan.report.warnings);
  return plan;
}

std::function<SaveReport()> prepare_write(const SaveTask& task, Job& job, SavePlan& plan) {
  job.find_held = std::move(plan.find_held);
  if (task.write)
    return std::bind_front(task.write, std::ref(job), std::ref(plan.request), plan.report);
  return std::bind_front(&WriteJob::run,
                         std::make_shared<WriteJob>(job, plan.request, task.options, plan.holders,
                                                    task.make_writer, plan.report));
}

}  // namespace shardwright
