#include "formats/common/ranks/rank_files.h"
#include "formats/common/ranks/unjoined.h"
#include "formats/frameworks/frameworks.h"
#include "formats/torch/fields.h"

namespace shardwright {

std::optional<Catalog> open_consolidated(Store& files, const std::string& directory,
                                         const std::vector<std::string>& names) {
  std::vector<std::string> paths;
  for (const std::string& name : names) {
    if (without_numbers(name) == "consolidated.*.pth")
      paths.push_back(path_inside(directory, name, directory));
  }
  if (paths.empty()) return std::nullopt;
  std::vector<Value> roots;
  for (const std::string& path : in_rank_order(paths, directory))
    roots.push_back(frameworks::read_dict(files, path));
  Catalog catalog{.format = "consolidated"};
  catalog.root = pair_parts(roots, directory, catalog.equalities);
  return catalog;
}

}  // namespace shardwright
