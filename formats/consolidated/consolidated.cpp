// Meta's `consolidated.NN.pth`, which are only read: a state dict for each tensor-parallel rank,
// with nothing to say how the tensors were split.
#include "formats/common/format.h"
#include "formats/common/ranks/rank_files.h"
#include "formats/common/ranks/unjoined.h"
#include "formats/torch/fields.h"

namespace shardwright {
namespace {

std::optional<Catalog> open_consolidated(const OpenContext& context, const Directory& directory) {
  const std::vector<std::string> names = names_where(directory.names, [](std::string_view name) {
    return without_numbers(name) == "consolidated.*.pth";
  });
  if (names.empty()) return std::nullopt;
  std::vector<Value> roots;
  for (const std::string& path : in_rank_order(directory.paths_of(names), directory.path))
    roots.push_back(frameworks::read_dict(context.files, path));
  Catalog catalog{.format = "consolidated"};
  catalog.root = pair_parts(roots, directory.path, catalog.equalities);
  return catalog;
}

}  // namespace

std::vector<Format> consolidated_formats() {
  return {Format{.name = "consolidated", .open_directory = open_consolidated}};
}

}  // namespace shardwright
