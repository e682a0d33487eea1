#include "formats/native/destination.h"

#include <algorithm>

#include "formats/dcp/dcp.h"
#include "formats/hdf5/hdf5_file.h"
#include "formats/native/tables.h"
#include "formats/recognize.h"
#include "shard/fail.h"

namespace shardwright::native {
namespace {

bool is_native_index(FileSystem& files, const std::string& path) {
  try {
    const auto file = files.open(path);
    return is_hdf5_file(*file) && look_up_in_hdf5(*file, kReservedGroup, kTablesName).bytes;
  } catch (const FormatError&) {
    return false;
  }
}

}  // namespace

std::vector<std::string> examine_destination(FileSystem& files, const WriteRequest& request,
                                             const Publication& publication) {
  const std::string& directory = request.path;
  const PathKind kind = files.kind(directory);
  if (kind == PathKind::missing) return {};
  if (kind != PathKind::directory) {
    fail<UsageError>("{}: already exists, and is not the directory that a native checkpoint needs",
                     printable(directory));
  }
  std::vector<std::string> obsolete;
  std::vector<std::string> foreign;
  bool has_data = false;
  for (std::string& name : files.list(directory)) {
    has_data = has_data || is_data_file_name(name);
    if (!is_data_file_name(name) && !Publication::is_temporary(name)) {
      foreign.push_back(std::move(name));
    } else if (name.find(id_text(request.id)) == std::string::npos) {
      obsolete.push_back(path_inside(directory, name, directory));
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
    return obsolete;
  }
  if (const auto others = checkpoint_names(foreign);
      !others.empty() || is_dcp_directory(files, directory)) {
    fail<UsageError>("{}: holds a checkpoint of another format ({}), which is never overwritten",
                     printable(directory), list_briefly(others.empty() ? foreign : others));
  }
  if (!foreign.empty() && !request.overwrite) {
    fail<UsageError>(
        "{}: is not empty: it holds {}; to write beside that, ask for overwrite (--overwrite)",
        printable(directory), list_briefly(foreign));
  }
  return obsolete;
}

}  // namespace shardwright::native
