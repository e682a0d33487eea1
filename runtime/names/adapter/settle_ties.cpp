#include <algorithm>

#include "runtime/names/adapter/merge_draft.h"

namespace shardwright {
namespace {

// Whether Transformers would tie a head to this embedding, though the catalog has none.
bool has_hidden_head(const MergeDraft& draft, const MergedWeight& embedding) {
  const auto is_head = [&](const auto& item) {
    const MergedWeight& other = item.second;
    return !is_input_embedding(other.name) && other.stored &&
           other.stored->shape == embedding.stored->shape;
  };
  return draft.ties.may_have_tied_head() && std::ranges::none_of(draft.weights, is_head);
}

void require_simple_tie(const MergeDraft& draft, const std::string& changed) {
  if (draft.ties.are_only_of_the_head(draft.base.all())) return;
  draft.refuse(
      "it changes {} apart from what that is tied to, and this model's config.json cannot end "
      "one tie alone. Use PEFT's merge_and_unload()",
      quote(changed));
}

// With the adapter, a model computes as if its tied weights had parted. So they do part here.
bool part_tied_weights(MergeDraft& draft) {
  bool has_parted = false;
  std::map<EntryPtr, MergedWeight*> firsts;
  for (auto& [name, one] : draft.weights) {
    if (!one.stored) continue;
    const bool is_changed = one.entry != one.stored;
    if (one.is_changed_alone && is_input_embedding(name) && !draft.adapter.keeps_ties) {
      // An encoder and a decoder share their embedding, whatever becomes of the head.
      if (draft.ties.has_encoder_and_decoder()) require_simple_tie(draft, name);
      if (has_hidden_head(draft, one)) {
        require_simple_tie(draft, name);
        draft.refuse(
            "it changes {0} alone, and the model's head may be tied to that. Give the head a "
            "weight with the rule `tie: {{from: {0}, to: HEAD}}`, where HEAD is its name in the "
            "model's state_dict(), most often lm_head.weight",
            quote(name));
      }
    }
    const auto [first, is_first] = firsts.emplace(one.stored, &one);
    if (is_first || first->second->entry == one.entry) continue;
    if (draft.adapter.keeps_ties && is_changed && first->second->entry != one.stored) {
      draft.tie(*first->second, one);
      continue;
    }
    require_simple_tie(draft, is_changed ? name : first->second->name);
    draft.warnings.push_back(fmt::format(
        "{} and {} were tied, and are no longer, since the adapter changes them differently",
        quote(first->second->name), quote(name)));
    has_parted = true;
  }
  return has_parted;
}

// A file may also hold the two apart, and leave it to config.json to tie them.
bool part_stated_tie(MergeDraft& draft) {
  if (draft.adapter.keeps_ties || !draft.ties.may_exist()) return false;
  const auto is_embedding = [](const std::string& name) {
    return is_input_embedding(name) || is_output_embedding(name);
  };
  for (const auto& [name, one] : draft.weights) {
    if (one.entry == one.stored || !is_embedding(name)) continue;
    const auto is_twin = [&, &one = one](const auto& item) {
      return item.second.entry != one.entry && item.second.entry->shape == one.entry->shape &&
             is_embedding(item.first);
    };
    if (std::ranges::none_of(draft.weights, is_twin)) continue;
    require_simple_tie(draft, name);
    if (draft.ties.are_stated())
      draft.warnings.push_back(fmt::format("the adapter changes {}, so its tie ends", quote(name)));
    return true;
  }
  return false;
}

}  // namespace

bool settle_ties(MergeDraft& draft) { return part_tied_weights(draft) || part_stated_tie(draft); }

}  // namespace shardwright
