#include "runtime/names/rules/rule.h"

#include <algorithm>
#include <unordered_set>

#include "runtime/names/advice/name_groups.h"
#include "runtime/names/advice/nearest.h"
#include "runtime/names/rewrite/optimizer_state.h"
#include "runtime/names/scales/scaled_weights.h"
#include "shard/fail.h"
#include "shard/show.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

constexpr std::size_t kListedGroups = 10;
constexpr std::size_t kNearestNames = 3;
constexpr std::size_t kPatternWidth = 200;

std::vector<std::string_view> names_below(const Leaves& leaves, std::string_view under) {
  std::vector<std::string_view> names;
  names.reserve(leaves.size());
  for (const Leaf* leaf : leaves) names.push_back(relative_name(leaf->name, under));
  return names;
}

// What a user who expected `pattern` to match should see.
std::string explain_names(std::string_view pattern, const Leaves& leaves, std::string_view under) {
  const std::vector<std::string_view> names = names_below(leaves, under);
  const auto is_inside = [&](std::string_view name) { return is_below(name, pattern); };
  if (std::any_of(names.begin(), names.end(), is_inside)) {
    return fmt::format("A pattern matches whole names; for all in that subtree, write \"{}.*\".",
                       show_name(pattern));
  }
  const auto nearest = nearest_to_pattern(pattern, names, kNearestNames);
  if (nearest.empty()) return "The names at this point are:" + list_names(leaves, under);
  std::string text = "The nearest names at this point are:";
  for (const std::size_t i : nearest) text += "\n  " + show_name(names[i]);
  return text;
}

}  // namespace

std::string list_names(const Leaves& leaves, std::string_view under) {
  if (leaves.empty()) return "\n  (none)";
  std::string text;
  for (const NameGroup& group : group_names(names_below(leaves, under), kListedGroups)) {
    text += "\n  " + group.label;
  }
  return text;
}

Scope::Scope(FlatTree& tree, const Leaves& leaves, const RuleOptions& options, Catalog& catalog,
             Numbers& numbers)
    : numbers(numbers), tree_(tree), options_(options), catalog_(catalog) {
  for (Leaf* leaf : leaves) {
    if (is_below(leaf->name, options.under)) leaves_.push_back(leaf);
  }
}

std::string_view Scope::name(const Leaf& leaf) const { return relative_name(leaf.name, under()); }

std::string Scope::label(const std::string& place) const {
  return fmt::format("{} ({})", place.empty() ? options_.place : place, options_.name);
}

void Scope::reject(std::string_view why, const std::string& place) const {
  fail<PolicyError>("{}: {}", label(place), why);
}

void Scope::rename(Leaf& leaf, std::string_view new_name, const std::string& place) {
  if (new_name == name(leaf)) return;
  if (new_name.empty()) reject(quote(leaf.name) + " would be left with no name", place);
  leaf.new_name = join_name(under(), new_name);
  leaf.rule = lasting_label(place);
}

// A label that lives as long as the scope, so that leaves can point to it.
const std::string* Scope::lasting_label(const std::string& place) {
  std::string& rule = labels_[place];
  if (rule.empty()) rule = label(place);
  return &rule;
}

void Scope::add_alias(Leaf& leaf, std::string_view name) {
  if (name.empty()) reject(quote(leaf.name) + " would get an empty name");
  leaf.siblings.emplace_back(join_name(under(), name), *leaf.value);
  leaf.rule = lasting_label("");
}

void Scope::compute(Leaf& leaf, EntryPtr entry, std::vector<std::string> other_sources) {
  *leaf.value = StoredTensor(std::move(entry));
  leaf.other_sources = std::move(other_sources);
  leaf.rule = lasting_label("");
}

void Scope::derive(Derivation derivation) {
  for (std::string& name : derivation.outputs) {
    if (name.empty()) reject(quote(derivation.inputs[0]->name) + " would be left with no name");
    name = join_name(under(), name);
  }
  derivations_.push_back(std::move(derivation));
}

void Scope::require_equal(EntryPtr first, EntryPtr second, std::string_view complaint) {
  catalog_.equalities.push_back(
      {std::move(first), std::move(second), fmt::format("{}: {}", label(""), complaint)});
}

void Scope::forget_scales(const Leaves& leaves) {
  std::unordered_set<std::string> names;
  for (const Leaf* leaf : leaves) {
    for (std::string& name : names_in_file(leaf->name, catalog_)) names.insert(std::move(name));
  }
  std::erase_if(catalog_.scaled_weights,
                [&](const auto& pair) { return names.contains(pair.first); });
}

void Scope::matched_nothing(std::string_view pattern, const std::string& place,
                            std::string_view kind) const {
  if (options_.optional) return;
  const std::string way_on =
      advice().empty() ? "If the rule need not match, give it `optional: true`." : advice();
  if (leaves_.empty() && !under().empty()) {
    Leaves all;
    for (Leaf& leaf : tree_.leaves) all.push_back(&leaf);
    reject(fmt::format("there is nothing under {}. The names at this point are:{}\n{}",
                       quote(under()), list_names(all, ""), way_on));
  }
  reject(fmt::format("\"{}\" matches no {}{}. {}\n{}", show_text(pattern, kPatternWidth), kind,
                     under().empty() ? "" : " under " + quote(under()),
                     explain_names(pattern, leaves_, under()), way_on),
         place);
}

Leaves Scope::matching(const PatternList& patterns, std::string_view kind,
                       bool (*eligible)(const Value&)) const {
  Leaves found;
  std::vector<bool> used(patterns.patterns().size());
  for (Leaf* leaf : leaves_) {
    if (eligible != nullptr && !eligible(*leaf->value)) continue;
    if (const auto first = patterns.find(name(*leaf))) {
      used[*first] = true;
      found.push_back(leaf);
    }
  }
  for (std::size_t i = 0; i < used.size() && !options_.optional; ++i) {
    const Pattern& pattern = patterns.patterns()[i];
    const auto matches = [&](const Leaf* leaf) { return pattern.matches(name(*leaf)); };
    if (used[i] || std::any_of(found.begin(), found.end(), matches)) continue;
    matched_nothing(pattern.text(), pattern.place(), kind);
  }
  return found;
}

RulePtr rule_from(std::function<void(Scope&)> apply) {
  return std::make_shared<Rule>(Rule{std::move(apply)});
}

RulePtr layout_rule_from(std::function<void(Scope&)> apply) {
  return std::make_shared<Rule>(Rule{std::move(apply), true});
}

void needs_to_run_backwards(const Setting& argument, std::string_view key) {
  if (argument.find(key) == nullptr)
    argument.reject(
        fmt::format("the inverse of {} needs its key {}", quote(argument.key), quote(key)));
}

void apply_rule(const Rule& rule, const RuleOptions& options, Catalog& catalog, Numbers& numbers) {
  FlatTree tree(catalog.root);
  const BlockScales scales = find_block_scales(tree);
  std::optional<LayoutFollower> follower;
  Leaves leaves;
  if (rule.changes_layout) {
    // A layout rule sees neither optimizer state nor block scales, since those follow their
    // weights.
    std::unordered_set<const Leaf*> hidden;
    for (const auto& [weight, scale] : scales) hidden.insert(scale);
    leaves = follower.emplace(tree).tensors();
    std::erase_if(leaves, [&](const Leaf* leaf) { return hidden.contains(leaf); });
  } else {
    for (Leaf& leaf : tree.leaves) leaves.push_back(&leaf);
  }
  Scope scope(tree, leaves, options, catalog, numbers);
  rule.apply(scope);
  const std::string label = scope.label("");
  if (follower) {
    follower->follow(scope.derivations(), label, catalog);
    mark_derivations(scope.derivations(), scales, label);
  } else {
    follow_with_scales(scales);
    follow_parameters(tree, catalog, label);
  }
  rebuild(tree, catalog);
  if (follower) follower->install(catalog);
}

}  // namespace shardwright
