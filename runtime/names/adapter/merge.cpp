#include "runtime/names/adapter/merge.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "runtime/names/adapter/merge_draft.h"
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

Leaves leaves_of(FlatTree& tree) {
  Leaves leaves;
  for (Leaf& leaf : tree.leaves) leaves.push_back(&leaf);
  return leaves;
}

class AdapterMerger {
 public:
  AdapterMerger(const Adapter& adapter, Scope& scope)
      : adapter_(adapter), scope_(scope), draft_(adapter, scope.leaves(), scope.numbers.config()) {}

  void run(bool may_add) {
    if (!draft_.base.ambiguity().empty())
      draft_.refuse("{}; select the model", draft_.base.ambiguity());
    find_weights(may_add);
    replace_weights();
    add_updates(draft_);
    require_one_vocabulary();
    commit(settle_ties(draft_));
  }

 private:
  void find_weights(bool may_add) {
    std::set<EntryPtr> embeddings;
    for (const auto& [name, leaf] : draft_.base.all()) {
      const EntryPtr entry = entry_of(*leaf->value);
      draft_.weights[leaf->name] = {leaf, leaf->name, entry, entry};
      if (is_input_embedding(name)) embeddings.insert(entry);
    }
    std::vector<std::string> lost;
    const auto look_for = [&](const std::string& name, const std::string& source, bool is_whole) {
      const std::string added = draft_.base.name_for(name);
      if (draft_.base.find(name) != nullptr || draft_.weights.contains(added)) return;
      // A file has a tied head only as the embedding.
      if (is_output_embedding(name) && embeddings.size() == 1 && draft_.ties.may_exist()) {
        draft_.weights[added] = {nullptr, added, *embeddings.begin(), *embeddings.begin()};
      } else if (is_whole && may_add) {
        draft_.weights[added] = {nullptr, added};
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
    draft_.refuse(
        "the checkpoint has no weight for {}. Its names are:{}\nIf this is the adapter's base, "
        "give it the model's names with a policy, or load it into the model",
        fmt::join(summarise_names(lost, 3), "; "), list_names(scope_.leaves(), ""));
  }

  void replace(MergedWeight& weight, const WholeTensor& whole) {
    const Shape& shape = whole.entry->shape;
    if (weight.stored && weight.stored->shape != shape) {
      const Shape& old = weight.stored->shape;
      if (shape.empty() || old.empty() || views::replacing(old, 0, {shape[0]}) != shape) {
        draft_.refuse("its {} is {}, but {} is {}", quote(whole.source), to_string(shape),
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
    std::map<EntryPtr, const MergedWeight*> replaced;
    for (const auto& [name, whole] : adapter_.replacements) {
      MergedWeight& one = draft_.weight(name);
      replace(one, whole);
      one.is_changed_alone = whole.is_of_copy;
      if (whole.is_of_copy) continue;
      if (const auto [first, is_first] = replaced.emplace(one.stored, &one); !is_first)
        draft_.tie(*first->second, one);
    }
    for (auto& [name, one] : draft_.weights) {
      const auto twin = replaced.find(one.stored);
      if (twin == replaced.end() || !one.sources.empty()) continue;
      one.entry = twin->second->entry;
      one.sources = twin->second->sources;
    }
  }

  // A resized model has more such tensors than PEFT saves.
  void require_one_vocabulary() const {
    for (const auto& [name, one] : draft_.weights) {
      if (!vocabulary_ || one.entry != one.stored || one.entry->shape.empty()) continue;
      const Shape& shape = one.entry->shape;
      const bool is_bias = name.ends_with("bias") && numel(shape) == old_vocabulary_;
      if (is_bias || (is_output_embedding(name) && shape[0] == old_vocabulary_)) {
        draft_.refuse("it has embeddings for {} tokens, but leaves {} at {}", *vocabulary_,
                      quote(name), old_vocabulary_);
      }
    }
  }

  void commit(bool unties) {
    Catalog& catalog = scope_.catalog();
    std::set<EntryPtr> kept;
    for (const auto& [name, one] : draft_.weights) {
      if (one.leaf != nullptr) kept.insert(one.entry);
    }
    for (auto& [name, one] : draft_.weights) {
      if (one.entry == one.stored) continue;
      catalog.merged.push_back(name);
      if (one.leaf != nullptr) {
        scope_.compute(*one.leaf, one.entry, one.sources);
      } else if (!kept.contains(one.entry)) {
        add_tensor(one);
      }
    }
    std::ranges::move(draft_.equalities, std::back_inserter(catalog.equalities));
    if (unties) catalog.surroundings.changes[kTieSetting] = false;
    if (vocabulary_) {
      catalog.surroundings.changes["vocab_size"] = *vocabulary_;
      draft_.warnings.push_back(fmt::format(
          "the adapter changes the vocabulary to {} tokens, so use the tokenizer that it was "
          "trained with",
          *vocabulary_));
    }
    std::ranges::move(draft_.warnings, std::back_inserter(catalog.warnings));
  }

  // It stands beside the tensor that it was tied to, if there is one.
  void add_tensor(const MergedWeight& one) {
    Leaf* beside = draft_.base.all().begin()->second;
    for (const auto& [name, other] : draft_.weights) {
      if (other.leaf != nullptr && other.stored == one.stored) beside = other.leaf;
    }
    scope_.add_alias(*beside, one.name);
    beside->siblings.back().second = StoredTensor(one.entry);
  }

  const Adapter& adapter_;
  Scope& scope_;
  MergeDraft draft_;
  std::optional<std::int64_t> vocabulary_;
  std::int64_t old_vocabulary_ = 0;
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
