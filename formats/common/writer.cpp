#include "formats/common/writer.h"

#include <strings.h>

#include <array>

#include "formats/common/foreign_writers.h"
#include "formats/native/native.h"
#include "formats/safetensors/safetensors.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

struct WritableFormat {
  std::string_view name;
  std::unique_ptr<Writer> (*make)(const WriteRequest& request);
};

constexpr std::array kWritableFormats{
    WritableFormat{"hdf5", make_native_writer},
    WritableFormat{"h5", make_plain_hdf5_writer},
    WritableFormat{"torch", make_torch_writer},
    WritableFormat{"torch-legacy", make_torch_legacy_writer},
    WritableFormat{"torch-sharded", make_torch_sharded_writer},
    WritableFormat{"dcp", make_dcp_writer},
    WritableFormat{"safetensors", make_safetensors_writer},
    WritableFormat{"hf", make_hf_writer},
};

constexpr std::array<std::pair<std::string_view, std::string_view>, 7> kExtensions{{
    {".safetensors", "safetensors"},
    {".h5", "h5"},
    {".hdf5", "h5"},
    {".pt", "torch"},
    {".pth", "torch"},
    {".bin", "torch"},
    {".ckpt", "torch"},
}};

// Any other dot is part of a directory's name, as in "llama-3.2" or "lr0.001".
std::string_view implied_format(const std::string& path) {
  for (const auto& [extension, format] : kExtensions) {
    if (path.size() >= extension.size() && strncasecmp(&path[path.size() - extension.size()],
                                                       extension.data(), extension.size()) == 0) {
      return format;
    }
  }
  return "hdf5";
}

void refuse_defects(const Catalog& catalog) {
  for (const NamedEntry& tensor : stored_tensors(catalog.root)) {
    if (const std::string defect = tensor.entry->defect(); !defect.empty()) {
      fail<FormatError>("tensor {} cannot be read: {}", quote(tensor.name), defect);
    }
  }
}

}  // namespace

std::string_view chosen_format(std::string_view format, const std::string& path) {
  return format.empty() ? implied_format(path) : format;
}

std::unique_ptr<Writer> make_writer(std::string_view format, const WriteRequest& request) {
  if (request.path.empty()) fail<UsageError>("the destination's path is empty");
  const std::string_view chosen = chosen_format(format, request.path);
  std::string known;
  for (const WritableFormat& writable : kWritableFormats) {
    if (writable.name == chosen) {
      refuse_defects(request.catalog);
      return writable.make(request);
    }
    known += fmt::format("{}{}", known.empty() ? "" : ", ", writable.name);
  }
  fail<UsageError>("{}: cannot write the format {}; the formats are {}", printable(request.path),
                   quote(chosen), known);
}

}  // namespace shardwright
