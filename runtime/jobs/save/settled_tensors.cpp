#include "runtime/jobs/save/settled_tensors.h"

#include <utility>

#include "runtime/jobs/save/save_plan.h"
#include "runtime/jobs/save/staging.h"
#include "runtime/state/union/rank_state.h"
#include "shard/any_tensor.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

// Whether a node is a dict through which a settled tensor can be reached.
bool is_open(const Value& node) {
  return node.is<Dict>() && node.as<Dict>().kind() != Dict::Kind::per_rank;
}

template <class Visit>
void for_each_held(const Value& tensor, const Visit& visit) {
  if (const auto* whole = tensor.get_if<Tensor>()) return visit(*whole);
  for (const LocalShard& shard : tensor.as<ShardedTensor>().local_shards()) visit(shard.tensor);
}

// The caller keeps the tensor's memory alive.
Piece row_major_copy(const Tensor& from, std::byte* to) {
  Piece piece;
  piece.target = to;
  piece.conversion = Conversion(from.dtype());
  piece.source.memory = {std::shared_ptr<void>(), from.data()};
  piece.source.device = from.device();
  const std::int64_t size = size_of(from.dtype());
  piece.axes.resize(from.shape().size());
  std::int64_t stride = size;
  for (std::size_t d = piece.axes.size(); d-- > 0; stride *= from.shape()[d])
    piece.axes[d] = {from.shape()[d], from.strides()[d] * size, stride};
  return piece;
}

// An entry like that of `own`, over memory from `next` on, which it moves past that memory.
EntryPtr entry_over(const Value& own, Role role, std::byte*& next,
                    const std::shared_ptr<Tensor>& owner) {
  std::vector<Tensor> copies;
  for_each_held(own, [&](const Tensor& held) {
    copies.push_back(Tensor::from_blob(next, held.shape(), held.dtype(), {}, owner));
    next += room_for(held.shape(), held.dtype());
  });
  const auto* sharded = own.get_if<ShardedTensor>();
  if (sharded == nullptr) {
    copies[0].set_role(role);
    return make_memory_entry(copies[0]);
  }
  const auto copy = ShardedTensor::from_local(
      sharded->shape(), sharded->dtype(), sharded->sharding(), sharded->rank(), std::move(copies));
  copy.set_role(role);
  return make_memory_entry(copy);
}

// An empty dict of the same kind, which takes over the attributes.
Dict shell_of(Dict& dict) {
  Dict shell;
  shell.set_kind(dict.kind());
  if (!std::as_const(dict).attributes().empty()) shell.attributes() = std::move(dict.attributes());
  return shell;
}

}  // namespace

class SettledTensors::Finder {
 public:
  explicit Finder(SavePlan& plan) : unsettled_(std::move(plan.with_replicas)) {
    exclude_enclosed(plan.request.catalog.root);
  }

  // Removes the settled tensors from a dict of the union, and returns its skeleton.
  Dict take_from(Dict& united, const Value* own) {
    Dict skeleton;
    for (auto& [key, value] : united) {
      Value& mark = skeleton[key];
      if (is_open(value)) mark = take_from(value.as<Dict>(), child_of(own, key));
      if (is_tensor(value) && !unsettled_.contains(entry_of(value).get()))
        mark = position_of(entry_of(value), child_of(own, key));
    }
    for (const auto& [key, mark] : skeleton) {
      if (mark.is<std::int64_t>()) united.erase(key);
    }
    return skeleton;
  }

  // Each settled tensor's entry in the plan, and what this rank has of it, or null.
  std::vector<std::pair<EntryPtr, const Value*>> found;
  // Of their copies.
  std::int64_t size = 0;

 private:
  // A tensor in a list, say, is not settled under any of its names.
  void exclude_enclosed(const Value& node) {
    if (is_open(node)) {
      for (const DictItem& item : node.as<Dict>()) exclude_enclosed(item.value);
    } else if (!is_tensor(node)) {
      for (const NamedEntry& tensor : stored_tensors(node)) unsettled_.insert(tensor.entry.get());
    }
  }

  std::size_t position_of(const EntryPtr& entry, const Value* own) {
    const auto [known, is_new] = positions_.try_emplace(entry.get(), found.size());
    if (is_new) found.emplace_back(entry, own);
    if (is_new && own != nullptr)
      for_each_held(*own, [&](const Tensor& one) { size += room_for(one.shape(), one.dtype()); });
    return known->second;
  }

  std::unordered_set<const Entry*> unsettled_;
  std::unordered_map<const Entry*, std::size_t> positions_;
};

SettledTensors::SettledTensors(SavePlan& plan, const Value& own, Tensor& staging) {
  WriteRequest& whole = plan.request;
  Finder finder(plan);
  skeleton_ = finder.take_from(whole.catalog.root.as<Dict>(), &own);
  grow_staging(staging, finder.size);
  const auto owner = std::make_shared<Tensor>(staging);
  std::byte* next = staging.data();
  std::vector<std::byte*> copies;
  for (const auto& [entry, held] : finder.found) {
    copies.push_back(next);
    entries_.push_back(held != nullptr ? entry_over(*held, entry->role, next, owner) : entry);
    request_.shardings.emplace(entries_.back().get(), whole.shardings.at(entry.get()));
    if (whole.replicated.contains(entry.get())) request_.replicated.insert(entries_.back().get());
  }
  add_steps(own.as<Dict>(), skeleton_, copies);
}

// A tensor's first name takes its place out of `copies`, so that tied names copy nothing.
void SettledTensors::add_steps(const Dict& own, const Dict& skeleton,
                               std::vector<std::byte*>& copies) {
  for (const auto& [key, value] : own) {
    const Value* mark = skeleton.find(key);
    if (mark != nullptr && mark->is<std::int64_t>()) {
      std::byte* copy = std::exchange(copies[mark->as<std::int64_t>()], nullptr);
      steps_.push_back({copy != nullptr ? Step::Kind::copy : Step::Kind::skip, copy});
    } else if (mark != nullptr && mark->is<Dict>() && is_open(value)) {
      steps_.push_back({Step::Kind::descend});
      add_steps(value.as<Dict>(), mark->as<Dict>(), copies);
    } else {
      steps_.push_back({Step::Kind::keep});
    }
  }
}

Dict SettledTensors::split(Dict& own, std::vector<Piece>& pieces) const {
  if (entries_.empty()) return std::move(own);
  pieces.reserve(entries_.size());
  const Step* first = steps_.data();
  return split(own, first, pieces);
}

Dict SettledTensors::split(Dict& own, const Step*& step, std::vector<Piece>& pieces) const {
  Dict rest = shell_of(own);
  for (auto& [key, value] : own) {
    const Step::Kind kind = step->kind;
    std::byte* next = (step++)->copy;
    if (kind == Step::Kind::keep)
      rest[key] = std::move(value);
    else if (kind == Step::Kind::descend)
      rest[key] = split(value.as<Dict>(), step, pieces);
    else if (kind == Step::Kind::copy) {
      for_each_held(value, [&](const Tensor& held) {
        if (held.numel() > 0) pieces.push_back(row_major_copy(held, next));
        next += room_for(held.shape(), held.dtype());
      });
    }
  }
  return rest;
}

void SettledTensors::join(WriteRequest& rest) const {
  if (entries_.empty()) return;
  rest.catalog.root = join(std::move(rest.catalog.root.as<Dict>()), skeleton_);
  rest.shardings.reserve(rest.shardings.size() + entries_.size());
  rest.shardings.insert(request_.shardings.begin(), request_.shardings.end());
  rest.replicated.insert(request_.replicated.begin(), request_.replicated.end());
}

Dict SettledTensors::join(Dict rest, const Dict& skeleton) const {
  Dict whole = shell_of(rest);
  for (const auto& [key, mark] : skeleton) {
    if (const auto* position = mark.get_if<std::int64_t>()) {
      whole[key] = StoredTensor(entries_[*position]);
    } else if (Value* value = rest.find(key)) {
      whole[key] = mark.is<Dict>() && is_open(*value)
                       ? join(std::move(value->as<Dict>()), mark.as<Dict>())
                       : std::move(*value);
    }
  }
  // The outline does not look into a large plain dict, which the union may have unpacked.
  for (auto& [key, value] : rest) {
    if (!whole.contains(key)) whole[key] = std::move(value);
  }
  return whole;
}

}  // namespace shardwright
