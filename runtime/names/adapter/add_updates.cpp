#include "runtime/names/adapter/merge_draft.h"
#include "shard/any_tensor.h"
#include "shard/computation.h"
#include "shard/geometry.h"
#include "shard/tree.h"
#include "shard/views.h"

namespace shardwright {
namespace {

EntryPtr as_matrix(const EntryPtr& entry) { return views::reshape(entry, {entry->shape[0], -1}); }
EntryPtr transposed(const EntryPtr& matrix) { return views::permute(matrix, {1, 0}); }

// Whether a weight is [inputs, outputs], as Conv1D's is. PEFT goes by the module's class, and its
// flag tells only of the last one. So the flag is the last resort.
bool is_inputs_first(MergeDraft& draft, const std::string& module, const Shape& shape,
                     const LoraUpdate& update) {
  if (shape[0] != shape[1]) return shape[0] != update.b->shape[0];
  // The square Conv1D weights of GPT-2 and its kin stand beside this one, which is never square.
  const Leaf* wide = draft.base.find(join_name(parent_name(module), "c_attn.weight"));
  if (wide != nullptr && shape_of(*wide->value).size() == 2)
    return shape_of(*wide->value)[0] < shape_of(*wide->value)[1];
  for (const auto& [other, one] : draft.adapter.updates) {
    const Shape& own = draft.weight(other + ".weight").entry->shape;
    if (one.is_embedding || own.size() != 2 || own[0] == own[1] ||
        (own[0] != one.b->shape[0]) == draft.adapter.fan_in_fan_out)
      continue;
    draft.refuse("it adapts both Conv1D and Linear layers, and nothing says which the square {} is",
                 quote(module));
  }
  return draft.adapter.fan_in_fan_out;
}

void require_mergeable(const MergeDraft& draft, const MergedWeight& weight) {
  const DType dtype = weight.entry->dtype;
  if (size_of(dtype) == 1) {
    draft.refuse("{} is {}. Dequantise it first, with the policy `dequantize`", quote(weight.name),
                 to_string(dtype));
  }
  if (!is_floating_point(dtype) || dtype == DType::float64)
    draft.refuse("{} is {}, and merging is done in float32", quote(weight.name), to_string(dtype));
}

void add_to_weight(MergeDraft& draft, const std::string& module, const LoraUpdate& update) {
  MergedWeight& one = draft.weight(module + ".weight");
  require_mergeable(draft, one);
  const Shape shape = one.entry->shape;
  Shape added = views::replacing(update.a->shape, 0, {update.b->shape[0]});
  const bool is_flipped = shape.size() == 2 && added.size() == 2 &&
                          (update.is_embedding || (numel(shape) == numel(added) &&
                                                   is_inputs_first(draft, module, shape, update)));
  if (is_flipped) std::swap(added[0], added[1]);
  if (added != shape || numel(shape) == 0) {
    draft.refuse("it updates {} as {}, but that is {}. Is this the adapter's base?",
                 quote(one.name), to_string(added), to_string(shape));
  }
  const EntryPtr a = as_matrix(make_cast_entry(update.a, DType::float32));
  const EntryPtr b = as_matrix(make_cast_entry(update.b, DType::float32));
  const EntryPtr base = as_matrix(unrounded(one.entry));
  const Computation sum{LowRankUpdate{static_cast<float>(update.scale)},
                        {is_flipped ? transposed(b) : a, is_flipped ? transposed(a) : b, base},
                        base->shape,
                        true};
  one.entry = views::reshape(make_computed_entry(sum, one.entry->dtype, one.entry->role), shape);
  one.is_changed_alone = true;
  one.sources.insert(one.sources.end(), update.sources.begin(), update.sources.end());
}

void add_to_bias(const MergeDraft& draft, MergedWeight& bias, const LoraUpdate& update) {
  require_mergeable(draft, bias);
  const Entry& old = *bias.entry;
  if (old.shape != update.bias->shape)
    draft.refuse("it updates {} as {}", quote(bias.name), to_string(update.bias->shape));
  bias.entry = make_computed_entry(
      {WeightedSum{{1, update.scale}}, {bias.entry, update.bias}, old.shape, true}, old.dtype,
      old.role);
  bias.sources.push_back(update.sources.back());
}

}  // namespace

void add_updates(MergeDraft& draft) {
  for (const auto& [module, update] : draft.adapter.updates) {
    add_to_weight(draft, module, update);
    if (update.bias) add_to_bias(draft, draft.weight(module + ".bias"), update);
  }
}

}  // namespace shardwright
