#include "runtime/jobs/average/mean_catalog.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>
#include <span>

#include "runtime/names/advice/name_groups.h"
#include "runtime/names/match/wrappers.h"
#include "runtime/names/optimizer/optimizer.h"
#include "runtime/names/scales/scaled_weights.h"
#include "runtime/state/target/pickled_arrays.h"
#include "shard/any_tensor.h"
#include "shard/computation.h"
#include "shard/dtype_traits.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

bool is_of_a_generator(std::string_view name) {
  return name.find("rng") != name.npos || name.find("random") != name.npos;
}

// Whether this is the state of the training at one step, which has no mean.
bool is_of_one_step(const std::string& name, const Value& node) {
  if (as_optimizer(node) != nullptr || as_per_rank(node) != nullptr) return true;
  if (!is_tensor(node)) return false;
  if (is_optimizer_name(name)) return true;
  if (is_computable(dtype_of(node))) return false;
  const bool is_generator = dtype_of(node) == DType::uint8 && shape_of(node).size() == 1;
  return shape_of(node).empty() || is_generator || is_of_a_generator(name);
}

// Calls `visit` for each tensor that the sources must have in common, and lists the others.
void walk_shared(Value& root, std::vector<std::string>& others,
                 const std::function<void(const std::string&, Value&)>& visit) {
  walk(root, [&](const std::string& name, Value& node) {
    if (is_of_one_step(name, node)) {
      if (contains_tensor(node)) others.push_back(name);
      return false;
    }
    if (is_tensor(node)) visit(name, node);
    return true;
  });
}

// torch.save pickles these whole, so they are plain values here, though they may be weights.
std::map<std::string, Value> pickled_arrays_in(const Value& root) {
  std::map<std::string, Value> arrays;
  walk(root, [&](const std::string& name, const Value& node) {
    if (is_of_one_step(name, node) || is_of_a_generator(name)) return false;
    const EntryPtr array = node.is<Object>() ? entry_of_pickled_array(node) : nullptr;
    if (array && !array->shape.empty() && is_computable(array->dtype))
      arrays.emplace(without_wrappers(name), node);
    return !array;
  });
  return arrays;
}

void require_equal_arrays(const std::vector<WeightedSource>& sources) {
  const auto wanted = pickled_arrays_in(sources.back().catalog.root);
  for (const WeightedSource& source : std::span(sources).first(sources.size() - 1)) {
    for (const auto& [name, array] : pickled_arrays_in(source.catalog.root)) {
      if (wanted.contains(name) && wanted.at(name) == array) continue;
      fail<MismatchError>(
          "{} is a pickled NumPy array, which is not averaged, and differs between {} and {}. Save "
          "it as a tensor, or drop it with a policy",
          quote(name), printable(source.path), printable(sources.back().path));
    }
  }
}

std::vector<NamedEntry> shared_tensors(WeightedSource& source) {
  for (const auto& [weight, scale] : find_scaled_weights(source.catalog.root)) {
    if (is_optimizer_name(weight)) continue;
    fail<MismatchError>(
        "{}: {} is quantised, and the mean of its codes and scales would not be that of its "
        "values. Give the policy `dequantize`",
        printable(source.path), quote(weight));
  }
  std::vector<NamedEntry> tensors;
  std::vector<std::string> others;
  walk_shared(source.catalog.root, others, [&](const std::string& name, const Value& node) {
    require_readable(*entry_of(node), name);
    tensors.push_back({name, entry_of(node)});
  });
  std::set<std::string_view> names;
  for (const NamedEntry& tensor : tensors) {
    if (!names.insert(tensor.name).second)
      fail<MismatchError>("{}: two paths have the name {}", printable(source.path),
                          quote(tensor.name));
  }
  return tensors;
}

// For each of `wanted`, its tensor among `found`. A format without ties may lack all but one name
// of a tied tensor.
std::vector<EntryPtr> pair_tensors(const std::vector<NamedEntry>& wanted,
                                   const std::vector<NamedEntry>& found, bool matches_wrappers,
                                   const std::string& wanted_path, const std::string& found_path) {
  Positions positions(wanted.size());
  if (matches_wrappers) {
    positions = match_through_wrappers(names_of(wanted), names_of(found));
  } else {
    std::map<std::string_view, std::size_t> by_name;
    for (const NamedEntry& tensor : found) by_name.emplace(tensor.name, by_name.size());
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      if (by_name.contains(wanted[i].name)) positions[i] = by_name.at(wanted[i].name);
    }
  }
  std::map<EntryPtr, EntryPtr> by_tie;
  std::set<EntryPtr> taken;
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    if (!positions[i]) continue;
    by_tie.emplace(wanted[i].entry, found[*positions[i]].entry);
    taken.insert(found[*positions[i]].entry);
  }
  std::vector<EntryPtr> paired;
  std::array<std::vector<std::string>, 2> unpaired;
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    paired.push_back(positions[i] ? found[*positions[i]].entry : by_tie[wanted[i].entry]);
    if (!paired.back()) unpaired[0].push_back(wanted[i].name);
  }
  for (const NamedEntry& tensor : found) {
    if (!taken.contains(tensor.entry)) unpaired[1].push_back(tensor.name);
  }
  std::string lines;
  for (const std::size_t side : {0, 1}) {
    if (unpaired[side].empty()) continue;
    lines += fmt::format("\nOnly in {}:\n  {}", printable(side == 0 ? wanted_path : found_path),
                         fmt::join(summarise_names(unpaired[side], 8), "\n  "));
  }
  if (lines.empty()) return paired;
  fail<MismatchError>(
      "the checkpoints to average have different tensors; select, rename or drop with a policy{}",
      lines);
}

class Averager {
 public:
  explicit Averager(const std::vector<WeightedSource>& sources) : sources_(sources) {}

  // `inputs` has the tensor of each source.
  EntryPtr mean_of(const std::string& name, const std::vector<EntryPtr>& inputs) {
    EntryPtr& mean = means_[inputs];
    if (mean) return mean;
    const EntryPtr& last = inputs.back();
    DType dtype = last->dtype;
    Computation sum{.kernel = WeightedSum{{}, 0}, .shape = last->shape, .has_default_dtype = true};
    auto& kernel = std::get<WeightedSum>(sum.kernel);
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const DType own = inputs[i]->dtype;
      if (inputs[i]->shape != last->shape || is_computable(own) != is_computable(last->dtype) ||
          is_complex(own) != is_complex(last->dtype)) {
        fail<MismatchError>("{} is {} in {}, but {} in {}", quote(name),
                            form_of(StoredTensor(inputs[i])), printable(sources_[i].path),
                            form_of(StoredTensor(last)), printable(sources_.back().path));
      }
      if (!is_computable(own)) {
        if (inputs[i] != last) equalities.push_back({inputs[i], last, complaint(name, own, i)});
        continue;
      }
      dtype = common_dtype(dtype, own);
      // Nothing of it may get through, not even a NaN.
      if (sources_[i].weight == 0) continue;
      sum.inputs.push_back(inputs[i]);
      kernel.weights.push_back(sources_[i].weight);
      kernel.divisor += sources_[i].weight;
    }
    return mean = sum.inputs.empty() ? last : make_computed_entry(sum, dtype, last->role);
  }

  std::vector<Equality> equalities;

 private:
  static DType common_dtype(DType a, DType b) {
    if (cast_is_exact(a, b)) return b;
    return cast_is_exact(b, a) ? a : is_complex(a) ? DType::complex64 : DType::float32;
  }

  std::string complaint(const std::string& name, DType dtype, std::size_t source) const {
    return fmt::format(
        "{} is {}, which is not averaged, and differs between {} and {}. Cast it to a "
        "floating-point dtype of 16 bits or more, or drop it, with a policy",
        quote(name), to_string(dtype), printable(sources_[source].path),
        printable(sources_.back().path));
  }

  const std::vector<WeightedSource>& sources_;
  // So that names which are tied in all sources stay tied.
  std::map<std::vector<EntryPtr>, EntryPtr> means_;
};

}  // namespace

Catalog mean_catalog(std::vector<WeightedSource> sources, bool matches_wrappers) {
  WeightedSource& last = sources.back();
  const std::vector<NamedEntry> wanted = shared_tensors(last);
  std::vector<std::vector<EntryPtr>> inputs(wanted.size());
  for (WeightedSource& source : std::span(sources).first(sources.size() - 1)) {
    const std::vector<EntryPtr> paired =
        pair_tensors(wanted, shared_tensors(source), matches_wrappers, last.path, source.path);
    for (std::size_t i = 0; i < wanted.size(); ++i) inputs[i].push_back(paired[i]);
  }
  for (std::size_t i = 0; i < wanted.size(); ++i) inputs[i].push_back(wanted[i].entry);
  require_equal_arrays(sources);
  const auto has_mean = [](const NamedEntry& tensor) { return is_computable(tensor.entry->dtype); };
  if (std::ranges::none_of(wanted, has_mean))
    fail<MismatchError>("{}: has no floating-point weights to average", printable(last.path));

  Catalog mean = std::move(last.catalog);
  Averager averager(sources);
  std::vector<std::string> others;
  auto next = inputs.begin();
  walk_shared(mean.root, others, [&](const std::string& name, Value& node) {
    node = StoredTensor(averager.mean_of(name, *next++));
  });
  mean.equalities = std::move(averager.equalities);
  const auto is_factor = [](const NamedEntry& one) {
    return one.name.find(".lora_") != one.name.npos;
  };
  if (std::ranges::any_of(wanted, is_factor)) {
    mean.warnings.emplace_back(
        "LoRA's A and B are averaged apart, which does not give the mean of the updates; for that, "
        "merge each adapter first");
  }
  if (!others.empty()) {
    mean.warnings.push_back(fmt::format("not averaged, but taken from {}: {}", printable(last.path),
                                        fmt::join(summarise_names(others, 3), "; ")));
  }
  return mean;
}

}  // namespace shardwright
