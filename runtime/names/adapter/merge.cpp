#include "runtime/names/adapter/merge.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "runtime/names/adapter/base_weights.h"
#include "runtime/names/adapter/stated_ties.h"
#include "runtime/names/advice/name_groups.h"
#include "runtime/names/rules/rule.h"
#include "shard/any_tensor.h"
#include "shard/computation.h"
#include "shard/fail.h"
#include "shard/geometry.h"
#include "shard/tree.h"
#include "shard/views.h"

namespace shardwright {
namespace {

EntryPtr as_matrix(const EntryPtr& entry) { return views::reshape(entry, {entry->shape[0], -1}); }
EntryPtr transposed(const EntryPtr& matrix) { return views::permute(matrix, {1, 0}); }

Leaves leaves_of(FlatTree& tree) {
  Leaves leaves;
  for (Leaf& leaf : tree.leaves) leaves.push_back(&leaf);
  return leaves;
}

class AdapterMerger {
 public:
  AdapterMerger(const Adapter& adapter, Scope& scope)
      : adapter_(adapter),
        scope_(scope),
        base_(scope.leaves(), adapter),
        ties_(scope.numbers.config()) {}

  void run(bool may_add) {
    if (!base_.ambiguity().empty()) refuse("{}; select the model", base_.ambiguity());
    find_weights(may_add);
    replace_weights();
    for (const auto& [module, update] : adapter_.updates) apply(module, update);
    require_one_vocabulary();
    settle_ties();
    commit();
  }

 private:
  // A tensor of the result.
  struct Weight {
    Leaf* leaf = nullptr;  // Null if the catalog lacks it.
    std::string name;
    // Weights with the same `stored` are tied in the base. It is null for a new module's.
    EntryPtr stored;
    EntryPtr entry;
    std::vector<std::string> sources;
    // Whether the change is to this module only, and not to the tensor that others may share.
    bool is_changed_alone = false;
  };

  template <class... Args>
  [[noreturn]] void refuse(fmt::format_string<Args...> why, Args&&... args) const {
    fail<MismatchError>("{}: the adapter cannot be merged: {}", printable(adapter_.path),
                        fmt::format(why, std::forward<Args>(args)...));
  }

  Weight& weight(const std::string& name) {
    Leaf* leaf = base_.find(name);
    return weights_.at(leaf != nullptr ? leaf->name : base_.name_for(name));
  }

  void find_weights(bool may_add) {
    std::set<EntryPtr> embeddings;
    for (const auto& [name, leaf] : base_.all()) {
      const EntryPtr entry = entry_of(*leaf->value);
      weights_[leaf->name] = {leaf, leaf->name, entry, entry};
      if (is_input_embedding(name)) embeddings.insert(entry);
    }
    std::vector<std::string> lost;
    const auto look_for = [&](const std::string& name, const std::string& source, bool is_whole) {
      const std::string added = base_.name_for(name);
      if (base_.find(name) != nullptr || weights_.contains(added)) return;
      // A file has a tied head only as the embedding.
      if (is_output_embedding(name) && embeddings.size() == 1 && ties_.may_exist()) {
        weights_[added] = {nullptr, added, *embeddings.begin(), *embeddings.begin()};
      } else if (is_whole && may_add) {
        weights_[added] = {nullptr, added};
      } else {
        lost.push_back(source);
      }
    };
    for (const auto& [name, whole] : adapter_.replacements)
      look_for(name, whole.source, whole.is_of_copy);
    for (const auto& [module, update] : adapter_.updates) {
      look_for(module + ".weight", update.sources[0], false);
      if (update.bias) look_for(module + ".bias", "the lora_bias of " + module, false);
    }
    if (lost.empty()) return;
    refuse(
        "the checkpoint has no weight for {}. Its names are:{}\nIf this is the adapter's base, "
        "give it the model's names with a policy, or load it into the model",
        fmt::join(summarise_names(lost, 3), "; "), list_names(scope_.leaves(), ""));
  }

  void replace(Weight& weight, const WholeTensor& whole) {
    const Shape& shape = whole.entry->shape;
    if (weight.stored && weight.stored->shape != shape) {
      const Shape& old = weight.stored->shape;
      if (shape.empty() || old.empty() || views::replacing(old, 0, {shape[0]}) != shape) {
        refuse("its {} is {}, but {} is {}", quote(whole.source), to_string(shape),
               quote(weight.name), to_string(old));
      }
      if (is_input_embedding(weight.name)) {
        old_vocabulary_ = old[0];
        vocabulary_ = shape[0];
      }
    }
    // PEFT loads it into the model's own tensor, which keeps its dtype.
    const bool keeps_dtype = weight.stored && is_computable(weight.stored->dtype) &&
                             is_floating_point(whole.entry->dtype);
    weight.entry = whole.entry;
    if (keeps_dtype && weight.stored->dtype != whole.entry->dtype) {
      weight.entry =
          make_computed_entry({WeightedSum{{1}}, {whole.entry}, shape, true}, weight.stored->dtype);
    }
    weight.sources.push_back(whole.source);
  }

  void replace_weights() {
    std::map<EntryPtr, const Weight*> replaced;
    for (const auto& [name, whole] : adapter_.replacements) {
      Weight& one = weight(name);
      replace(one, whole);
      one.is_changed_alone = whole.is_of_copy;
      if (whole.is_of_copy) continue;
      if (const auto [first, is_first] = replaced.emplace(one.stored, &one); !is_first)
        tie(*first->second, one);
    }
    for (auto& [name, one] : weights_) {
      const auto twin = replaced.find(one.stored);
      if (twin == replaced.end() || !one.sources.empty()) continue;
      one.entry = twin->second->entry;
      one.sources = twin->second->sources;
    }
  }

  void tie(const Weight& first, Weight& second) {
    equalities_.push_back(
        {first.entry, second.entry,
         fmt::format("{}: {} and {} are tied, but the adapter makes them differ",
                     printable(adapter_.path), quote(first.name), quote(second.name))});
    second.entry = first.entry;
  }

  // Whether a weight is [inputs, outputs], as Conv1D's is. PEFT goes by the module's class, and its
  // flag tells only of the last one. So the flag is the last resort.
  bool is_inputs_first(const std::string& module, const Shape& shape, const LoraUpdate& update) {
    if (shape[0] != shape[1]) return shape[0] != update.b->shape[0];
    // The square Conv1D weights of GPT-2 and its kin stand beside this one, which is never square.
    const Leaf* wide = base_.find(join_name(parent_name(module), "c_attn.weight"));
    if (wide != nullptr && shape_of(*wide->value).size() == 2)
      return shape_of(*wide->value)[0] < shape_of(*wide->value)[1];
    for (const auto& [other, one] : adapter_.updates) {
      const Shape& own = weight(other + ".weight").entry->shape;
      if (one.is_embedding || own.size() != 2 || own[0] == own[1] ||
          (own[0] != one.b->shape[0]) == adapter_.fan_in_fan_out)
        continue;
      refuse("it adapts both Conv1D and Linear layers, and nothing says which the square {} is",
             quote(module));
    }
    return adapter_.fan_in_fan_out;
  }

  void require_mergeable(const Weight& weight) const {
    const DType dtype = weight.entry->dtype;
    if (size_of(dtype) == 1) {
      refuse("{} is {}. Dequantise it first, with the policy `dequantize`", quote(weight.name),
             to_string(dtype));
    }
    if (!is_floating_point(dtype) || dtype == DType::float64)
      refuse("{} is {}, and merging is done in float32", quote(weight.name), to_string(dtype));
  }

  void apply(const std::string& module, const LoraUpdate& update) {
    Weight& one = weight(module + ".weight");
    require_mergeable(one);
    const Shape shape = one.entry->shape;
    Shape added = views::replacing(update.a->shape, 0, {update.b->shape[0]});
    const bool is_flipped = shape.size() == 2 && added.size() == 2 &&
                            (update.is_embedding || (numel(shape) == numel(added) &&
                                                     is_inputs_first(module, shape, update)));
    if (is_flipped) std::swap(added[0], added[1]);
    if (added != shape || numel(shape) == 0) {
      refuse("it updates {} as {}, but that is {}. Is this the adapter's base?", quote(one.name),
             to_string(added), to_string(shape));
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
    if (update.bias) add_to_bias(weight(module + ".bias"), update);
  }

  void add_to_bias(Weight& bias, const LoraUpdate& update) {
    require_mergeable(bias);
    const Entry& old = *bias.entry;
    if (old.shape != update.bias->shape)
      refuse("it updates {} as {}", quote(bias.name), to_string(update.bias->shape));
    bias.entry = make_computed_entry(
        {WeightedSum{{1, update.scale}}, {bias.entry, update.bias}, old.shape, true}, old.dtype,
        old.role);
    bias.sources.push_back(update.sources.back());
  }

  // Whether Transformers would tie a head to this embedding, though the catalog has none.
  bool has_hidden_head(const Weight& embedding) const {
    const auto is_head = [&](const auto& item) {
      const Weight& other = item.second;
      return !is_input_embedding(other.name) && other.stored &&
             other.stored->shape == embedding.stored->shape;
    };
    return ties_.may_have_tied_head() && std::ranges::none_of(weights_, is_head);
  }

  void require_simple_tie(const std::string& changed) const {
    if (ties_.are_only_of_the_head(base_.all())) return;
    refuse(
        "it changes {} apart from what that is tied to, and this model's config.json cannot end "
        "one tie alone. Use PEFT's merge_and_unload()",
        quote(changed));
  }

  // A resized model has more such tensors than PEFT saves.
  void require_one_vocabulary() const {
    for (const auto& [name, one] : weights_) {
      if (!vocabulary_ || one.entry != one.stored || one.entry->shape.empty()) continue;
      const Shape& shape = one.entry->shape;
      const bool is_bias = name.ends_with("bias") && numel(shape) == old_vocabulary_;
      if (is_bias || (is_output_embedding(name) && shape[0] == old_vocabulary_)) {
        refuse("it has embeddings for {} tokens, but leaves {} at {}", *vocabulary_, quote(name),
               old_vocabulary_);
      }
    }
  }

  // With the adapter, a model computes as if its tied weights had parted. So they do part here.
  void settle_ties() {
    std::map<EntryPtr, Weight*> firsts;
    for (auto& [name, one] : weights_) {
      if (!one.stored) continue;
      const bool is_changed = one.entry != one.stored;
      if (one.is_changed_alone && is_input_embedding(name) && !adapter_.keeps_ties) {
        // An encoder and a decoder share their embedding, whatever becomes of the head.
        if (ties_.has_encoder_and_decoder()) require_simple_tie(name);
        if (has_hidden_head(one)) {
          require_simple_tie(name);
          refuse(
              "it changes {0} alone, and the model's head may be tied to that. Give the head a "
              "weight with the rule `tie: {{from: {0}, to: HEAD}}`, where HEAD is its name in the "
              "model's state_dict(), most often lm_head.weight",
              quote(name));
        }
      }
      const auto [first, is_first] = firsts.emplace(one.stored, &one);
      if (is_first || first->second->entry == one.entry) continue;
      if (adapter_.keeps_ties && is_changed && first->second->entry != one.stored) {
        tie(*first->second, one);
        continue;
      }
      require_simple_tie(is_changed ? name : first->second->name);
      warnings_.push_back(fmt::format(
          "{} and {} were tied, and are no longer, since the adapter changes them differently",
          quote(first->second->name), quote(name)));
      unties_ = true;
    }
    // A file may also hold the two apart, and leave it to config.json to tie them.
    for (const auto& [name, one] : weights_) {
      if (unties_ || adapter_.keeps_ties || one.entry == one.stored || !ties_.may_exist() ||
          (!is_input_embedding(name) && !is_output_embedding(name)))
        continue;
      unties_ = std::ranges::any_of(weights_, [&, &one = one](const auto& item) {
        return item.second.entry != one.entry && item.second.entry->shape == one.entry->shape &&
               (is_input_embedding(item.first) || is_output_embedding(item.first));
      });
      if (unties_) require_simple_tie(name);
      if (unties_ && ties_.are_stated())
        warnings_.push_back(fmt::format("the adapter changes {}, so its tie ends", quote(name)));
    }
  }

  void commit() {
    Catalog& catalog = scope_.catalog();
    std::set<EntryPtr> kept;
    for (const auto& [name, one] : weights_) {
      if (one.leaf != nullptr) kept.insert(one.entry);
    }
    for (auto& [name, one] : weights_) {
      if (one.entry == one.stored) continue;
      catalog.merged.push_back(name);
      if (one.leaf != nullptr) {
        scope_.compute(*one.leaf, one.entry, one.sources);
      } else if (!kept.contains(one.entry)) {
        add_tensor(one);
      }
    }
    std::ranges::move(equalities_, std::back_inserter(catalog.equalities));
    if (unties_) catalog.surroundings.changes[kTieSetting] = false;
    if (vocabulary_) {
      catalog.surroundings.changes["vocab_size"] = *vocabulary_;
      warnings_.push_back(fmt::format(
          "the adapter changes the vocabulary to {} tokens, so use the tokenizer that it was "
          "trained with",
          *vocabulary_));
    }
    std::ranges::move(warnings_, std::back_inserter(catalog.warnings));
  }

  // It stands beside the tensor that it was tied to, if there is one.
  void add_tensor(const Weight& one) {
    Leaf* beside = base_.all().begin()->second;
    for (const auto& [name, other] : weights_) {
      if (other.leaf != nullptr && other.stored == one.stored) beside = other.leaf;
    }
    scope_.add_alias(*beside, one.name);
    beside->siblings.back().second = StoredTensor(one.entry);
  }

  const Adapter& adapter_;
  Scope& scope_;
  BaseWeights base_;
  StatedTies ties_;
  // By their names in the catalog.
  std::map<std::string, Weight> weights_;
  std::vector<Equality> equalities_;
  std::vector<std::string> warnings_;
  std::optional<std::int64_t> vocabulary_;
  std::int64_t old_vocabulary_ = 0;
  bool unties_ = false;
};

}  // namespace

bool has_rearranged_weights_of(const Adapter& adapter, Catalog& catalog) {
  FlatTree tree(catalog.root);
  const BaseWeights base(leaves_of(tree), adapter);
  const auto is_rearranged = [&](const std::string& name) {
    const Leaf* leaf = base.find(name);
    const Origin* origin = leaf != nullptr ? catalog.origin_of(leaf->name) : nullptr;
    return origin != nullptr && origin->is_rearranged;
  };
  return std::ranges::any_of(
             adapter.updates,
             [&](const auto& item) { return is_rearranged(item.first + ".weight"); }) ||
         std::ranges::any_of(adapter.replacements,
                             [&](const auto& item) { return is_rearranged(item.first); });
}

bool has_weights_for(const Adapter& adapter, Catalog& catalog) {
  FlatTree tree(catalog.root);
  const BaseWeights base(leaves_of(tree), adapter);
  return std::ranges::all_of(adapter.updates, [&](const auto& item) {
    const std::string name = item.first + ".weight";
    return base.find(name) != nullptr || is_output_embedding(name);
  });
}

void merge_adapter(const Adapter& adapter, Catalog& catalog, ReadConfig read_config, bool may_add) {
  const std::map<std::string, std::int64_t> none;
  Numbers numbers(none, catalog.surroundings, read_config);
  const RulePtr merge =
      rule_from([&](Scope& scope) { AdapterMerger(adapter, scope).run(may_add); });
  apply_rule(*merge, {"merge", printable(adapter.path)}, catalog, numbers);
}

}  // namespace shardwright
