#include "runtime/names/pairing/parameter_order.h"

#include <algorithm>
#include <map>
#include <set>

namespace shardwright {
namespace {

// A guess at how the saved optimizer listed its parameters: for each of its groups, their positions
// in the target's optimizer.
using Ordering = std::vector<std::vector<std::size_t>>;

class OrderFinder {
 public:
  OrderFinder(const std::vector<OrderedParameter>& parameters,
              const std::vector<SavedPosition>& saved)
      : parameters_(parameters), saved_(saved) {}

  std::optional<std::vector<std::size_t>> find() {
    Ordering as_listed;
    for (std::size_t i = 0; i < parameters_.size(); ++i) {
      as_listed.resize(parameters_[i].group + 1);
      as_listed.back().push_back(i);
    }
    Ordering by_model = as_listed;
    for (auto& group : by_model) sort_runs(group);
    const std::set<Ordering> orderings{as_listed, by_model, with_sorted_groups(by_model)};
    std::vector<Ordering> fitting;
    std::ranges::copy_if(orderings, std::back_inserter(fitting),
                         [&](const Ordering& ordering) { return fits(ordering); });
    const bool has_state = std::ranges::any_of(saved_, &SavedPosition::has_state);
    // Without state, the order within a group makes no difference.
    if (!has_state && fitting.size() == 2 && by_model != as_listed &&
        with_sorted_groups(by_model) == by_model) {
      fitting.resize(1);
    }
    if (orderings.size() == 1) return positions_in(as_listed);
    if (fitting.size() != 1 || (fitting[0] == as_listed && has_state && has_hidden_swap_))
      return std::nullopt;
    return positions_in(fitting[0]);
  }

 private:
  std::size_t in_target(std::size_t i) const { return parameters_[i].places->in_target; }
  std::size_t in_file(std::size_t i) const { return parameters_[i].places->in_file; }

  // Where a stretch of a group follows the order of the target's model, as `model.parameters()`
  // does, the code that built it would have followed the saved model's order too. So this sorts
  // each such stretch by the latter. A group that is reversed as a whole counts as one stretch.
  void sort_runs(std::vector<std::size_t>& group) {
    std::vector<std::size_t*> slots;
    for (std::size_t& i : group) {
      if (parameters_[i].places) slots.push_back(&i);
    }
    const auto falls = [&](const std::size_t* a, const std::size_t* b) {
      return in_target(*a) > in_target(*b);
    };
    if (slots.size() > 2 && std::ranges::is_sorted(slots, falls)) std::ranges::reverse(slots);
    for (auto first = slots.begin(); first != slots.end();) {
      auto last = std::adjacent_find(first, slots.end(), falls);
      if (last != slots.end()) ++last;
      std::vector<std::size_t> run;
      for (auto slot = first; slot != last; ++slot) run.push_back(**slot);
      note_hidden_swaps(run);
      std::ranges::stable_sort(run, {}, [&](std::size_t i) { return in_file(i); });
      for (const std::size_t i : run) **first++ = i;
    }
  }

  // Notes whether two parameters of one shape have changed places, which the state cannot show.
  void note_hidden_swaps(const std::vector<std::size_t>& run) {
    std::map<Shape, std::size_t> latest;
    for (const std::size_t i : run) {
      if (parameters_[i].shape == nullptr) continue;
      std::size_t& place = latest[*parameters_[i].shape];
      has_hidden_swap_ = has_hidden_swap_ || in_file(i) < place;
      place = in_file(i);
    }
  }

  // Groups that are made layer by layer follow the model's order too.
  Ordering with_sorted_groups(Ordering groups) const {
    std::optional<std::size_t> end_of_last;
    for (const auto& group : groups) {
      const auto has_place = [&](std::size_t i) { return parameters_[i].places.has_value(); };
      if (group.empty() || !std::ranges::all_of(group, has_place)) return groups;
      const auto [first, last] =
          std::ranges::minmax(group, {}, [&](std::size_t i) { return in_target(i); });
      if (end_of_last > in_target(first)) return groups;
      end_of_last = in_target(last);
    }
    std::ranges::stable_sort(groups, {}, [&](const auto& group) { return in_file(group[0]); });
    return groups;
  }

  // Whether the groups' sizes and the shapes of the saved state allow this order.
  bool fits(const Ordering& ordering) const {
    auto position = saved_.begin();
    for (std::size_t group = 0; group < ordering.size(); ++group) {
      for (const std::size_t i : ordering[group]) {
        if (position == saved_.end() || position->group != group) return false;
        const Shape* shape = parameters_[i].shape;
        const bool has_shape = shape == nullptr || position->shapes.empty() ||
                               std::ranges::count(position->shapes, *shape) > 0;
        if (!has_shape) return false;
        ++position;
      }
    }
    return position == saved_.end();
  }

  std::vector<std::size_t> positions_in(const Ordering& ordering) const {
    std::vector<std::size_t> positions(parameters_.size());
    std::size_t next = 0;
    for (const auto& group : ordering) {
      for (const std::size_t i : group) positions[i] = next++;
    }
    return positions;
  }

  const std::vector<OrderedParameter>& parameters_;
  const std::vector<SavedPosition>& saved_;
  bool has_hidden_swap_ = false;
};

}  // namespace

bool is_reordered(const std::vector<OrderedParameter>& parameters) {
  std::map<std::size_t, std::size_t> in_file;
  for (const OrderedParameter& parameter : parameters) {
    if (parameter.places) in_file.emplace(parameter.places->in_target, parameter.places->in_file);
  }
  return !std::ranges::is_sorted(in_file, {}, [](const auto& item) { return item.second; });
}

std::optional<std::vector<std::size_t>> find_saved_positions(
    const std::vector<OrderedParameter>& parameters, const std::vector<SavedPosition>& saved) {
  return OrderFinder(parameters, saved).find();
}

}  // namespace shardwright
