#include "formats/torch/state_tree.h"

#include <map>
#include <tuple>
#include <unordered_map>
#include <unordered_set>

#include "formats/common/codec/decoder.h"
#include "formats/common/malformed.h"
#include "formats/common/ranks/rank_part.h"
#include "formats/torch/pickled_modules.h"
#include "formats/torch/pickled_subclasses.h"
#include "formats/torch/shard_record.h"
#include "shard/dtype_traits.h"
#include "shard/entry.h"
#include "shard/geometry.h"
#include "shard/limits.h"
#include "shard/tree.h"

namespace shardwright::torch_save {
namespace {

using pickle::Global;
using pickle::Kind;
using pickle::Ref;

// Every member of a module repeats the names of the modules around it.
constexpr std::size_t kLongestName = 1024;
// A tensor's attributes may lead anywhere in the graph, also in circles.
constexpr int kMostAttributeSteps = 256;

class StateTreeBuilder final : public pickle::TreeBuilder {
 public:
  StateTreeBuilder(const Container& container, std::shared_ptr<const SourceFile> file,
                   pickle::CopyBudget& budget)
      : TreeBuilder(container.graph(), budget),
        container_(container),
        file_(std::move(file)),
        shard_budget_(budget) {}

 private:
  // Tensors that agree in all of this are tied.
  using Identity = std::tuple<const SourceFile*, std::int64_t, Shape, Strides, DType,
                              std::optional<DType>, bool, bool>;

  struct ModuleFields {
    Ref parameters = pickle::kAbsent;
    Ref buffers = pickle::kAbsent;
    Ref modules = pickle::kAbsent;
    Ref non_persistent = pickle::kAbsent;
  };

  std::optional<Value> interpret(Ref ref, int depth) override {
    if (EntryPtr entry = entry_of(ref, Role::plain)) {
      if (auto parts = subclass_parts(ref, *entry, depth)) return *std::move(parts);
      return StoredTensor(std::move(entry));
    }
    if (const auto fields = module_fields(ref)) {
      Dict state;
      state.set_kind(Dict::Kind::ordered);
      add_module(*fields, "", state, depth);
      mark_as_pickled_module(state);
      return state;
    }
    if (graph.type_of(ref) == Global{"collections", "defaultdict"}) return default_dict(ref, depth);
    return std::nullopt;
  }

  // For a subclass that has no elements of its own, and is not a sharded tensor.
  std::optional<Dict> subclass_parts(Ref ref, const Entry& entry, int depth) {
    const Ref args = graph.parts(ref).args;
    const Ref attributes = graph.item(args, 3);
    if (graph.kind(attributes) != Kind::dict ||
        graph.global(graph.item(args, 0)).name != "_rebuild_wrapper_subclass" ||
        dynamic_cast<const RankPart*>(&entry) != nullptr || entry.defect().empty()) {
      return std::nullopt;
    }
    const Value converted = convert(attributes, depth);
    if (!converted.is<Dict>()) return std::nullopt;
    return as_parts(graph.global(graph.item(args, 1)), entry, converted.as<Dict>());
  }

  // One that holds tensors gives them the names that a plain dict would.
  Value default_dict(Ref ref, int depth) {
    const std::size_t cycles_before = cycles();
    Object object = convert_object(ref, depth);
    Value* entries = object.parts.find("entries");
    if (entries != nullptr && cycles() == cycles_before && contains_tensor(*entries)) {
      return std::move(*entries);
    }
    return object;
  }

  // Null if `ref` is no tensor.
  EntryPtr entry_of(Ref ref, Role role) {
    if (const auto known = by_node_.find(ref); known != by_node_.end()) return known->second;
    auto tensor = container_.tensor(ref);
    if (!tensor) return nullptr;
    if (role != Role::plain) tensor->role = role;
    auto shards = parse_shards(graph, ref, tensor->shape, shard_budget_);
    if (shards) return by_node_[ref] = make_part(*tensor, *std::move(shards));
    const bool is_marked =
        tensor->unreadable.empty() && !tensor->is_unwrapped && has_tensor_attributes(ref);
    return by_node_[ref] = is_marked ? mark_as_attributed(make(*tensor)) : make(*tensor);
  }

  // Both of PyTorch's constructors for a tensor with attributes take those as the fourth argument.
  bool has_tensor_attributes(Ref tensor) const {
    const std::string_view function = graph.type_of(tensor).name;
    if (function != "_rebuild_parameter_with_state" && !function.starts_with("_rebuild_from_type"))
      return false;
    int steps_left = kMostAttributeSteps;
    return leads_to_tensor(graph.item(graph.parts(tensor).args, 3), steps_left);
  }

  bool leads_to_tensor(Ref ref, int& steps_left) const {
    if (--steps_left < 0) return false;
    if (graph.is_object(ref)) {
      return graph.type_of(ref).name.starts_with("_rebuild_") ||
             leads_to_tensor(graph.parts(ref).state, steps_left);
    }
    for (const Ref item : graph.items(ref)) {
      if (leads_to_tensor(item, steps_left)) return true;
      if (steps_left < 0) break;
    }
    return false;
  }

  StoredView view_of(const TensorRecord& tensor) {
    const StoredRange& storage = container_.storage(tensor.storage.key);
    StoredView view = locate(tensor, storage);
    view.source.file = file_;
    if (storage.encoding) {
      if (file_->encoding) fail<Malformed>("cannot read a storage that is compressed twice");
      auto& decoded = decoded_[storage.encoding->offset];
      if (!decoded) decoded = encoded_source(*file_, *storage.encoding);
      view.source.file = decoded;
    }
    return view;
  }

  // Why a local tensor cannot stand for its boxes, or empty if it can.
  static std::string misfit(const TensorRecord& local, DType dtype, const Shape& shape) {
    if (!local.unreadable.empty()) return "a sharded tensor whose shard is " + local.unreadable;
    if (local.dtype == dtype && !local.cast && local.shape == shape) return {};
    return fmt::format("a sharded tensor whose shard is {} {}, but should be {} {}",
                       to_string(local.dtype), to_string(local.shape), to_string(dtype),
                       to_string(shape));
  }

  EntryPtr make_part(const TensorRecord& whole, ShardRecord shards) {
    std::vector<Chunk> chunks;
    for (LocalRecord& record : shards.locals) {
      const auto local = container_.tensor(record.tensor);
      if (!local) fail<Malformed>("corrupt: a shard holds no tensor");
      if (record.boxes.empty() && numel(local->shape) == 0) continue;
      shards.unreadable = misfit(*local, whole.dtype, record.shape);
      if (!shards.unreadable.empty()) break;
      const StoredView view = view_of(*local);
      for (LocalBox& box : record.boxes) {
        chunks.push_back({std::move(box.box), view});
        chunks.back().view.offset += dot(box.local_offset, view.strides);
      }
    }
    const auto part = std::make_shared<RankPart>(whole.dtype, whole.shape,
                                                 shards.is_parameter ? Role::parameter : whole.role,
                                                 std::move(chunks), file_->path);
    part->least_ranks = shards.least_ranks;
    part->refusal = std::move(shards.unreadable);
    return part;
  }

  EntryPtr refuse(const TensorRecord& tensor, std::string_view what) const {
    return make_defective_entry(tensor.cast.value_or(tensor.dtype), tensor.shape,
                                fmt::format("{}: cannot read {}", printable(file_->path), what));
  }

  EntryPtr make(const TensorRecord& tensor) {
    if (!tensor.unreadable.empty()) return refuse(tensor, tensor.unreadable);
    if (tensor.cast && !can_cast(tensor.dtype, *tensor.cast)) {
      return refuse(tensor, fmt::format("a {} tensor stored as {}", to_string(*tensor.cast),
                                        to_string(tensor.dtype)));
    }
    const bool empty = numel(tensor.shape) == 0;
    StoredView view = view_of(tensor);
    EntryPtr alone;
    EntryPtr& entry =
        empty ? alone
              : by_identity_[{view.source.file.get(), view.offset, tensor.shape, view.strides,
                              tensor.dtype, tensor.cast, view.ops.conjugate, view.ops.negate}];
    if (!entry) {
      entry = make_cast_entry(make_entry(tensor.dtype, tensor.shape, std::move(view), tensor.role),
                              tensor.cast.value_or(tensor.dtype));
    }
    return entry;
  }

  // A module is known by its fields, since its class may be anyone's.
  std::optional<ModuleFields> module_fields(Ref ref) {
    const Ref state = graph.parts(ref).state;
    if (graph.kind(state) != Kind::dict) return std::nullopt;
    // These keep their weights outside their parameters, so they are carried whole.
    const std::string_view package = graph.type_of(ref).module;
    if (package.starts_with("torch.") &&
        package.substr(0, 64).find(".quantized.") != package.npos) {
      return std::nullopt;
    }
    const auto [known, is_new] = by_state_.try_emplace(state);
    ModuleFields& fields = known->second;
    if (is_new) {
      fields = {graph.find(state, "_parameters"), graph.find(state, "_buffers"),
                graph.find(state, "_modules"), graph.find(state, "_non_persistent_buffers_set")};
    }
    if (fields.parameters == pickle::kAbsent || fields.buffers == pickle::kAbsent ||
        fields.modules == pickle::kAbsent) {
      return std::nullopt;
    }
    return fields;
  }

  // Calls `visit(key, value)` for the members in one of a module's dicts that are not None.
  template <class Visitor>
  void for_each_member(Ref members, int depth, const Visitor& visit) {
    const auto items = pickle::mapping_items(graph, members);
    if (!items) fail<Malformed>("corrupt: a module's members are not in a dict");
    // Python 2 keeps the members in an argument, which other dicts could share.
    const Ref pairs = graph.item(graph.parts(members).args, 0);
    const Ref holder = pairs != pickle::kAbsent ? pairs : members;
    if (is_being_converted(holder)) fail<Malformed>("a module contains itself");
    const Visit members_visit(*this, holder, depth);
    spend(items->size() * sizeof(Value));
    for (std::size_t i = 0; i < items->size(); i += 2) {
      if (graph.kind((*items)[i]) != Kind::text) {
        fail<Malformed>("corrupt: a module's member is not named by text");
      }
      if ((*items)[i + 1] != pickle::kNone) visit((*items)[i], (*items)[i + 1]);
    }
  }

  std::unordered_set<std::string_view> names_in(Ref set) {
    // Before protocol 4, a set is a call with a list.
    if (graph.is_object(set)) set = graph.item(graph.parts(set).args, 0);
    std::unordered_set<std::string_view> names;
    if (graph.items(set).empty() || is_being_converted(set)) return names;
    const Visit visit(*this, set, 0);
    for (const Ref name : graph.items(set)) {
      spend(sizeof(Value));
      names.insert(graph.text(name).substr(0, kLongestName));
    }
    return names;
  }

  // `depth` is that of `state`, into which all the module's descendants are flattened.
  void add_module(const ModuleFields& fields, const std::string& prefix, Dict& state, int depth) {
    if (++open_modules_ > limits::kNesting) {
      fail<Malformed>("modules are nested too deeply; the limit is {} levels", limits::kNesting);
    }
    const auto name_of = [&](Ref key) {
      const std::size_t size = prefix.size() + graph.text(key).size();
      if (size >= kLongestName) {
        fail<Malformed>("a name in a module is too long; the limit is {} bytes", kLongestName);
      }
      spend(size);
      return join_name(prefix, graph.text(key));
    };
    const auto add = [&](Ref key, Ref member) {
      Value& place = insert(state, name_of(key));
      place = convert_at(key, member, depth + 1);
    };
    for_each_member(fields.parameters, depth, add);
    const auto skipped = names_in(fields.non_persistent);
    for_each_member(fields.buffers, depth, [&](Ref key, Ref buffer) {
      if (skipped.contains(graph.text(key).substr(0, kLongestName))) return;
      entry_of(buffer, Role::buffer);
      add(key, buffer);
    });
    for_each_member(fields.modules, depth, [&](Ref key, Ref child) {
      const auto child_fields = module_fields(child);
      if (!child_fields || is_being_converted(child)) return add(key, child);
      const Visit visit(*this, child, depth);
      add_module(*child_fields, name_of(key), state, depth);
    });
    --open_modules_;
  }

  const Container& container_;
  std::shared_ptr<const SourceFile> file_;
  pickle::CopyBudget& shard_budget_;
  std::unordered_map<std::int64_t, std::shared_ptr<const SourceFile>> decoded_;
  std::unordered_map<Ref, EntryPtr> by_node_;
  std::map<Identity, EntryPtr> by_identity_;
  std::unordered_map<Ref, ModuleFields> by_state_;
  int open_modules_ = 0;
};

}  // namespace

Value build_state_tree(const Container& container, const std::shared_ptr<const SourceFile>& file,
                       pickle::CopyBudget& budget, int depth) {
  return StateTreeBuilder(container, file, budget).build(depth);
}

}  // namespace shardwright::torch_save
