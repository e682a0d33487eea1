#include "formats/directory_writer.h"

#include <algorithm>
#include <filesystem>
#include <map>

#include "formats/dcp/dcp.h"
#include "formats/native/tables.h"
#include "formats/ranks/rank_files.h"
#include "formats/recognize.h"
#include "formats/safetensors/safetensors.h"
#include "formats/torch/torch_set.h"
#include "shard/binary.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

// A rename would otherwise replace a symbolic link, and could not take "." or "run/".
std::string real_path(const std::string& path) {
  std::error_code error;
  const std::filesystem::path real =
      std::filesystem::weakly_canonical(std::filesystem::absolute(path), error);
  if (error) fail<IoError>("{}: cannot examine: {}", printable(path), error.message());
  return real.has_filename() ? real : real.parent_path();
}

// The checkpoint that a file is part of, by a word of its own for each; empty for none.
std::string checkpoint_of(const std::string& name) {
  const std::string form = without_numbers(name);
  if (name == ".metadata" || is_dcp_rank_file(name)) return "dcp";
  if (name == native::kIndexName || native::is_data_file_name(name)) return "native";
  if (form == "model.safetensors" || form == "model.safetensors.index.json" ||
      form == "model-*-of-*.safetensors") {
    return "safetensors";
  }
  if (form == "pytorch_model.bin" || form == "pytorch_model.bin.index.json" ||
      form == "pytorch_model-*-of-*.bin") {
    return "bin";
  }
  return is_rank_safetensors_name(name) || !torch_rank_names({name}).empty() ? form : "";
}

// The files of the one checkpoint in a directory, which are all that overwriting it removes.
std::vector<std::string> files_of_checkpoint(const std::vector<std::string>& names,
                                             const std::string& path) {
  std::map<std::string, std::vector<std::string>> checkpoints;
  for (const std::string& name : names) checkpoints[checkpoint_of(name)].push_back(name);
  checkpoints.erase("");
  if (checkpoints.empty()) {
    fail<UsageError>("{}: is no checkpoint, and so is never overwritten: it holds {}",
                     printable(path), list_briefly(names));
  }
  if (checkpoints.size() > 1) {
    std::vector<std::string> examples;
    for (const auto& checkpoint : checkpoints) examples.push_back(checkpoint.second[0]);
    fail<UsageError>(
        "{}: holds several checkpoints ({}), and only one may be overwritten; move the others "
        "away, or write to a new path",
        printable(path), list_briefly(examples));
  }
  auto& [kind, own] = *checkpoints.begin();
  // Megatron-LM's
  if (kind == "dcp" && std::ranges::binary_search(names, "common.pt"))
    own.insert(own.end(), {"common.pt", "metadata.json"});
  std::ranges::sort(own);
  return own;
}

}  // namespace

DirectoryWriter::DirectoryWriter(const WriteRequest& request)
    : request(request),
      destination_(real_path(request.path)),
      publication_(request, parent_directory(destination_), destination_) {}

std::string DirectoryWriter::path_of(std::string_view name) const {
  return path_inside(publication_.temporary_path(), name, request.path);
}

void DirectoryWriter::write_small_file(FileSystem& files, std::string_view name,
                                       std::string_view bytes) const {
  const auto file = files.create(path_of(name), 0);
  file->write(0, bytes_of(bytes));
  file->finish(request.sync);
}

void DirectoryWriter::prepare(FileSystem& files) {
  const PathKind kind = files.kind(destination_);
  if (kind != PathKind::missing && kind != PathKind::directory) {
    fail<UsageError>("{}: already exists, and is not the directory that this format needs",
                     printable(request.path));
  }
  const std::vector<std::string> names =
      kind == PathKind::directory ? files.list(destination_) : std::vector<std::string>();
  swaps_ = !names.empty();
  if (swaps_ && !request.overwrite) publication_.refuse_existing();
  if (swaps_) replaced_ = files_of_checkpoint(names, request.path);
  std::vector<std::string> staying;
  std::ranges::set_difference(names, replaced_, std::back_inserter(staying));
  examine(files, staying);
  publication_.begin(files);
  is_growing_ = true;
  files.make_directories(publication_.temporary_path());
  if (swaps_) require_swapping(files);
}

void DirectoryWriter::refuse_beside(const std::vector<std::string>& names) const {
  if (names.empty()) return;
  fail<UsageError>(
      "{}: holds {}, which would be read with the new checkpoint or in its place; move that away, "
      "or write to a new path",
      printable(request.path), list_briefly(names));
}

void DirectoryWriter::require_swapping(FileSystem& files) const {
  const std::vector<std::string> trial{path_of("a"), path_of("b")};
  for (const std::string& path : trial) files.make_directories(path);
  const bool can_swap = files.swap(trial[0], trial[1]);
  remove_quietly(files, trial);
  if (can_swap) return;
  fail<UsageError>(
      "{}: cannot be overwritten safely: its file system cannot swap two directories in one step, "
      "so a crash could leave neither checkpoint. Write to a new path, and then remove the old one",
      printable(request.path));
}

void DirectoryWriter::commit(FileSystem& files, const std::vector<std::string>& receipts) {
  for (std::size_t index = 0; index < file_count(); ++index) {
    if (const std::string name = file_name(index, receipts[index]);
        !name.empty() && files.kind(path_of(name)) != PathKind::file) {
      fail<IoError>("{}: {} was written but is not there: the ranks do not share this directory",
                    printable(request.path), quote(name));
    }
  }
  complete(files, receipts);
  if (files.kind(destination_) == PathKind::directory)
    files.copy_permissions(destination_, publication_.temporary_path());
  if (request.sync) files.sync_directory(publication_.temporary_path());
  // From here on the temporary name may stand for the old checkpoint, which abandon() must spare.
  is_growing_ = !swaps_;
  publication_.publish_by(files, [&] {
    if (!swaps_) {
      // This takes the place of an empty directory, and of no other.
      files.rename(publication_.temporary_path(), destination_, true);
    } else if (!files.swap(publication_.temporary_path(), destination_)) {
      is_growing_ = true;
      fail<IoError>("{}: cannot be swapped with its new version", printable(request.path));
    }
  });
  if (swaps_) retire_old(files);
}

// What was no part of the old checkpoint, such as a README, moves over to the new one.
void DirectoryWriter::retire_old(FileSystem& files) const noexcept try {
  for (const std::string& name : files.list(publication_.temporary_path())) {
    const std::string place = path_inside(destination_, name, request.path);
    if (std::ranges::binary_search(replaced_, name) || files.kind(place) != PathKind::missing) {
      files.remove(path_of(name));
    } else {
      files.rename(path_of(name), place, false);
    }
  }
  files.remove(publication_.temporary_path());
} catch (const std::exception&) {
  // The new checkpoint stands, and what is left of the old one stays under the temporary name.
}

void DirectoryWriter::abandon(FileSystem& files) noexcept {
  if (!is_growing_) return;
  std::vector<std::string> paths;
  try {
    for (const std::string& name : files.list(publication_.temporary_path()))
      paths.push_back(path_of(name));
  } catch (const std::exception&) {
    paths.clear();  // It was never made, or has been published.
  }
  publication_.abandon(files, paths);
}

}  // namespace shardwright
