#include <algorithm>
#include <span>
#include <unordered_set>

#include "runtime/names/match/wrappers.h"
#include "runtime/state/target/matching.h"
#include "runtime/state/target/subclass_fit.h"
#include "shard/any_tensor.h"
#include "shard/binary.h"
#include "shard/dtype_traits.h"
#include "shard/fail.h"
#include "shard/hash_index.h"
#include "shard/labels.h"
#include "shard/subclasses.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

// A tensor without elements is a placeholder, unless it is an ordinary parameter. Any other takes
// the saved shape only under `resize`. An explicit sharding cannot be stretched to another shape.
bool takes_saved_shape(const Binding& binding, const PolicyRules& policy) {
  const Value& target = binding.target;
  const auto* sharded = target.get_if<ShardedTensor>();
  if (sharded != nullptr && !sharded->sharding().is_regular()) return false;
  const Role role = role_of(target);
  const bool is_parameter = role == Role::parameter || role == Role::frozen_parameter;
  return (numel(shape_of(target)) == 0 && (sharded != nullptr || !is_parameter)) ||
         policy.may_resize(binding.name);
}

Value with_shape(const Value& target, const EntryPtr& entry, Allocator& allocator) {
  if (target.is<StoredTensor>()) return StoredTensor(entry);
  return allocator.allocate(entry->shape, dtype_of(target), &target);
}

// Sharded handles over the same memory are tied too, as the DTensors of a `state_dict()` are.
std::string target_key(const Value& target) {
  if (!target.is<ShardedTensor>()) return tie_key(target);
  BinaryWriter key;
  for_each_local_shard(target, [&](const Box& box, const Tensor& memory) {
    if (box.empty()) return;
    key.shape(shape_of(target));
    key.shape(box.offset);
    key.text(tie_key(memory));
  });
  return key.bytes().empty() ? tie_key(target) : key.take();
}

// Equal for targets whose keys are, and far cheaper.
std::size_t hash_of_target(const Value& target) {
  const Tensor* first = target.get_if<Tensor>();
  if (const auto* sharded = target.get_if<ShardedTensor>()) {
    const auto& shards = sharded->local_shards();
    const auto filled = std::ranges::find_if_not(shards, &Box::empty, &LocalShard::box);
    if (filled != shards.end()) first = &filled->tensor;
  }
  if (first == nullptr || first->numel() == 0) return std::hash<const void*>()(&shape_of(target));
  return std::hash<const void*>()(first->data()) + 31 * hash_of(first->shape());
}

// A stride and a size.
using StridedAxis = std::pair<std::int64_t, std::int64_t>;

// Marks the offset of each element in turn, and says whether one was marked before.
bool revisits(std::span<const StridedAxis> axes, std::int64_t offset, std::vector<bool>& seen) {
  if (axes.empty()) {
    const bool was_seen = seen[offset];
    seen[offset] = true;
    return was_seen;
  }
  const auto [stride, size] = axes.back();
  for (std::int64_t i = 0; i < size; ++i) {
    if (revisits(axes.first(axes.size() - 1), offset + i * stride, seen)) return true;
  }
  return false;
}

bool overlaps_itself(const Tensor& tensor) {
  if (tensor.numel() == 0 || tensor.is_contiguous()) return false;
  std::vector<StridedAxis> axes;
  for (std::size_t d = 0; d < tensor.shape().size(); ++d) {
    if (tensor.shape()[d] > 1) axes.emplace_back(tensor.strides()[d], tensor.shape()[d]);
  }
  std::ranges::sort(axes);
  // Slices and transposes end here: each axis steps over all that the finer ones reach.
  bool is_nested = true;
  std::int64_t reach = 1;
  for (const auto& [stride, size] : axes) {
    is_nested = is_nested && stride >= reach;
    reach += stride * (size - 1);
  }
  if (is_nested) return false;
  std::vector<bool> seen(reach);
  return revisits(axes, 0, seen);
}

void require_loadable(const Binding& binding, int rank) {
  const auto* sharded = binding.target.get_if<ShardedTensor>();
  if (sharded != nullptr && sharded->rank() != rank && rank >= 0) {
    fail<UsageError>("{} was made for rank {}, but this is rank {} of the group",
                     quote(binding.name), sharded->rank(), rank);
  }
  for_each_local_shard(binding.target, [&](const Box&, const Tensor& memory) {
    require_distinct_elements(memory, binding.name);
  });
}

// Checks that the entry fits the target. If so, it reports any cast, and allocates a tensor of the
// saved shape if one is needed. If not, it notes a misfit and returns false.
bool fit(Binding& binding, Matching& matching, const MatchContext& context) {
  const profile::Labelled labelled({.tensor = binding.name});
  const DType wanted = dtype_of(binding.target);
  const DType found = binding.entry->dtype;
  const Shape& shape = shape_of(binding.target);
  const auto misfit = [&](std::string advice) {
    matching.mismatch.misfits.push_back({binding.name, binding.saved_name, form_of(binding.target),
                                         form_of(StoredTensor(binding.entry)), std::move(advice)});
    return false;
  };
  require_readable(*binding.entry, binding.saved_name);
  const bool resizes = binding.entry->shape != shape;
  if (resizes && !takes_saved_shape(binding, context.policy)) return misfit("");
  if (!cast_is_implicit(found, wanted)) {
    return misfit(can_cast(found, wanted) ? "values could change; a `cast` rule allows it" : "");
  }
  // A group of one may load any rank's slice.
  require_loadable(binding, context.world_size > 1 ? context.rank : -1);

  if (resizes) {
    matching.report.resized.push_back({binding.name, shape, binding.entry->shape});
    binding.resized =
        std::make_shared<Value>(with_shape(binding.target, binding.entry, *context.allocator));
  }
  if (found != wanted) {
    matching.report.cast.push_back({binding.name, found, wanted, !cast_is_exact(found, wanted)});
  }
  return true;
}

void note_match(const Binding& binding, const MatchContext& context, LoadReport& report) {
  const Origin* origin = context.catalog.origin_of(binding.saved_name);
  const std::string& in_file = origin != nullptr ? origin->stored_name : binding.saved_name;
  if (origin != nullptr && origin->rule != context.policy.select_label())
    report.through_rules.push_back({binding.name, in_file});
  if (binding.name != binding.saved_name)
    report.through_wrappers.push_back({binding.name, in_file});
  ++report.tensors;
}

// A subclass of the target whose parts are not in the checkpoint may be there as one tensor. It is
// not missing then, whatever the policy allows.
void refuse_plain_for_parts(Matching& matching, const Catalog& catalog) {
  std::unordered_set<std::string> lacking;
  const auto add = [&](const std::string& name) {
    if (last_component(name) == kSubclassKey) lacking.insert(without_wrappers(parent_name(name)));
  };
  for (const DescribedName& missing : matching.mismatch.missing) add(missing.name);
  for (const std::string& name : matching.report.missing) add(name);
  if (lacking.empty()) return;
  for (const NamedEntry& tensor : stored_tensors(catalog.root)) {
    if (lacking.contains(without_wrappers(tensor.name)))
      matching.mismatch.other.push_back(
          find_subclass_misfit(tensor.name, "a subclass", kPlainTensor));
  }
}

// A subclass that does not fit a plain tensor would otherwise be reported as just some dict.
void name_saved_subclasses(Matching& matching, const Catalog& catalog) {
  std::vector<Misfit>& misfits = matching.mismatch.misfits;
  if (misfits.empty()) return;
  std::unordered_map<std::string, const std::string*> texts;
  walk(catalog.root, [&](const std::string& name, const Value& node) {
    if (const std::string* text = subclass_of(node)) texts.emplace(name, text);
    return true;
  });
  std::erase_if(misfits, [&](const Misfit& misfit) {
    const auto text = texts.find(misfit.saved_name);
    if (text == texts.end()) return false;
    matching.mismatch.other.push_back(
        find_subclass_misfit(misfit.name, misfit.wanted, *text->second));
    return true;
  });
}

}  // namespace

void require_distinct_elements(const Tensor& target, const std::string& name) {
  if (overlaps_itself(target))
    fail<UsageError>("cannot load into {}: its elements share memory", quote(name));
}

void note_missing(DescribedName missing, Matching& matching, const PolicyRules& policy) {
  if (policy.if_missing(missing.name) == Severity::error) {
    matching.mismatch.missing.push_back(std::move(missing));
  } else {
    matching.report.missing.push_back(std::move(missing.name));
  }
}

void check_bindings(Matching& matching, const MatchContext& context) {
  // The bindings that share one target. The first that has an entry, the `loader`, fills it. Later
  // ones with another entry stay only so that the load can check that the two hold equal values.
  struct Tie {
    Binding* loader = nullptr;
    const Entry* stored = nullptr;
    bool is_saved = false;
    bool is_kept = false;
  };
  std::vector<Tie> ties;
  ties.reserve(matching.bindings.size());
  std::vector<Tie*> in_order;
  HashIndex<std::pair<const Binding*, Tie*>> firsts(matching.bindings.size());
  for (const Binding& binding : matching.bindings) {
    const auto is_tied = [&](const auto& first) {
      return target_key(first.first->target) == target_key(binding.target);
    };
    const auto* first = firsts.find_or_add(hash_of_target(binding.target), is_tied,
                                           {&binding, ties.data() + ties.size()});
    Tie& tie = *in_order.emplace_back(first != nullptr ? first->second : &ties.emplace_back());
    tie.is_saved = tie.is_saved || binding.entry != nullptr;
    tie.is_kept = tie.is_kept || context.policy.keeps(binding.name);
  }

  const auto is_needed = [&](Binding& binding, Tie& tie) {
    if (tie.is_kept && binding.is_loaded) {
      matching.mismatch.other.push_back(fmt::format(
          "{} is tied to a name under `keep`, but was loaded for a hook; keep both names",
          quote(binding.name)));
    }
    if (tie.is_kept) {
      matching.report.kept.push_back(binding.name);
      return false;
    }
    if (!binding.entry) {
      if (tie.is_saved) return false;
      note_missing({binding.name, form_of(binding.target)}, matching, context.policy);
      return false;
    }
    if (!fit(binding, matching, context)) return false;
    note_match(binding, context, matching.report);
    // As in PyTorch, a later name of a tied tensor overwrites what a hook has made of an earlier.
    if (tie.loader != nullptr && !binding.is_loaded) tie.loader->is_loaded = false;
    // Another handle of the same memory must still be pointed at the resized tensor.
    if (tie.stored == binding.entry.get() && !binding.resized) return false;
    if (tie.loader == nullptr) tie.stored = binding.entry.get();
    binding.entry = make_cast_entry(std::move(binding.entry), dtype_of(binding.target));
    binding.tied_to = tie.loader;
    if (tie.loader == nullptr) tie.loader = &binding;
    return true;
  };
  auto binding = matching.bindings.begin();
  for (Tie* tie : in_order) {
    binding = is_needed(*binding, *tie) ? std::next(binding) : matching.bindings.erase(binding);
  }
  refuse_plain_for_parts(matching, context.catalog);
  name_saved_subclasses(matching, context.catalog);
}

}  // namespace shardwright
