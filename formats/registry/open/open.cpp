#include "formats/registry/open/open.h"

#include <algorithm>
#include <array>

#include "formats/common/publish/replacement.h"
#include "formats/common/publish/step_names.h"
#include "formats/common/ranks/rank_files.h"
#include "formats/common/recognize/other_formats.h"
#include "formats/common/recognize/recognize.h"
#include "formats/dcp/dcp.h"
#include "formats/frameworks/frameworks.h"
#include "formats/hdf5/hdf5_file.h"
#include "formats/native/native.h"
#include "formats/registry/open/model_folder.h"
#include "formats/safetensors/safetensors.h"
#include "formats/store/paths.h"
#include "formats/torch/pickled_modules.h"
#include "formats/torch/torch_file.h"
#include "formats/torch/torch_set.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

struct FileFormat {
  bool (*recognizes)(const File& file, std::string_view head);
  Catalog (*open)(Store& files, const File& file);
};

Catalog open_hdf5(Store& /*files*/, const File& file) {
  if (auto native = open_native_index(file)) return std::move(*native);
  return open_plain_hdf5(file);
}

bool is_json(std::string_view text) { return text.starts_with('{') || comment_size(text) > 0; }

std::string_view name_of(std::string_view path) { return path.substr(path.rfind('/') + 1); }

// Strictest test first. The length that starts a safetensors file can read as the start of a
// pickle, a zip or JSON, and HDF5 may follow a user block that holds anything.
constexpr std::array kFileFormats{
    FileFormat{[](const File&, std::string_view head) { return is_safetensors(head); },
               [](Store&, const File& file) { return open_safetensors(file); }},
    FileFormat{[](const File&, std::string_view head) { return is_torch_file(head); },
               open_lone_torch_file},
    FileFormat{[](const File& file, std::string_view) { return is_hdf5_file(file); }, open_hdf5},
    FileFormat{[](const File&, std::string_view head) { return is_json(skip_text_lead(head)); },
               open_safetensors_index},
};

Catalog open_file(Store& files, const std::string& path) {
  const auto file = files.open(path);
  // DCP's metadata is a bare pickle, which only its name and neighbours tell apart.
  if (name_of(path) == ".metadata") return open_dcp(files, parent_directory(path));
  if (is_dcp_rank_file(name_of(path))) {
    fail<FormatError>(
        "{}: this is one rank's shard of a torch.distributed.checkpoint; give the directory "
        "with all the ranks' files",
        printable(path));
  }
  const std::string head = read_head(*file);
  for (const FileFormat& format : kFileFormats) {
    if (format.recognizes(*file, head)) return format.open(files, *file);
  }
  refuse_unknown_file(*file);
}

Catalog open_directory(Store& files, const std::string& directory, bool follows_latest = true) {
  const std::vector<std::string> names = files.list(directory);
  refuse_interrupted_replacement(files, directory, names);
  if (const std::string step = newest_step_among(names, directory); !step.empty())
    return open_checkpoint(files, step);
  if (!checkpoint_names(names).empty()) {
    return open_model_folder(files, directory, names,
                             [&](const std::string& path) { return open_file(files, path); });
  }
  // One level only, since a link could lead back here.
  if (const std::string latest = follows_latest ? latest_in(files, directory, names) : "";
      !latest.empty())
    return open_directory(files, latest, false);
  for (const auto open : {open_deepspeed, open_megatron_ranks, open_consolidated}) {
    if (auto catalog = open(files, directory, names)) return *std::move(catalog);
  }
  if (is_dcp_directory(files, directory)) return open_dcp(files, directory);
  const auto paths_of = [&](std::vector<std::string> some) {
    for (std::string& name : some) name = path_inside(directory, name, directory);
    return some;
  };
  std::vector<std::string> slices;
  std::copy_if(names.begin(), names.end(), std::back_inserter(slices), is_rank_safetensors_name);
  if (!slices.empty()) return open_rank_safetensors(files, paths_of(slices), directory);
  if (const auto of_ranks = torch_rank_names(names); !of_ranks.empty()) {
    return open_torch_ranks(files, paths_of(of_ranks), directory);
  }
  if (names.empty()) {
    fail<FormatError>("{}: not a checkpoint: the directory is empty", printable(directory));
  }
  if (const std::string what = describe_other_directory(files, directory, names); !what.empty())
    fail<FormatError>("{}: not a checkpoint in a known format: {}", printable(directory), what);
  fail<FormatError>(
      "{}: not a checkpoint, or one that was never finished: it has no index.h5, .metadata, "
      "safetensors index, model weights file or per-rank files. It holds {}",
      printable(directory), list_briefly(names));
}

Catalog open_matches(Store& files, const std::string& pattern) {
  const std::vector<std::string> paths = expand_wildcards(files, pattern);
  if (paths.empty()) fail<IoError>("{}: no file has this name or matches it", printable(pattern));
  if (std::ranges::all_of(paths, is_rank_safetensors_name, name_of)) {
    return open_rank_safetensors(files, paths, pattern);
  }
  if (paths.size() == 1 && torch_rank_names({std::string(name_of(paths[0]))}).empty()) {
    return open_checkpoint(files, paths[0]);
  }
  return open_torch_ranks(files, paths, pattern);
}

}  // namespace

Catalog open_checkpoint(Store& files, const std::string& given_path) {
  const std::string path = expand_path(given_path);
  const PathKind kind = files.kind(path);
  Catalog catalog = kind == PathKind::directory                       ? open_directory(files, path)
                    : kind == PathKind::missing && has_wildcard(path) ? open_matches(files, path)
                                                                      : open_file(files, path);
  catalog.surroundings.folder = kind == PathKind::directory ? path : parent_directory(path);
  list_pickled_modules(catalog);
  return catalog;
}

}  // namespace shardwright
