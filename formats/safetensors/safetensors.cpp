#include "formats/safetensors/safetensors.h"

#include "formats/common/publish/file_writer.h"
#include "formats/common/ranks/rank_files.h"

namespace shardwright {
namespace safetensors {
namespace {

Recognized recognize(const File& /*file*/, std::string_view head) {
  return is_safetensors(head) ? Recognized::yes : Recognized::no;
}

std::optional<Catalog> open_file(const OpenContext& /*context*/, const File& file) {
  const OpenedFile opened(file);
  std::vector<Located> tensors;
  tensors.reserve(opened.header.tensors.size());
  for (const TensorRecord& record : opened.header.tensors) tensors.push_back({&opened, &record});
  Catalog catalog{.format = "safetensors", .metadata = opened.header.metadata};
  fill_tree(catalog, tensors, file.path());
  return catalog;
}

std::vector<std::string> rank_files(const std::vector<std::string>& names) {
  return names_where(names, [](std::string_view name) {
    return without_numbers(name) == "shard-*-model-*-of-*.safetensors";
  });
}

// "model-00001-of-00002.safetensors" is only a part.
EntryPoint entry_point(std::string_view name) {
  const bool is_whole =
      name.ends_with(".safetensors") && !name.starts_with('.') && name.find("-of-") == name.npos;
  return is_whole ? EntryPoint::last_resort : EntryPoint::no;
}

std::unique_ptr<Writer> make_file_writer(const WriteRequest& request, const Formats& formats) {
  const std::vector<NamedEntry> tensors = distinctly_named_tensors(request, "safetensors");
  return std::make_unique<FileWriter>(request, formats, lay_out(tensors, request, true));
}

}  // namespace
}  // namespace safetensors

std::vector<Format> safetensors_formats() {
  return {Format{.name = "safetensors",
                 .extensions = {{".safetensors", HoldsState::always}},
                 .recognize = safetensors::recognize,
                 .open_file = safetensors::open_file,
                 .rank_files = safetensors::rank_files,
                 .open_rank_files = safetensors::open_rank_files,
                 .entry_point = safetensors::entry_point,
                 .make_writer = safetensors::make_file_writer}};
}

}  // namespace shardwright
