#include "runtime/names/export/export.h"

#include <unordered_map>
#include <unordered_set>

#include "runtime/names/optimizer/optimizer.h"
#include "runtime/names/scales/scaled_weights.h"
#include "shard/any_tensor.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

bool is_quantised(DType dtype) {
  return dtype == DType::float4_e2m1fn_x2 || (is_floating_point(dtype) && size_of(dtype) == 1);
}

// A router chooses experts by small differences between these, so Transformers and Megatron keep
// them in float32 whatever the model's dtype.
bool is_routing_bias(std::string_view name) {
  return last_component(name) == "e_score_correction_bias" || last_component(name) == "expert_bias";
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
    if (!is_tensor(node)) return as_per_rank(node) == nullptr && as_optimizer(node) == nullptr;
    const EntryPtr entry = entry_of(node);
    // In a flat format, only its name shows that a tensor is an optimizer's.
    if (is_floating_point(entry->dtype) && !is_quantised(entry->dtype) && !entry->shape.empty() &&
        !is_optimizer_name(name) && !is_scale(name) &&
        (size_of(dtype) >= 4 || !is_routing_bias(name))) {
      EntryPtr& cast = casts[entry];
      if (!cast) cast = make_cast_entry(entry, dtype);
      node = StoredTensor(cast);
    }
    return false;
  });
}

}  // namespace shardwright
