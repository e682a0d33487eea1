#pragma once

#include "formats/torch/fields.h"

// DeepSpeed's flat buffers, as views that give each parameter and its moments their own shape.
namespace shardwright::frameworks {

using Fields = std::vector<Field>;

/// What each rank has under `key`.
Fields each(const Fields& ranks, const Value& key);
std::vector<EntryPtr> vectors_of(const Fields& ranks);
EntryPtr take_shape(const EntryPtr& vector, std::int64_t start, const Shape& shape);

/// One flat buffer of weights across the ranks, with the optimizer's state for it. Up to stage 2
/// the ranks' vectors lie end to end. In stage 3 they are rows, and a parameter is some columns.
class FlatBuffer {
 public:
  FlatBuffer(const Fields& weights, const Fields& states, bool is_by_columns);

  std::int64_t left() const { return weights_->shape.back() - used_; }
  std::int64_t size_of_part(const Shape& shape) const;
  void skip(std::int64_t padding);
  /// The next parameter, and its state.
  std::pair<EntryPtr, Dict> take(const Shape& shape);

 private:
  EntryPtr unite(const Fields& ranks) const;
  bool is_like_weights(const Entry& state) const;
  EntryPtr cut(const EntryPtr& buffer, const Shape& shape) const;

  std::int64_t ranks_;
  bool is_by_columns_;
  EntryPtr weights_;
  Dict state_;
  std::vector<Value> vector_keys_;
  std::int64_t used_ = 0;
};

/// Lists a parameter in its `group`, and puts its `state`, if it has any, into `states`.
void add_to_group(const Value& name, Dict state, Dict& group, Dict& states);

}  // namespace shardwright::frameworks
