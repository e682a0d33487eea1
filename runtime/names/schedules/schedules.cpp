#include "runtime/names/schedules/schedules.h"

#include <algorithm>
#include <array>

#include "runtime/names/match/target_attributes.h"
#include "shard/any_tensor.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

constexpr std::string_view kLastRates = "_last_lr";

// The items of a list, a tuple, or a dict whose keys are the numbers from 0.
std::optional<List> items_by_position(const Value& value) {
  if (const auto* items = sequence_in(value)) return List(items->begin(), items->end());
  if (!value.is<Dict>() || value.as<Dict>().empty()) return std::nullopt;
  List items;
  for (const DictItem& item : value.as<Dict>()) {
    if (key_name(item.key) != std::to_string(items.size())) return std::nullopt;
    items.push_back(item.value);
  }
  return items;
}

// The reverse of items_by_position(): `value` keeps its type.
void set_items(Value& value, List items) {
  if (auto* sequence = sequence_in(value)) return sequence->swap(items);
  const bool has_text_keys = value.as<Dict>().contains("0");
  Dict dict;
  for (std::size_t i = 0; i < items.size(); ++i)
    dict[has_text_keys ? Value(std::to_string(i)) : Value(i)] = std::move(items[i]);
  value = std::move(dict);
}

// Whether a list has an item for each phase of a schedule. If it has as many as there are groups,
// that is chance.
bool is_list_of_phases(std::string_view key, const List& items) {
  const auto is_schedule = [](const Value& item) {
    return item.is<Dict>() &&
           (item.as<Dict>().contains("last_epoch") || item.as<Dict>().contains("_schedulers"));
  };
  return key == "_milestones" || key == "_schedule_phases" ||
         std::ranges::any_of(items, is_schedule);
}

// `saved` in the order of the target's groups. A new group keeps its item of `own`, and if there is
// no such item, the result is nothing.
std::optional<List> in_target_order(const Regrouping& regrouping, const List* own,
                                    const List& saved) {
  List items;
  for (const auto& source : regrouping.sources) {
    if (!source && (own == nullptr || own->size() != regrouping.sources.size()))
      return std::nullopt;
    items.push_back(source ? saved[*source] : (*own)[items.size()]);
  }
  return items;
}

// Whether `saved` is the list of the saved groups' rates.
bool are_rates_of(const Regrouping& regrouping, const List& saved) {
  return std::ranges::any_of(std::array{"lr", "initial_lr"}, [&](const char* key) {
    return std::ranges::equal(regrouping.saved_groups, saved,
                              [&](const Value& group, const Value& item) {
                                const Value* rate = group.as<Dict>().find(key);
                                return rate != nullptr && *rate == item;
                              });
  });
}

// Whether the two lists look as if they were made for other groups, or for another order of them.
bool is_other_arrangement(const List& own, const List& saved) {
  return !own.empty() &&
         (own.size() != saved.size() || (own != saved && std::ranges::is_permutation(own, saved)));
}

}  // namespace

bool Regrouping::changes_order() const {
  for (std::size_t i = 0; i < sources.size(); ++i) {
    if (sources[i] != i) return true;
  }
  return sources.size() != saved_groups.size();
}

bool is_setting_by_group(std::string_view key) {
  // The last is timm's, and the others are PyTorch's.
  constexpr std::array<std::string_view, 8> kKeys{kLastRates,      "base_lrs",   "lr_lambdas",
                                                  "min_lrs",       "max_lrs",    "base_momentums",
                                                  "max_momentums", "base_values"};
  return std::ranges::count(kKeys, key) > 0;
}

void Schedules::note_state(const std::string& name, const Dict& state) {
  const Value* optimizers = state.attributes().find(attribute::kScheduledOptimizers);
  if (optimizers == nullptr) return;
  const bool is_scheduler =
      state.attributes().contains(attribute::kMayGrow) && !looks_like_module_state(state);
  holders_.push_back({name, optimizers->as<List>(), is_scheduler});
}

void Schedules::note_rates(const std::string& name, const Value& value) {
  has_scheduler_ = has_scheduler_ || name.find("schedul") != name.npos;
  if (const auto* dict = value.get_if<Dict>()) {
    for (const DictItem& item : *dict) {
      if (item.key.is<std::string>()) note_rates(item.key.as<std::string>(), item.value);
    }
  } else if (value.is<List>() && last_component(name) == kLastRates) {
    std::ranges::copy(value.as<List>(), std::back_inserter(last_rates_));
  }
}

bool Schedules::has_scheduler() const {
  return has_scheduler_ || !last_rates_.empty() ||
         std::ranges::any_of(holders_, &Holder::is_scheduler);
}

bool Schedules::was_set_by_hand(const Value& rate) const {
  return !is_tensor(rate) && !last_rates_.empty() && std::ranges::count(last_rates_, rate) == 0;
}

// Outer objects are noted first, so the last that fits is the innermost.
const Schedules::Holder* Schedules::holder_of(const std::string& name) const {
  const auto found = std::find_if(holders_.rbegin(), holders_.rend(),
                                  [&](const Holder& one) { return is_under(name, one.name); });
  return found == holders_.rend() ? nullptr : &*found;
}

// The optimizers that a value inside `holder` may belong to. Without a holder, it may be any.
Schedules::Candidates Schedules::candidates_for(const Holder* holder) const {
  Candidates candidates;
  for (const Regrouping& regrouping : regroupings_) {
    const Value name = regrouping.is_object ? Value(regrouping.optimizer) : Value();
    if (holder == nullptr || std::ranges::count(holder->optimizers, name) > 0)
      candidates.push_back(&regrouping);
  }
  return candidates;
}

void Schedules::refuse(const std::string& name, const Regrouping& regrouping) const {
  mismatch_.other.push_back(fmt::format(
      "the parameter groups of {} are not in the saved order, and it is not known whether {} must "
      "follow them; build the groups in the saved order, or name that value under `keep`",
      quote(regrouping.optimizer), quote(name)));
}

void Schedules::follow(const std::string& name, const Value* own, Value& saved) const {
  if (!is_setting_by_group(last_component(name)) &&
      std::ranges::none_of(regroupings_, &Regrouping::changes_order)) {
    return;
  }
  const auto is_optimizers_own = [&](const Regrouping& regrouping) {
    return is_under(name, join_name(regrouping.optimizer, "state")) ||
           is_under(name, join_name(regrouping.optimizer, "param_groups"));
  };
  const std::optional<List> items = items_by_position(saved);
  if (!items || std::ranges::any_of(regroupings_, is_optimizers_own)) return;
  const std::optional<List> own_items = own != nullptr ? items_by_position(*own) : std::nullopt;
  if (auto rearranged = rearrange(name, own_items ? &*own_items : nullptr, *items))
    set_items(saved, std::move(*rearranged));
}

// Decides whether a list has an item for each group, and of which optimizer. It does if its key is
// a well-known one, or if its items prove it. A list that only might, since it has the right length
// and lies in an object with optimizers, is refused unless the order makes no difference. Returns
// nothing if the list stays as it is.
std::optional<List> Schedules::rearrange(const std::string& name, const List* own,
                                         const List& saved) const {
  const std::string_view key = last_component(name);
  const bool is_known = is_setting_by_group(key);
  const Holder* holder = holder_of(name);
  Candidates candidates = candidates_for(holder);
  std::erase_if(candidates,
                [&](const Regrouping* one) { return one->saved_groups.size() != saved.size(); });
  // If the optimizer itself has been refused, that is the cause.
  if (candidates.empty() && is_known && own != nullptr && mismatch_.other.empty() &&
      is_other_arrangement(*own, saved)) {
    mismatch_.other.push_back(fmt::format(
        "{} was saved for other parameter groups, or for another order of them; load the scheduler "
        "in one call with its optimizer and model, or name that value under `keep`",
        quote(name)));
  }
  if (candidates.empty() || is_list_of_phases(key, saved)) return std::nullopt;

  // A list surely belongs to an optimizer if it has that one's rates, or if the target's scheduler
  // was built with the same items in the order of the target's groups.
  Candidates proven = candidates;
  std::erase_if(proven, [&](const Regrouping* one) {
    const bool is_built_so = (is_known || holder != nullptr) && own != nullptr &&
                             in_target_order(*one, own, saved) == *own;
    return !is_built_so && !are_rates_of(*one, saved);
  });
  const bool is_by_group = is_known || !proven.empty();
  if (!is_by_group && (holder == nullptr || (own != nullptr && *own == saved))) return std::nullopt;
  if (!proven.empty()) candidates = proven;

  std::optional<List> result = is_by_group ? in_target_order(*candidates[0], own, saved) : saved;
  const auto agrees = [&](const Regrouping* one) {
    return result && in_target_order(*one, own, saved) == result;
  };
  if (std::ranges::all_of(candidates, agrees)) return result;
  // They cannot disagree unless one of them changes the order.
  refuse(name, **std::ranges::find_if(candidates, &Regrouping::changes_order));
  return std::nullopt;
}

void Schedules::check_tensor(const std::string& name, const Value& tensor) const {
  const Holder* holder = holder_of(name);
  if (holder == nullptr || !holder->is_scheduler) return;
  const Shape& shape = shape_of(tensor);
  const bool is_listed_scalar = shape.empty() && is_number(last_component(name));
  for (const Regrouping* one : candidates_for(holder)) {
    if (one->changes_order() && (is_listed_scalar || shape == Shape{std::ssize(one->saved_groups)}))
      return refuse(name, *one);
  }
}

}  // namespace shardwright
