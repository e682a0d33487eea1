#include "formats/deepspeed/flat_buffer.h"

#include <algorithm>

#include "shard/tree.h"
#include "shard/views.h"

namespace shardwright::frameworks {

Fields each(const Fields& ranks, const Value& key) {
  Fields children;
  for (const Field& rank : ranks) children.push_back(rank[key]);
  return children;
}

std::vector<EntryPtr> vectors_of(const Fields& ranks) {
  std::vector<EntryPtr> vectors;
  for (const Field& rank : ranks) vectors.push_back(views::reshape(rank.tensor(), {-1}));
  return vectors;
}

EntryPtr take_shape(const EntryPtr& vector, std::int64_t start, const Shape& shape) {
  return views::reshape(views::narrow(vector, 0, start, numel(shape)), shape);
}

FlatBuffer::FlatBuffer(const Fields& weights, const Fields& states, bool is_by_columns)
    : ranks_(std::ssize(weights)), is_by_columns_(is_by_columns), weights_(unite(weights)) {
  for (const auto& [key, value] : states[0].dict()) {
    const bool is_vector =
        is_tensor(value) && !states[0][key].tensor()->shape.empty() && key != Value("step");
    state_[key] = is_vector ? Value(StoredTensor(unite(each(states, key)))) : value;
    if (is_vector) vector_keys_.push_back(key);
  }
}

std::int64_t FlatBuffer::size_of_part(const Shape& shape) const {
  return is_by_columns_ ? (numel(shape) + ranks_ - 1) / ranks_ : numel(shape);
}

void FlatBuffer::skip(std::int64_t padding) {
  used_ += std::clamp<std::int64_t>(padding, 0, left());
}

std::pair<EntryPtr, Dict> FlatBuffer::take(const Shape& shape) {
  std::pair taken(cut(weights_, shape), state_);
  for (auto& [key, value] : taken.second) {
    if (!is_tensor(value)) continue;
    const EntryPtr entry = value.as<StoredTensor>().entry();
    value =
        StoredTensor(std::ranges::count(vector_keys_, key) == 0 ? make_untied_entry(entry)
                     : is_like_weights(*entry)
                         ? cut(entry, shape)
                         : make_defective_entry(entry->dtype, shape,
                                                "this optimizer's state is not one number "
                                                "for each weight, as a quantised one's is not"));
  }
  used_ += size_of_part(shape);
  return taken;
}

EntryPtr FlatBuffer::unite(const Fields& ranks) const {
  return is_by_columns_ ? views::stack(vectors_of(ranks), 0) : views::concat(vectors_of(ranks), 0);
}

// Moments keep the padding that the weights lose.
bool FlatBuffer::is_like_weights(const Entry& state) const {
  const std::int64_t extra = state.shape.back() - weights_->shape.back();
  return extra >= 0 && extra < 2 * ranks_;
}

EntryPtr FlatBuffer::cut(const EntryPtr& buffer, const Shape& shape) const {
  if (!is_by_columns_) return take_shape(buffer, used_, shape);
  return take_shape(views::reshape(views::narrow(buffer, 1, used_, size_of_part(shape)), {-1}), 0,
                    shape);
}

void add_to_group(const Value& name, Dict state, Dict& group, Dict& states) {
  // Some fused optimizers count steps by group.
  if (!state.empty() && !state.contains("step") && group.contains("step"))
    state["step"] = group.at("step");
  if (!state.empty()) states[name] = std::move(state);
  group.at("params").as<List>().push_back(name);
}

}  // namespace shardwright::frameworks
