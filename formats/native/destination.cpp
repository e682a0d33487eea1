#include "formats/native/destination.h"

#include <algorithm>

#include "formats/common/publish/checkpoint_files.h"
#include "formats/common/publish/replacement.h"
#include "formats/common/publish/step_names.h"
#include "formats/common/recognize/recognize.h"
#include "formats/dcp/dcp.h"
#include "formats/hdf5/hdf5_file.h"
#include "formats/native/tables.h"
#include "shard/fail.h"

namespace shardwright::native {
namespace {

bool is_native_index(Store& files, const std::string& path) {
  try {
    const auto file = files.open(path);
    return is_hdf5_file(*file) && look_up_in_hdf5(*file, kReservedGroup, kTablesName).bytes;
  } catch (const FormatError&) {
    return false;
  }
}

[[noreturn]] void refuse_other_format(const std::string& directory,
                                      const std::vector<std::string>& names) {
  fail<UsageError>("{}: holds a checkpoint of another format ({}), which is never overwritten",
                   printable(directory), list_briefly(names));
}

}  // namespace

std::vector<std::string> examine_destination(Store& files, const WriteRequest& request,
                                             const Publication& publication) {
  const std::string& directory = request.path;
  const PathKind kind = files.kind(directory);
  if (kind == PathKind::missing) return {};
  if (kind != PathKind::directory) {
    fail<UsageError>("{}: already exists, and is not the directory that a native checkpoint needs",
                     printable(directory));
  }
  clear_ended_writes(files, directory, files.list(directory));
  const std::vector<std::string> names = settled_names(files, DirectoryLock(files, directory));
  std::vector<std::string> foreign;
  bool has_data = false;
  for (std::string& name : without_bookkeeping(names)) {
    if (!is_data_file_name(name)) {
      foreign.push_back(std::move(name));
    } else if (name.find(id_text(request.id)) == std::string::npos) {
      has_data = true;
    } else {
      fail<UsageError>("{}: already has {}, with the id of this write", printable(directory),
                       quote(name));
    }
  }
  // Beside data files, even an index that is too damaged to be recognised is one of ours.
  const bool has_checkpoint =
      std::find(foreign.begin(), foreign.end(), kIndexName) != foreign.end() &&
      (has_data || is_native_index(files, path_inside(directory, kIndexName, directory)));
  if (has_checkpoint) {
    if (!request.overwrite) publication.refuse_existing();
    return native_checkpoint(files, directory, names).names;
  }
  if (const auto others = checkpoint_names(foreign);
      !others.empty() || is_dcp_directory(files, directory)) {
    refuse_other_format(directory, others.empty() ? foreign : others);
  }
  publication.require_empty(foreign);
  if (const std::vector<SavedStep> steps = steps_among(foreign); !steps.empty()) {
    fail<UsageError>("{}: is a run folder, with {}; write to a new path", printable(directory),
                     quote(steps.back().name));
  }
  return {};
}

// Files that a user has put there meanwhile, such as a generator's state, are no reason to refuse.
std::vector<std::string> reexamine_destination(Store& files, const WriteRequest& request,
                                               const Publication& publication,
                                               const DirectoryLock& lock) {
  const std::vector<std::string> names = settled_names(files, lock);
  if (std::ranges::binary_search(names, kIndexName)) {
    if (!request.overwrite) publication.refuse_existing();
    std::vector<std::string> replaced = native_checkpoint(files, request.path, names).names;
    std::erase(replaced, kIndexName);
    return replaced;
  }
  if (std::ranges::binary_search(names, "model.safetensors"))
    refuse_other_format(request.path, {"model.safetensors"});
  if (const auto others = indexed_checkpoints(files, request.path, names); !others.empty())
    refuse_other_format(request.path, others.front().names);
  return {};
}

}  // namespace shardwright::native
