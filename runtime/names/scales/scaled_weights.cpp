#include "runtime/names/scales/scaled_weights.h"

#include <re2/re2.h>

#include <algorithm>
#include <set>
#include <unordered_set>

#include "shard/any_tensor.h"
#include "shard/fail.h"
#include "shard/geometry.h"
#include "shard/names.h"
#include "shard/subclasses.h"

namespace shardwright {
namespace {

bool may_be_quantised(DType dtype) { return size_of(dtype) == 1 && dtype != DType::boolean; }

bool is_narrow_tensor(const Value& node) {
  return is_tensor(node) && may_be_quantised(dtype_of(node));
}

// The tensors, by their last components, that a scale called `own` may belong to. The scales of
// activations, such as "input_scale", belong to a tensor that no checkpoint has.
std::vector<std::string> weights_beside(std::string_view own) {
  static const RE2 suffixed(R"((.+?)_(?:global_)?(?:scales?|absmax)(?:_inv|_2)?)");
  static const RE2 bare(R"(_?(?:w_?)?(?:scales?(?:_inv|_weight|_w)?|inv_scale|absmax|SCB))");
  const re2::StringPiece text(own.data(), own.size());
  std::vector<std::string> weights;
  if (std::string stem; RE2::FullMatch(text, suffixed, &stem)) weights = {stem, stem + "_blocks"};
  // The empty name stands for the parent itself, as in "weight.scale".
  if (RE2::FullMatch(text, bare))
    weights.insert(weights.end(), {"", "weight", "qweight", "_data", "qdata"});
  return weights;
}

// Whatever a subclass calls its parts, the narrow ones mean nothing without the wider ones.
void pair_parts(const std::string& name, const Dict& parts,
                std::vector<std::pair<std::string, std::string>>& pairs) {
  for (const DictItem& codes : parts) {
    if (!is_narrow_tensor(codes.value)) continue;
    for (const DictItem& scale : parts) {
      if (is_tensor(scale.value) && !is_narrow_tensor(scale.value))
        pairs.emplace_back(child_name(name, codes.key), child_name(name, scale.key));
    }
  }
}

}  // namespace

std::vector<std::pair<std::string, std::string>> find_scaled_weights(const Value& root) {
  std::vector<std::pair<std::string, std::string>> pairs;
  if (!any_node(root, is_narrow_tensor)) return pairs;
  std::unordered_set<std::string> quantised;
  std::vector<std::string> others;
  walk(root, [&](const std::string& name, const Value& node) {
    if (is_narrow_tensor(node)) quantised.insert(name);
    if (subclass_of(node) != nullptr) pair_parts(name, node.as<Dict>(), pairs);
    // A scale may be a Python float, or have one byte itself.
    if (is_tensor(node) || node.is<double>()) others.push_back(name);
    return true;
  });
  for (const std::string& scale : others) {
    const std::string_view parent = parent_name(scale);
    for (const std::string& beside : weights_beside(last_component(scale))) {
      const std::string weight = beside.empty() ? std::string(parent) : join_name(parent, beside);
      if (quantised.contains(weight)) pairs.emplace_back(weight, scale);
    }
  }
  return pairs;
}

std::vector<std::string> names_in_file(const std::string& name, const Catalog& catalog) {
  const Origin* origin = catalog.origin_of(name);
  if (origin == nullptr) return {name};
  std::vector<std::string> names = origin->other_sources;
  names.push_back(origin->stored_name);
  return names;
}

void require_scales_in_step(const Catalog& catalog, const std::vector<NamedEntry>& before) {
  const auto shapes_of = [](const std::vector<NamedEntry>& tensors) {
    std::unordered_map<std::string, Shape> shapes;
    for (const NamedEntry& tensor : tensors) shapes.emplace(tensor.name, tensor.entry->shape);
    return shapes;
  };
  const auto is_rearranged = [&](const std::string& name) {
    const Origin* origin = catalog.origin_of(name);
    return origin != nullptr && origin->is_rearranged;
  };
  auto old_shapes = shapes_of(before);
  auto shapes = shapes_of(stored_tensors(catalog.root));
  std::unordered_map<std::string_view, std::set<std::string_view>> scales_in_file;
  std::unordered_set<std::string_view> all_scales;
  for (const auto& [weight, scale] : catalog.scaled_weights) {
    scales_in_file[weight].insert(scale);
    all_scales.insert(scale);
  }
  for (const auto& [weight, scale] : find_scaled_weights(catalog.root)) {
    const std::string source = names_in_file(weight, catalog).back();
    const auto own = scales_in_file.find(source);
    if (own == scales_in_file.end()) continue;
    const std::vector<std::string> sources = names_in_file(scale, catalog);
    const auto is_own = [&](const std::string& name) { return own->second.contains(name); };
    if (std::ranges::none_of(sources, is_own) && all_scales.contains(sources.back())) {
      fail<PolicyError>(
          "the rules put the file's {} beside the scale {}, which is another weight's; rename the "
          "scales with their weights",
          quote(source), quote(sources.back()));
    }
    // Where the weight has a new shape, whoever applies a scale of the old one notices.
    if (is_rearranged(weight) && !is_rearranged(scale) && numel(shapes[scale]) > 1 &&
        shapes[weight] == old_shapes[source]) {
      fail<PolicyError>(
          "{}: the elements of {} are moved, but not those of its scale {}; give the scale a rule "
          "too, or if it needs none, give the weight a `cast` rule with `scales: ignore`",
          catalog.origins.at(weight).rule, quote(weight), quote(scale));
    }
  }
}

std::string find_cast_without_scales(const Catalog& catalog, const std::vector<NamedEntry>& tensors,
                                     const std::vector<std::string>& taken) {
  if (catalog.scaled_weights.empty()) return {};
  std::unordered_set<std::string> followed;
  for (const std::string& name : taken) {
    for (std::string& source : names_in_file(name, catalog)) followed.insert(std::move(source));
  }
  std::unordered_map<std::string_view, std::string_view> left_behind;
  for (const auto& [weight, scale] : catalog.scaled_weights) {
    if (!followed.contains(scale)) left_behind.emplace(weight, scale);
  }
  std::string first;
  std::size_t count = 0;
  for (const NamedEntry& tensor : tensors) {
    for (const std::string& source : names_in_file(tensor.name, catalog)) {
      const auto scale = left_behind.find(source);
      if (scale == left_behind.end()) continue;
      // A hook that has applied the scales itself gives a tensor that is no longer quantised.
      const DType stored = conversion_of(*tensor.entry).stored();
      if (!may_be_quantised(stored) || stored == tensor.entry->dtype || count++ > 0) continue;
      first = fmt::format(
          "{0} is {1} with its scale in {2}, so as {3} its values would be wrong: scales are not "
          "applied by a cast. Start the policy with a `dequantize` rule, or keep it as {1}, with "
          "the scale. If that is no scale of it, say so with the "
          "rule `cast: {{match: {4}, to: {3}, scales: ignore}}`",
          quote(source), to_string(stored), quote(scale->second), to_string(tensor.entry->dtype),
          quote(tensor.name));
    }
  }
  return count > 1 ? fmt::format("{}. The same goes for {} more", first, count - 1) : first;
}

}  // namespace shardwright
