#include "runtime/names/export/cast_weights.h"

#include <re2/re2.h>

#include <unordered_map>
#include <unordered_set>

#include "runtime/names/optimizer/param_groups.h"
#include "runtime/names/policy/scaled_weights.h"
#include "shard/any_tensor.h"
#include "shard/components.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

// Flat formats keep only the names, so those count as well as the structure.
bool is_optimizer_name(const std::string& name) {
  static const RE2 pattern(
      R"((^|\.)((\w+_)?optim(izers?)?(_\w+)?\.|(max_)?exp_avg(_sq)?$|momentum_buffer$))");
  return RE2::PartialMatch(name, pattern);
}

bool holds_no_weights(const Value& node) {
  const auto* dict = node.get_if<Dict>();
  return dict != nullptr && (dict->kind() == Dict::Kind::per_rank || is_optimizer(*dict));
}

bool is_quantised(DType dtype) {
  return dtype == DType::float4_e2m1fn_x2 || (is_floating_point(dtype) && size_of(dtype) == 1);
}

}  // namespace

void cast_weights(Value& root, DType dtype) {
  if (!is_floating_point(dtype)) {
    fail<UsageError>(
        "weights can only be cast to a floating-point dtype, not to {}; a policy's "
        "`cast` rule can do that",
        to_string(dtype));
  }
  // A scale stands beside its tensor ("weight_scale_inv") or below it ("weight.scale").
  std::unordered_set<std::string> owners_of_scales;
  // Whatever lies below a tensor of bytes describes its quantisation, as "weight.quant_map" does.
  std::unordered_set<std::string> packed;
  for (const NamedEntry& tensor : stored_tensors(root)) {
    if (size_of(tensor.entry->dtype) == 1) packed.insert(tensor.name);
    if (is_quantised(tensor.entry->dtype))
      owners_of_scales.insert({tensor.name, std::string(parent_name(tensor.name))});
  }
  std::unordered_set<std::string> scales;
  for (auto& pair : find_scaled_weights(root)) scales.insert(std::move(pair.second));
  const auto is_scale = [&](const std::string& name) {
    const std::string parent(parent_name(name));
    if (scales.contains(name) || packed.contains(parent)) return true;
    return name.find("scale", parent.size()) != std::string::npos &&
           owners_of_scales.contains(parent);
  };

  std::unordered_map<EntryPtr, EntryPtr> casts;
  walk(root, [&](const std::string& name, Value& node) {
    if (!is_tensor(node)) return !holds_no_weights(node);
    const EntryPtr entry = entry_of(node);
    if (is_floating_point(entry->dtype) && !is_quantised(entry->dtype) && !entry->shape.empty() &&
        !is_optimizer_name(name) && !is_scale(name)) {
      EntryPtr& cast = casts[entry];
      if (!cast) cast = make_cast_entry(entry, dtype);
      node = StoredTensor(cast);
    }
    return false;
  });
}

}  // namespace shardwright
