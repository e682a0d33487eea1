#include "runtime/engine/local/shared_inputs.h"

#include "shard/geometry.h"

namespace shardwright {
namespace {

// Tensors are taken in order, but one thread may lag a few behind the others.
constexpr std::size_t kMostKept = 32;

}  // namespace

std::shared_ptr<SharedInputs::Item> SharedInputs::find_or_add(
    const std::shared_ptr<const Computation>& computation, const Box& box, std::int64_t limit) {
  const std::lock_guard lock(mutex_);
  for (const std::shared_ptr<Item>& item : items_) {
    if (item->input.has(*computation, box)) return item;
  }
  const DType dtype = computation->inputs[0]->dtype;
  std::int64_t total = numel(box.shape) * size_of(dtype);
  if (total > limit) return nullptr;
  for (const std::shared_ptr<Item>& item : items_) total += item->input.elements.nbytes();
  for (auto old = items_.begin();
       old != items_.end() && (total > limit || items_.size() >= kMostKept);) {
    const bool is_idle = old->use_count() == 1;
    if (is_idle) total -= (*old)->input.elements.nbytes();
    old = is_idle ? items_.erase(old) : std::next(old);
  }
  if (total > limit) return nullptr;
  const std::shared_ptr<Item>& item = items_.emplace_back(std::make_shared<Item>());
  item->input = {computation, box, Tensor::empty(box.shape, dtype)};
  return item;
}

std::shared_ptr<const SharedInput> SharedInputs::get(
    const std::shared_ptr<const Computation>& computation, const Box& box, std::int64_t limit,
    const std::function<void(const SharedInput&)>& fill) {
  const std::shared_ptr<Item> item = find_or_add(computation, box, limit);
  if (!item) return nullptr;
  const std::lock_guard lock(item->filling);
  if (!item->is_filled) fill(item->input);
  item->is_filled = true;
  return {item, &item->input};
}

}  // namespace shardwright
