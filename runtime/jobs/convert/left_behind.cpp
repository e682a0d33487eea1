#include "runtime/jobs/convert/left_behind.h"

#include <algorithm>

#include "formats/common/recognize/recognize.h"
#include "shard/caller.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

std::string_view selecting_all_that_is_read() {
  return for_caller({"`--select .`", "policy={\"select\": \".\"}", "Policy::with_select(\".\")"});
}

void refuse_pickled_modules(const Catalog& catalog, const std::string& source) {
  if (catalog.pickled_modules.empty()) return;
  const std::string& name = catalog.pickled_modules[0];
  const bool is_of_tensor =
      is_tensor(catalog.root) ||
      std::ranges::count(stored_tensors(catalog.root), name, &NamedEntry::name) > 0;
  fail<UsageError>(
      "{}: {} {}. If the weights are all you need, select them by name, or give {} to take "
      "everything in the form that `inspect` shows",
      printable(source), name.empty() ? "it" : quote(name),
      is_of_tensor ? "is a tensor with other tensors as attributes, which a conversion would lose"
                   : "is a whole pickled module. A conversion would keep only its state dict, and "
                     "lose its class and its other attributes",
      selecting_all_that_is_read());
}

// Elsewhere these are warnings, since the source still has what the result lacks.
void refuse_losses_in_place(const Catalog& catalog, const std::string& source) {
  if (catalog.losses.empty()) return;
  fail<UsageError>(
      "{}: converting it onto itself would lose something for good: {}. Write to another path, or "
      "give {} to take just what is read",
      printable(source), catalog.losses[0], selecting_all_that_is_read());
}

}  // namespace

std::vector<std::string> require_nothing_left_behind(const OpenedFolder& folder,
                                                     const std::string& source,
                                                     const std::string& destination) {
  refuse_pickled_modules(folder.catalog, source);
  if (is_same_file(source, destination)) refuse_losses_in_place(folder.catalog, source);
  // A conversion in place leaves the folder's other files where they are.
  if (is_same_file(folder.catalog.surroundings.folder, destination)) return {};
  std::vector<std::string> state;
  std::vector<std::string> unusable;
  for (const Companion& companion : folder.companions) {
    if (companion.is_optional) continue;
    (companion.kind == Companion::Kind::unusable ? unusable : state).push_back(companion.name);
  }
  if (!state.empty() && !folder.catalog.tool.empty()) {
    fail<UsageError>(
        "{}: has state that is no part of a step of {}, which a conversion would leave behind: {}. "
        "Move that out of the folder, or select one part of the step, such as 'model'",
        printable(source), folder.catalog.tool, list_briefly(state));
  }
  if (!state.empty()) {
    fail<UsageError>(
        "{}: has more state beside the checkpoint, which a conversion would leave behind: {}. Give "
        "{} to convert the checkpoint alone. The others convert by their own paths",
        printable(source), list_briefly(state), selecting_all_that_is_read());
  }
  if (unusable.empty()) return {};
  return {fmt::format("these files beside the checkpoint hold no state that can be read: {}",
                      list_briefly(unusable))};
}

}  // namespace shardwright
