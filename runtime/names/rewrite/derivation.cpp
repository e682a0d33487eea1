#include "runtime/names/rewrite/derivation.h"

#include <map>

#include "shard/any_tensor.h"
#include "shard/fail.h"
#include "shard/geometry.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

constexpr std::string_view kScaleSuffix = "_scale_inv";

Entries entries_of(const Leaves& leaves) {
  Entries entries;
  for (const Leaf* leaf : leaves) entries.push_back(entry_of(*leaf->value));
  return entries;
}

// The first input carries all the outputs, so that they take its place in the tree's order.
void mark_outputs(const Leaves& inputs, const std::vector<std::string>& names,
                  const Entries& outputs, const std::string& rule) {
  Leaf& first = *inputs[0];
  *first.value = StoredTensor(outputs[0]);
  first.new_name = names[0] == first.name ? "" : names[0];
  first.rule = &rule;
  first.is_derived = true;
  for (std::size_t i = 1; i < names.size(); ++i)
    first.siblings.emplace_back(names[i], StoredTensor(outputs[i]));
  for (Leaf* other : std::span(inputs).subspan(1)) {
    other->dropped = true;
    first.other_sources.push_back(other->name);
  }
}

// Throws a UsageError unless each scale has one factor for each block of its weight's last two
// dimensions.
void require_blocks(const Entries& weights, const Entries& scales, bool may_be_ragged) {
  for (std::size_t i = 0; i < weights.size(); ++i) {
    Shape blocks = weights[i]->shape;
    bool is_whole = blocks.size() >= 2;
    for (std::int64_t& size : std::span(blocks).last(std::min<std::size_t>(blocks.size(), 2))) {
      is_whole = is_whole && (may_be_ragged || size % kScaleBlock == 0);
      size = (size + kScaleBlock - 1) / kScaleBlock;
    }
    if (!is_whole || blocks != scales[i]->shape) {
      fail<UsageError>("{} are not those of whole blocks of {} in {}", to_string(scales[i]->shape),
                       kScaleBlock, to_string(weights[i]->shape));
    }
  }
}

void mark_scales(const Derivation& derivation, const BlockScales& all, const Entries& inputs,
                 const Entries& outputs, const std::string& rule) try {
  Leaves leaves;
  for (const Leaf* input : derivation.inputs) {
    if (all.contains(input)) leaves.push_back(all.at(input));
  }
  if (leaves.empty()) return;
  if (leaves.size() < inputs.size()) fail<UsageError>("not all of the tensors have them");
  if (!derivation.make_scales) fail<UsageError>("the rule would take their blocks apart");
  const Entries scales = entries_of(leaves);
  require_blocks(inputs, scales, derivation.takes_ragged_blocks);
  const Entries made = derivation.make_scales(scales);
  require_blocks(outputs, made, derivation.takes_ragged_blocks);
  std::vector<std::string> names = derivation.outputs;
  for (std::string& name : names) name += kScaleSuffix;
  mark_outputs(leaves, names, made, rule);
} catch (const UsageError& error) {
  fail<UsageError>(
      "its block scales cannot follow: {}. A `dequantize` rule before this one would do away with "
      "them",
      error.what());
}

}  // namespace

BlockScales find_block_scales(FlatTree& tree) {
  std::unordered_map<std::string_view, Leaf*> by_weight;
  for (Leaf& leaf : tree.leaves) {
    if (leaf.name.ends_with(kScaleSuffix) && is_tensor(*leaf.value))
      by_weight[std::string_view(leaf.name).substr(0, leaf.name.size() - kScaleSuffix.size())] =
          &leaf;
  }
  BlockScales scales;
  if (by_weight.empty()) return scales;
  for (const Leaf& leaf : tree.leaves) {
    if (const auto found = by_weight.find(leaf.name); found != by_weight.end())
      scales[&leaf] = found->second;
  }
  return scales;
}

void follow_with_scales(const BlockScales& scales) {
  for (const auto& [weight, scale] : scales) {
    if (scale->moves() || scale->dropped) continue;
    scale->dropped = weight->dropped;
    if (weight->moves()) scale->new_name = weight->new_name + std::string(kScaleSuffix);
    for (const auto& sibling : weight->siblings)
      scale->siblings.emplace_back(sibling.first + std::string(kScaleSuffix), *scale->value);
    if (weight->moves() || !scale->siblings.empty()) scale->rule = weight->rule;
  }
}

void mark_derivations(const std::vector<Derivation>& derivations, const BlockScales& scales,
                      const std::string& rule) {
  std::map<Entries, Entries> made;  // So that tied names share their new entries.
  for (const Derivation& derivation : derivations) try {
      const Entries inputs = entries_of(derivation.inputs);
      Entries& outputs = made[inputs];
      if (outputs.empty()) outputs = derivation.make(inputs);
      mark_outputs(derivation.inputs, derivation.outputs, outputs, rule);
      mark_scales(derivation, scales, inputs, outputs, rule);
    } catch (const UsageError& error) {
      fail<PolicyError>("{}: {}: {}", rule, quote(derivation.inputs[0]->name), error.what());
    }
}

}  // namespace shardwright
