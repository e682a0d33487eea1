#include "formats/torch/torch_set.h"

#include <algorithm>
#include <map>
#include <unordered_map>
#include <utility>

#include "formats/common/annex/annex.h"
#include "formats/common/ranks/rank_files.h"
#include "formats/common/ranks/rank_part.h"
#include "formats/common/ranks/unite.h"
#include "formats/common/recognize/recognize.h"
#include "formats/torch/torch_file.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

Catalog open_member(const File& file, std::string* annex = nullptr) {
  if (!is_torch_file(read_head(file))) refuse_unknown_file(file, "a torch.save file");
  return open_torch_file(file, annex);
}

bool names_a_rank(std::string_view path) {
  for (std::size_t at = 0; (at = path.find("rank", at)) != path.npos; ++at) {
    const std::string form = without_numbers(path.substr(at, 6));
    if (form.starts_with("rank*") || form == "rank_*" || form == "rank-*") return true;
  }
  return false;
}

}  // namespace

std::vector<std::string> torch_rank_names(const std::vector<std::string>& names) {
  std::map<std::string, std::vector<std::string>> sets;
  for (const std::string& name : names) {
    const bool is_torch = name.ends_with(".pt") || name.ends_with(".pth") ||
                          name.ends_with(".bin") || name.ends_with(".ckpt");
    if (is_torch && !name.starts_with('.') && name.find("-of-") == name.npos) {
      sets[without_numbers(name)].push_back(name);
    }
  }
  std::vector<std::string> found;
  for (const auto& [form, set] : sets) {
    if (set.size() > 1 || names_a_rank(set[0])) found.insert(found.end(), set.begin(), set.end());
  }
  return found;
}

Catalog open_torch_ranks(Store& files, const std::vector<std::string>& paths,
                         const std::string& origin) {
  // Numbered files may as well be a run's epochs, or slices that only their model can join.
  if (const std::string& any = paths[0]; !names_a_rank(any.substr(any.rfind('/') + 1)) &&
                                         rank_parts(open_member(*files.open(any)).root).empty()) {
    fail<FormatError>(
        "{}: holds several checkpoints, with no ShardedTensor or DTensor to join them by: {}; give "
        "the path of the one you mean",
        printable(origin), list_briefly(paths));
  }
  Catalog catalog{.format = "torch-sharded"};
  std::vector<Value> roots;
  std::vector<std::string> annexes;
  for (const std::string& path : in_rank_order(paths, origin)) {
    Catalog own = open_member(*files.open(path), &annexes.emplace_back());
    for (const RankPart* part : rank_parts(own.root)) {
      if (part->least_ranks <= std::ssize(paths)) continue;
      fail_missing_rank(
          origin, std::ssize(paths),
          fmt::format("{} was saved by one of {} ranks", quote(path), part->least_ranks));
    }
    catalog.metadata.merge(own.metadata);
    roots.push_back(std::move(own.root));
  }
  // A file without one has been saved anew, perhaps with other values.
  const bool has_annex = std::ranges::none_of(annexes, &std::string::empty);
  std::set<std::string> apart;
  const Value written = has_annex ? tree_in_annex(annexes[0], origin) : Value();
  walk(written, [&](const std::string& name, const Value& node) {
    return !is_of_every_rank(node, std::ssize(paths)) || !apart.insert(name).second;
  });
  catalog.root = unite_ranks(files, roots, origin, apart);
  if (has_annex) restore_from_annex(catalog, annexes[0], outline_of(catalog.root), origin);
  return catalog;
}

Catalog open_lone_torch_file(Store& files, const File& file) {
  std::string annex;
  Catalog catalog = open_torch_file(file, &annex);
  const std::vector<const RankPart*> parts = rank_parts(catalog.root);
  for (const RankPart* part : parts) {
    if (part->is_whole() || !part->refusal.empty()) continue;
    fail<FormatError>(
        "{}: this is one rank's shard of a checkpoint: it holds only a part of each ShardedTensor "
        "or DTensor. Give the directory with all the ranks' files, or a pattern such as {}",
        printable(file.path()),
        quote(without_numbers(file.path().substr(file.path().rfind('/') + 1))));
  }
  if (!parts.empty()) catalog.root = unite_ranks(files, {&catalog.root, 1}, file.path());
  if (!annex.empty()) restore_from_annex(catalog, annex, outline_of(catalog.root), file.path());
  return catalog;
}

Catalog open_torch_index(Store& files, const File& index,
                         std::span<const safetensors::WeightPlace> places) {
  Dict united;
  united.set_kind(Dict::Kind::ordered);
  std::unordered_map<std::string_view, Dict> unplaced;
  for (const auto& [name, file] : places) {
    const auto [rest, is_new] = unplaced.try_emplace(file);
    if (is_new) {
      Value root = open_member(*safetensors::open_listed(files, index, file)).root;
      if (!root.is<Dict>()) {
        fail<FormatError>("{}: {} holds a {}, not a state dict", printable(index.path()),
                          quote(file), root.type_name());
      }
      rest->second = std::move(root.as<Dict>());
      for (const DictItem& item : std::as_const(rest->second).attributes()) {
        united.attributes()[item.key] = item.value;
      }
    }
    if (!rest->second.contains(name)) safetensors::fail_not_held(index, {name, file});
    united[name] = rest->second.pop(name);
  }
  for (const auto& place : places) {
    const Dict& rest = unplaced[place.file];
    if (!rest.empty())
      safetensors::fail_not_listed(index, {key_name(rest.begin()->key), place.file});
  }
  return {std::move(united), "hf"};
}

}  // namespace shardwright
