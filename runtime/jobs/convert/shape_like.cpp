#include "runtime/jobs/convert/shape_like.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "runtime/jobs/load/agreement.h"
#include "runtime/jobs/load/load.h"
#include "runtime/jobs/open/open_together.h"
#include "shard/any_tensor.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {

Dict open_like(Store& files, const std::string& like) {
  return target_like(open_alone(files, like, StepScope::weights).root,
                     [](const std::string&, const EntryPtr& entry) { return StoredTensor(entry); });
}

Likeness shape_like(Job& job, const Catalog& source, const std::string& path, const Dict& tensors,
                    const std::string& like, const PolicyRules& policy,
                    std::vector<std::string>& warnings) {
  Communicator& group = job.group();
  const MatchContext context{source, policy};
  Value model = tensors;
  Matching matching;
  group.together("matching names", [&] { matching = match_target({&model.as<Dict>()}, context); });
  agree_on_matching(group, matching, context, path);
  warnings.insert(warnings.end(), matching.report.warnings.begin(), matching.report.warnings.end());
  if (!matching.report.unused.empty()) {
    warnings.push_back(fmt::format("not in {}, and left out: {}", printable(like),
                                   fmt::join(summarise_names(matching.report.unused, 3), "; ")));
  }

  std::unordered_map<std::string, std::string> saved_names;
  std::unordered_map<std::string, EntryPtr> by_name;
  std::unordered_map<EntryPtr, EntryPtr> by_tie;
  for (const Binding& binding : matching.bindings) {
    by_name.emplace(binding.name, binding.entry);
    saved_names.emplace(binding.name, binding.saved_name);
    by_tie.emplace(entry_of(binding.target), binding.entry);
  }
  // A name that is kept, or allowed to be missing, holds on to the model's values.
  walk(model, [&](const std::string& name, Value& node) {
    if (!is_tensor(node)) return true;
    if (const auto named = by_name.find(name); named != by_name.end()) {
      node = StoredTensor(named->second);
    } else if (const auto tied = by_tie.find(entry_of(node)); tied != by_tie.end()) {
      node = StoredTensor(tied->second);
    }
    return false;
  });
  return {std::move(model), std::move(saved_names)};
}

}  // namespace shardwright
