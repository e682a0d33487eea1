#include "formats/registry/open/model_folder.h"

#include <algorithm>

#include "formats/common/recognize/recognize.h"
#include "formats/hf/hf.h"
#include "formats/registry/open/weight_copies.h"
#include "formats/registry/registry.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

// A file that an index lists is a part of that checkpoint, and no second one.
void drop_listed_files(const Directory& directory, std::vector<std::string>& found) try {
  const auto is_index = [](const std::string& name) { return name.ends_with(".index.json"); };
  if (found.size() < 2 || std::ranges::count_if(found, is_index) != 1) return;
  const auto index = directory.open(*std::ranges::find_if(found, is_index));
  for (const hf::WeightPlace& place : hf::read_weight_map(*index)) {
    if (!is_index(place.file)) std::erase(found, place.file);
  }
} catch (const FormatError&) {
  // An index that cannot be read may list anything, so the folder stays ambiguous.
}

// A Git LFS pointer, or an index whose files were not downloaded, has no weights to compare.
std::optional<Catalog> open_if_readable(OpenFileAt open, const OpenContext& context,
                                        const std::string& path) try {
  return open(context, path);
} catch (const FormatError&) {
  return std::nullopt;
}

bool is_only_weights(const Value& root) {
  return root.is<Dict>() && std::ranges::all_of(root.as<Dict>(), is_tensor, &DictItem::value);
}

[[noreturn]] void refuse_as_ambiguous(const std::string& directory, const std::string& first,
                                      const std::string& second, const CopyVerdict& verdict) {
  fail<FormatError>(
      "{}: is ambiguous: it holds several checkpoints, {} and {}, which {}. One may be left over "
      "from an older save; remove it, or give the path of the one you mean",
      printable(directory), quote(first), quote(second),
      verdict.agreement == Agreement::different ? "differ in tensor " + quote(verdict.tensor)
                                                : "have no tensor in common");
}

}  // namespace

const std::string& only_checkpoint(const std::vector<std::string>& found,
                                   const std::string& directory) {
  if (found.size() == 1) return found[0];
  fail<FormatError>("{}: holds several checkpoints: {}; give the path of the one you mean",
                    printable(directory), list_briefly(found));
}

Catalog open_model_folder(const OpenContext& context, const Directory& directory, OpenFileAt open) {
  std::vector<std::string> found = all_formats().checkpoint_names(directory.names);
  drop_listed_files(directory, found);
  const std::string& chosen = only_checkpoint(found, directory.path);
  Catalog catalog = open(context, directory.path_of(chosen));
  for (const std::string& name : directory.names) {
    // The one file that the chosen index lists is named as a copy, but is none.
    if (!are_named_as_copies(chosen, name) || chosen == name + ".index.json") continue;
    const std::string path = directory.path_of(name);
    if (context.files.kind(path) != PathKind::file) continue;
    const std::optional<Catalog> copy = open_if_readable(open, context, path);
    if (!copy) continue;
    const CopyVerdict verdict = compare_with_copy(context, catalog, *copy);
    // Under the hub's own name it is the model for sure. Any other file may be something else.
    if (verdict.agreement == Agreement::different ||
        (verdict.agreement == Agreement::unrelated && name.starts_with(hf::kPickledWeightsName)))
      refuse_as_ambiguous(directory.path, chosen, name, verdict);
    if (verdict.agreement == Agreement::same && is_only_weights(copy->root))
      catalog.copies.push_back(name);
  }
  return catalog;
}

}  // namespace shardwright
