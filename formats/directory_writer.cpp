#include "formats/directory_writer.h"

#include <algorithm>
#include <filesystem>

#include "formats/native/tables.h"
#include "formats/recognize.h"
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

// The files that make a directory a checkpoint, and so are all that overwriting it removes.
bool is_checkpoint_file(std::string_view name) {
  const auto has = [&](std::string_view start, std::string_view end) {
    return name.starts_with(start) && name.ends_with(end);
  };
  const auto is_part = [&](std::string_view start, std::string_view end) {
    return has(start, end) && name.find("-of-") != name.npos;
  };
  const bool is_rank_file =
      has("rank_", ".pt") && name.find_first_not_of("0123456789", 5) == name.size() - 3;
  return name == ".metadata" || has("__", ".distcp") || has("__", ".metadata") || is_rank_file ||
         name == "model.safetensors" || name == "model.safetensors.index.json" ||
         is_part("model-", ".safetensors") || is_part("shard-", ".safetensors") ||
         name == "pytorch_model.bin" || name == "pytorch_model.bin.index.json" ||
         is_part("pytorch_model-", ".bin") || name == native::kIndexName ||
         native::is_data_file_name(name);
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
  if (swaps_ && std::none_of(names.begin(), names.end(), is_checkpoint_file)) {
    fail<UsageError>("{}: is no checkpoint, and so is never overwritten: it holds {}",
                     printable(request.path), list_briefly(names));
  }
  examine(files);
  publication_.begin(files);
  is_growing_ = true;
  files.make_directories(publication_.temporary_path());
  if (swaps_) require_swapping(files);
}

void DirectoryWriter::require_swapping(FileSystem& files) const {
  const std::vector<std::string> trial{path_of("a"), path_of("b")};
  for (const std::string& path : trial) files.make_directories(path);
  const bool can_swap = files.swap(trial[0], trial[1]);
  remove_quietly(files, trial);
  if (can_swap) return;
  fail<UsageError>(
      "{}: cannot be overwritten safely: its file system cannot swap two directories in one step, "
      "so a crash could "
      "leave neither checkpoint. Write to a new path, and then remove the old one",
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
    if (is_checkpoint_file(name) || files.kind(place) != PathKind::missing) {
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
