#include "runtime/jobs/load/load.h"

#include <shardwright/module.h>

#include "runtime/engine/differing_slots.h"
#include "runtime/engine/job.h"
#include "runtime/engine/join_column_sums.h"
#include "runtime/engine/probe_frames.h"
#include "runtime/group/warnings.h"
#include "runtime/jobs/load/agreement.h"
#include "runtime/jobs/open/apply_policy.h"
#include "runtime/jobs/open/open_adapter.h"
#include "runtime/jobs/open/open_together.h"
#include "runtime/jobs/open/step_parts.h"
#include "runtime/jobs/save/background_save.h"
#include "runtime/names/export/export.h"
#include "runtime/state/fill/fill.h"
#include "shard/any_tensor.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

// Collective.
void require_equal_ties(Job& job, const std::list<Binding>& bindings, const std::string& path) {
  constexpr std::string_view kPhase = "comparing tied tensors";
  const auto refuse = [&](const Binding& binding) {
    fail<MismatchError>(
        "{}: {} and {} are one tensor in the target, but differ in the checkpoint; untie them, or "
        "drop one with a policy",
        printable(path), quote(binding.tied_to->name), quote(binding.name));
  };
  std::vector<SlotPair> pairs;
  std::vector<const Binding*> owners;
  job.group().together(kPhase, [&] {
    for (const Binding& binding : bindings) {
      if (binding.tied_to == nullptr) continue;
      for (const Binding* one : {binding.tied_to, &binding})
        job.engine().set_name(*one->entry, one->saved_name);
      if (binding.tied_to->entry->shape != binding.entry->shape) refuse(binding);
      for_each_local_shard(binding.tied_to->destination(), [&](const Box& box, const Tensor&) {
        if (job.engine().are_surely_equal(*binding.tied_to->entry, *binding.entry, box)) return;
        pairs.push_back({binding.tied_to->entry, binding.entry, box});
        owners.push_back(&binding);
      });
    }
  });
  const std::vector<bool> differs = find_differing(job, pairs);
  job.group().together(kPhase, [&] {
    for (std::size_t i = 0; i < pairs.size(); ++i) {
      if (differs[i]) refuse(*owners[i]);
    }
  });
}

[[noreturn]] void rethrow_as_partly_overwritten() {
  Outcome failure = Outcome::of_current_exception();
  failure.text += kPartlyOverwritten;
  failure.raise();
}

std::vector<RankCost> fill_target(Job& job, const ExchangePlan& plan,
                                  const std::list<Binding>& bindings, const std::string& path,
                                  const Stopwatch& stopwatch) try {
  double seconds = 0;
  if (job.group().size() > 1) job.engine().sum_only_own_columns();
  job.run(plan, [&] { seconds = stopwatch.seconds(); });
  join_column_sums(job);

  // Checksums come first, so that damage is not taken for a mismatch.
  std::vector<RankCost> costs = job.join_costs(seconds);
  require_overlaps_agree(job, bindings, path);
  return costs;
} catch (const Error&) {
  rethrow_as_partly_overwritten();
}

}  // namespace

LoadReport load_catalog(Stores stores, const std::function<Catalog(Job&)>& open,
                        const Target& target, const std::string& path, const LoadOptions& options,
                        const BeforeWriting& before_writing) {
  const Stopwatch stopwatch;
  Communicator& group = options.group.communicator();
  Job job(group, stores,
          {options.memory, options.threads, options.verify, options.read, {path, options.adapter}});
  Engine& engine = job.engine();
  const auto fill_now = [&](const Entry& entry, const Value& tensor) {
    std::vector<Piece> pieces;
    engine.collect(entry, tensor, pieces);
    engine.synchronize();  // The hook may have work under way.
    job.fetch_alone(std::move(pieces));
  };

  Catalog catalog = open(job);
  const Policy policy =
      apply_for_target(options.policy, catalog, job, {open_adapter(job, options.adapter), &target});
  EarlyFiller early(job, *target.allocator);
  const MatchContext context{catalog,
                             policy.rules(),
                             group.rank(),
                             group.size(),
                             fill_now,
                             target.allocator,
                             std::bind_front(&EarlyFiller::fill, &early)};
  Matching matching;
  const ExchangePlan plan = [&] {
    try {
      group.together("matching names", [&] {
        matching = match_target(target, context);
        early.serve_others();
      });
      agree_on_matching(group, matching, context, path, target.warns_of_unused);
      matching.taken = std::vector<std::string>();  // The plan can use that memory.
      require_equal_ties(job, matching.bindings, path);
      return job.prepare([&] {
        std::vector<Piece> pieces = collect_bindings(engine, matching.bindings);
        probe_small_frames(engine, stores, pieces);
        return pieces;
      });
    } catch (const Error&) {
      if (!early.has_filled()) throw;
      if (before_writing) before_writing({});
      rethrow_as_partly_overwritten();
    }
  }();
  if (before_writing) group.together("starting to read", [&] { before_writing(matching.report); });
  matching.report.ranks = fill_target(job, plan, matching.bindings, path, stopwatch);
  group.together("finishing the load", [&] {
    install_resized(matching.bindings, *target.allocator);
    for (const auto& finisher : matching.finishers) finisher();
  });
  matching.report.format = catalog.format;
  report_computed(catalog, matching.report);
  job.describe(matching.report);
  gather_warnings(group, matching.report.warnings);
  return std::move(matching.report);
}

LoadReport load_target(Stores stores, const Target& target, const std::string& path,
                       const LoadOptions& options, const BeforeWriting& before_writing) {
  BackgroundSave::finish_saves_to(options.group, path);
  const auto open = [&](Job& job) {
    return open_together(job, path, scope_for(options.policy.rules(), target));
  };
  return load_catalog(stores, open, target, path, options, before_writing);
}

LoadReport load(Dict& state, const std::string& path, const LoadOptions& options) {
  return load_target({}, {&state, nullptr}, path, options);
}

LoadReport load(Stateful& target, const std::string& path, const LoadOptions& options) {
  return load_target({}, {nullptr, &target}, path, options);
}

Value read(const std::string& path, const LoadOptions& options) {
  Value whole;
  load_target({}, {nullptr, nullptr, &whole}, path, options);
  return whole;
}

void Module::load_state_dict(const Dict& state) {
  const auto open = [&](Job&) {
    Catalog catalog{state, "memory"};
    walk(catalog.root, [](const std::string&, Value& node) {
      if (is_tensor(node)) node = StoredTensor(entry_of(node));
      return true;
    });
    return catalog;
  };
  load_catalog({}, open, {nullptr, this}, "the state dict", {});
}

}  // namespace shardwright
