#include "runtime/load/load.h"

#include <shardwright/module.h>

#include "formats/open.h"
#include "runtime/engine/job.h"
#include "runtime/load/agreement.h"
#include "shard/any_tensor.h"
#include "shard/binary.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

void require_equal_ties(Engine& engine, const std::list<Binding>& bindings,
                        const std::string& path) {
  for (const Binding& binding : bindings) {
    if (binding.tied_to == nullptr) continue;
    const Binding& loader = *binding.tied_to;
    std::vector<Slot> first;
    std::vector<Slot> second;
    for (const LocalShard& shard : local_shards_of(loader.destination())) {
      first.push_back({loader.entry, shard.box});
      second.push_back({binding.entry, shard.box});
    }
    if (loader.entry->shape != binding.entry->shape ||
        engine.digests(first) != engine.digests(second)) {
      fail<MismatchError>(
          "{}: {} and {} are one tensor in the target, but differ in the checkpoint; untie them, "
          "or "
          "drop one with a policy",
          printable(path), quote(loader.name), quote(binding.name));
    }
  }
}

Plan plan_bindings(Engine& engine, const std::list<Binding>& bindings) {
  std::vector<Piece> pieces;
  for (const Binding& binding : bindings) {
    if (binding.tied_to != nullptr) continue;
    for (const LocalShard& shard : local_shards_of(binding.destination())) {
      engine.collect(*binding.entry, shard.box, shard.tensor, pieces);
    }
  }
  return engine.prepare(std::move(pieces));
}

void install_resized(const std::list<Binding>& bindings) {
  for (const Binding& binding : bindings) {
    const Value& resized = (binding.tied_to != nullptr ? *binding.tied_to : binding).resized;
    if (const auto* plain = resized.get_if<Tensor>()) binding.target.as<Tensor>().set_data(*plain);
    if (const auto* sharded = resized.get_if<ShardedTensor>()) {
      binding.target.as<ShardedTensor>().set_data(*sharded);
    }
  }
}

std::vector<RankCost> read_together(Communicator& group, Engine& engine, const Plan& plan,
                                    const Stopwatch& stopwatch) {
  std::string encoded;
  try {
    encoded = group.round(
        "reading",
        [&] {
          engine.run(plan);
          return finish_reading(engine, stopwatch.seconds());
        },
        [](std::vector<std::string>& finished) {
          BinaryWriter out;
          for (const RankCost& cost : total_costs(finished)) out.fixed(cost);
          return out.take();
        });
  } catch (const Error&) {
    Outcome failure = Outcome::of_current_exception();
    failure.text += "\nThe target is partly overwritten.";
    failure.raise();
  }
  std::vector<RankCost> costs;
  for (BinaryReader in(encoded); !in.done();) costs.push_back(in.fixed<RankCost>());
  return costs;
}

LoadReport load_catalog(FileSystem& files, const std::function<Catalog()>& open,
                        const Target& target, const std::string& path, const LoadOptions& options) {
  const Stopwatch stopwatch;
  Communicator& group = options.group.communicator();
  const std::unique_ptr<Engine> engine =
      start_engine(group, files, options.memory, options.threads, options.verify);
  const auto read_now = [&](const StoredTensor& stored) {
    Tensor tensor = Tensor::empty(stored.shape(), stored.dtype());
    std::vector<Piece> pieces;
    engine->collect(*stored.entry(), Box::whole(stored.shape()), tensor, pieces);
    engine->run(engine->prepare(std::move(pieces)));
    engine->ledger().settle();
    return tensor;
  };

  Catalog catalog;
  const MatchContext context{catalog, options.policy.rules(), group.rank(), group.size(), read_now};
  Matching matching;
  group.together("opening the checkpoint", [&] { catalog = open(); });
  group.together("matching names", [&] { matching = match_target(target, context); });
  agree_on_matching(group, matching, context, path);

  Plan plan;
  group.together("planning the reads", [&] {
    for (const Binding& binding : matching.bindings)
      engine->set_name(*binding.entry, binding.saved_name);
    require_equal_ties(*engine, matching.bindings, path);
    plan = plan_bindings(*engine, matching.bindings);
  });
  matching.report.ranks = read_together(group, *engine, plan, stopwatch);
  group.together("finishing the load", [&] {
    install_resized(matching.bindings);
    for (const auto& finisher : matching.finishers) finisher();
  });
  matching.report.format = catalog.format;
  return std::move(matching.report);
}

}  // namespace

LoadReport load_target(FileSystem& files, const Target& target, const std::string& path,
                       const LoadOptions& options) {
  const auto open = [&] { return options.policy.rules().apply(open_checkpoint(files, path)); };
  return load_catalog(files, open, target, path, options);
}

LoadReport load(Dict& state, const std::string& path, const LoadOptions& options) {
  return load_target(local_file_system(), {&state, nullptr}, path, options);
}

LoadReport load(Stateful& target, const std::string& path, const LoadOptions& options) {
  return load_target(local_file_system(), {nullptr, &target}, path, options);
}

Value read(const std::string& path, const LoadOptions& options) {
  Value whole;
  load_target(local_file_system(), {nullptr, nullptr, &whole}, path, options);
  return whole;
}

void Module::load_state_dict(const Dict& state) {
  const auto open = [&] {
    Catalog catalog{state, "memory"};
    walk(catalog.root, [](const std::string&, Value& node) {
      if (is_tensor(node)) node = StoredTensor(entry_of(node));
      return true;
    });
    return catalog;
  };
  load_catalog(local_file_system(), open, {nullptr, this}, "the state dict", {});
}

}  // namespace shardwright
