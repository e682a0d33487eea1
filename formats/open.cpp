#include "formats/open.h"

#include <array>

#include "formats/dcp/dcp.h"
#include "formats/hdf5/hdf5_file.h"
#include "formats/native/native.h"
#include "formats/recognize.h"
#include "formats/safetensors/safetensors.h"
#include "formats/torch/torch_file.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

struct FileFormat {
  bool (*recognizes)(const File& file, std::string_view head);
  Catalog (*open)(FileSystem& files, const File& file);
};

Catalog open_hdf5(FileSystem& /*files*/, const File& file) {
  if (auto native = open_native_index(file)) return std::move(*native);
  return open_plain_hdf5(file);
}

// Strictest test first. The length that starts a safetensors file can read as the start of a
// pickle, a zip or JSON, and HDF5 may follow a user block that holds anything.
constexpr std::array kFileFormats{
    FileFormat{[](const File&, std::string_view head) { return is_safetensors(head); },
               [](FileSystem&, const File& file) { return open_safetensors(file); }},
    FileFormat{[](const File&, std::string_view head) { return is_torch_file(head); },
               [](FileSystem&, const File& file) { return open_torch_file(file); }},
    FileFormat{[](const File& file, std::string_view) { return is_hdf5_file(file); }, open_hdf5},
    FileFormat{
        [](const File&, std::string_view head) { return skip_text_lead(head).starts_with('{'); },
        open_safetensors_index},
};

Catalog open_file(FileSystem& files, const std::string& path) {
  const auto file = files.open(path);
  // DCP's metadata is a bare pickle, which only its name and neighbours tell apart.
  if (("/" + path).ends_with("/.metadata")) return open_dcp(files, parent_directory(path));
  const std::string head = read_head(*file);
  for (const FileFormat& format : kFileFormats) {
    if (format.recognizes(*file, head)) return format.open(files, *file);
  }
  refuse_unknown_file(*file);
}

Catalog open_directory(FileSystem& files, const std::string& directory) {
  const std::vector<std::string> names = files.list(directory);
  const std::vector<std::string> found = checkpoint_names(names);
  if (found.size() > 1) {
    fail<FormatError>("{}: holds several checkpoints: {}; give the path of the one you mean",
                      printable(directory), list_briefly(found));
  }
  if (found.size() == 1) return open_file(files, path_inside(directory, found[0], directory));
  if (is_dcp_directory(files, directory)) return open_dcp(files, directory);
  if (names.empty()) {
    fail<FormatError>("{}: not a checkpoint: the directory is empty", printable(directory));
  }
  fail<FormatError>(
      "{}: not a checkpoint, or one that was never finished: it has no index.h5, .metadata, "
      "safetensors index or model weights file. It holds {}",
      printable(directory), list_briefly(names));
}

}  // namespace

Catalog open_checkpoint(FileSystem& files, const std::string& path) {
  if (files.kind(path) == PathKind::directory) return open_directory(files, path);
  return open_file(files, path);
}

}  // namespace shardwright
