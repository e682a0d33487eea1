#include "runtime/checkpointer/folder/first_start.h"

#include <algorithm>

#include "formats/common/publish/step_names.h"
#include "formats/common/recognize/recognize.h"
#include "formats/registry/folders/other_checkpoints.h"
#include "formats/registry/registry.h"
#include "formats/store/paths.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

// A start from one of the folder's own checkpoints is the user's choice among them. But pretrained
// weights that lie beside another tool's steps say nothing about those steps.
bool is_chosen_among(const std::vector<std::string>& found, const std::string& folder,
                     const std::string& init_from) {
  if (init_from.empty()) return false;
  const std::string relative = path_from(folder, init_from);
  if (relative.empty()) return false;
  return is_named_as_progress(relative) || std::ranges::none_of(found, is_named_as_progress);
}

bool is_broken_link(Store& files, const std::string& path) try {
  return files.kind(path) == PathKind::missing && files.examine(path).is_link;
} catch (const IoError&) {
  return false;
}

}  // namespace

void require_first_start(Store& files, const std::string& folder,
                         const std::vector<std::string>& names, const std::string& init_from) {
  if (is_broken_link(files, folder))
    fail<IoError>("{}: is a link to a folder that is not there", printable(folder));
  if (names.empty()) return;
  if (const auto aside = std::ranges::find_if(names, is_set_aside); aside != names.end()) {
    fail<FormatError>(
        "{}: has no step, but {} was set aside. Give that its old name, or start in a new folder",
        printable(folder), quote(*aside));
  }
  if (const std::vector<std::string> own = all_formats().checkpoint_names(names); !own.empty()) {
    fail<UsageError>(
        "{}: is a checkpoint, with {}, and no run folder. Start from it with init_from, in a new "
        "folder",
        printable(folder), list_briefly(own));
  }
  std::vector<std::string> found = checkpoints_in(files, folder);
  // A step that is not among the names was never finished.
  std::erase_if(found,
                [&](const std::string& name) { return !std::ranges::binary_search(names, name); });
  if (found.empty() || is_chosen_among(found, folder, init_from)) return;
  fail<UsageError>(
      "{}: has no step_N to resume from, but holds checkpoints: {}. To go on from one, give its "
      "path as init_from. To start afresh, use a new folder",
      printable(folder), list_briefly(found));
}

}  // namespace shardwright
