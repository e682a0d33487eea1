#include "runtime/jobs/save/snapshot.h"

#include <functional>

#include "formats/registry/registry.h"
#include "formats/store/paths.h"
#include "runtime/jobs/save/outline.h"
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
  Piece piece{.target = to, .conversion = Conversion(from.dtype())};
  piece.source.memory = {std::shared_ptr<void>(), from.data()};
  piece.source.device = from.device();
  const std::int64_t size = size_of(from.dtype());
  piece.axes.resize(from.shape().size());
  std::int64_t stride = size;
  for (std::size_t d = piece.axes.size(); d-- > 0; stride *= from.shape()[d])
    piece.axes[d] = {from.shape()[d], from.strides()[d] * size, stride};
  return piece;
}

}  // namespace

// Takes the settled tensors out of the plan of a whole state, and gives them their places in the
// snapshot.
class Snapshot::Settler {
 public:
  Settler(Snapshot& snapshot, SavePlan& plan)
      : snapshot_(snapshot), request_(plan.request), unsettled_(std::move(plan.with_replicas)) {}

  void run(const Value& own) {
    exclude_enclosed(request_.catalog.root);
    snapshot_.skeleton_ = take_from(request_.catalog.root.as<Dict>(), &own);
    grow_staging(snapshot_.settled_staging_, size_);
    const auto owner = std::make_shared<Tensor>(snapshot_.settled_staging_);
    std::byte* next = owner->data();
    for (const auto& [entry, tensor] : found_) {
      Settled& settled = snapshot_.settled_.emplace_back(Settled{entry, next});
      if (tensor != nullptr) settled.entry = entry_over(*tensor, entry->role, next, owner);
      const Entry* made = settled.entry.get();
      snapshot_.of_settled_.shardings.emplace(made, request_.shardings.at(entry.get()));
      if (request_.replicated.contains(entry.get())) snapshot_.of_settled_.replicated.insert(made);
    }
  }

 private:
  // A tensor in a list, say, is not settled under any of its names.
  void exclude_enclosed(const Value& node) {
    if (is_open(node)) {
      for (const DictItem& item : node.as<Dict>()) exclude_enclosed(item.value);
    } else if (!is_tensor(node)) {
      for (const NamedEntry& tensor : stored_tensors(node)) unsettled_.insert(tensor.entry.get());
    }
  }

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

  std::size_t position_of(const EntryPtr& entry, const Value* own) {
    const auto [known, is_new] = positions_.try_emplace(entry.get(), found_.size());
    if (is_new) found_.emplace_back(entry, own);
    if (is_new && own != nullptr)
      for_each_held(*own, [&](const Tensor& one) { size_ += room_for(one.shape(), one.dtype()); });
    return known->second;
  }

  static EntryPtr entry_over(const Value& own, Role role, std::byte*& next,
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
    const auto copy =
        ShardedTensor::from_local(sharded->shape(), sharded->dtype(), sharded->sharding(),
                                  sharded->rank(), std::move(copies));
    copy.set_role(role);
    return make_memory_entry(copy);
  }

  Snapshot& snapshot_;
  WriteRequest& request_;
  std::unordered_set<const Entry*> unsettled_;
  // Each settled tensor's entry in the plan, and what this rank has of it, or null.
  std::vector<std::pair<EntryPtr, const Value*>> found_;
  std::unordered_map<const Entry*, std::size_t> positions_;
  std::int64_t size_ = 0;
};

Dict Snapshot::split(Dict& own, const Dict& skeleton, std::vector<bool>& is_copied,
                     std::vector<Piece>& pieces) const {
  Dict rest;
  rest.set_kind(own.kind());
  if (!std::as_const(own).attributes().empty()) rest.attributes() = std::move(own.attributes());
  for (auto& [key, value] : own) {
    const Value* mark = skeleton.find(key);
    const auto* position = mark != nullptr ? mark->get_if<std::int64_t>() : nullptr;
    if (position == nullptr) {
      const bool descends = mark != nullptr && mark->is<Dict>() && is_open(value);
      rest[key] = descends ? split(value.as<Dict>(), mark->as<Dict>(), is_copied, pieces)
                           : std::move(value);
    } else if (!is_copied[*position]) {
      is_copied[*position] = true;
      std::byte* next = settled_[*position].copy;
      for_each_held(value, [&](const Tensor& held) {
        if (held.numel() > 0) pieces.push_back(row_major_copy(held, next));
        next += room_for(held.shape(), held.dtype());
      });
    }
  }
  return rest;
}

Dict Snapshot::join(Dict rest, const Dict& skeleton) const {
  Dict whole;
  whole.set_kind(rest.kind());
  if (!std::as_const(rest).attributes().empty()) whole.attributes() = std::move(rest.attributes());
  for (const auto& [key, mark] : skeleton) {
    if (const auto* position = mark.get_if<std::int64_t>()) {
      whole[key] = StoredTensor(settled_[*position].entry);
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

SavePlan Snapshot::take(const SaveTask& task, Engine& engine, UnionCache& whole) {
  Communicator& group = task.options.group.communicator();
  const Format* format = nullptr;
  Value own;
  std::string outline;
  const auto is_as_before = [&] {
    expand_path(task.path);  // A URL is refused by this call, and not behind it.
    format = &format_to_write(task.options.format, task.path);
    own = flatten_state(task.state(), group.rank(), group.size(), /*packs=*/true);
    // A model's folder has other names than the state, so nothing in it counts as settled.
    if (!format->is_model_folder) outline = outline_of(own);
    return !outline.empty() && outline == outline_;
  };
  const bool is_repeated = group.reduce("collecting the state", is_as_before,
                                        [](bool& all, bool later) { all = all && later; });

  std::vector<Piece> pieces;
  const auto split_own = [&] {
    std::vector<bool> is_copied(settled_.size());
    pieces.reserve(settled_.size());
    return split(own.as<Dict>(), skeleton_, is_copied, pieces);
  };
  SaveTask planned = task;
  planned.state = is_repeated ? std::function<Dict()>(split_own) : [&] { return own.as<Dict>(); };
  SavePlan plan = plan_save(planned, engine, is_repeated ? rest_cache_ : whole);
  plan.report.reused_plan = plan.report.reused_plan || is_repeated;

  group.together("copying the state", [&] {
    WriteRequest& request = plan.request;
    if (!is_repeated) {
      outline_.clear();
      skeleton_ = {};
      settled_.clear();
      of_settled_ = {};
      if (!outline.empty()) Settler(*this, plan).run(own);
      split_own();
      outline_ = std::move(outline);
    }
    engine.run(engine.prepare(std::move(pieces)));
    stage(request, group.rank(), format->holds_replicas, engine, rest_staging_);
    request.catalog.root = join(std::move(request.catalog.root.as<Dict>()), skeleton_);
    request.shardings.reserve(request.shardings.size() + settled_.size());
    request.shardings.insert(of_settled_.shardings.begin(), of_settled_.shardings.end());
    request.replicated.insert(of_settled_.replicated.begin(), of_settled_.replicated.end());
  });
  return plan;
}

}  // namespace shardwright
