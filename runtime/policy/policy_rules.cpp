#include "runtime/policy/policy_rules.h"

#include <algorithm>

#include "shard/fail.h"

namespace shardwright {

PolicyRules::PolicyRules(const Setting& document, const Open& open) {
  if (document.kind == Setting::Kind::nothing) return;
  if (document.kind == Setting::Kind::list) {
    document.reject("a policy is a mapping; a list of rules goes under `rules:`");
  }
  std::vector<std::string_view> keys{"wrappers",   "resize", "missing",
                                     "unexpected", "keep",   "per_rank"};
  for (const std::string_view key : keys) {
    if (const Setting* own = document.find(key)) own_key_place_ = own->place();
  }
  keys.insert(keys.begin(), {"select", "let", "rules", "mesh", "shard"});
  document.allow_keys(keys);
  if (const Setting* select = document.find("select")) {
    set_select(select->name(), select->place() + " (select)");
  }
  if (const Setting* let = document.find("let")) {
    if (let->kind != Setting::Kind::mapping && let->kind != Setting::Kind::nothing)
      let->expected("numbers by name");
    for (const Setting& item : let->children) definitions_.emplace(item.key, Expression(item));
  }
  if (const Setting* mesh = document.find("mesh")) shards_.set_mesh(*mesh);
  if (const Setting* shard = document.find("shard")) {
    for (const Setting& item : shard->items()) {
      item.allow_keys({"match", "dim", "replicate", "parts", "heads"});
      shards_.add(item);
    }
  }
  if (const Setting* rules = document.find("rules")) {
    for (const Setting& item : rules->items()) {
      const Setting* name = item.find("include");
      name != nullptr ? include(item, open(*name)) : add_step(item);
    }
    // Each wraps tensors in a few more views, which are read by recursion.
    constexpr int kMostLayoutRules = 500;
    const auto wraps = [](const Step& step) {
      return (step.forward && step.forward->changes_layout) ||
             (step.backward && step.backward->changes_layout);
    };
    if (std::ranges::count_if(steps_, wraps) > kMostLayoutRules)
      rules->reject(fmt::format("a policy may have at most {} layout rules", kMostLayoutRules));
  }
  if (const Setting* wrappers = document.find("wrappers")) {
    matches_wrappers_ = wrappers->one_of({"auto", "exact"}) == 0;
  }
  if (const Setting* resize = document.find("resize")) resize_ = PatternList(*resize);
  if (const Setting* keep = document.find("keep")) keep_ = PatternList(*keep);
  if (const Setting* per_rank = document.find("per_rank"))
    keeps_per_rank_ = per_rank->one_of({"error", "keep"}) == 1;
  if (const Setting* missing = document.find("missing")) missing_ = Tolerance::parse(*missing);
  if (const Setting* other = document.find("unexpected")) unexpected_ = Tolerance::parse(*other);
}

PolicyRules::Tolerance PolicyRules::Tolerance::parse(const Setting& setting) {
  if (setting.kind == Setting::Kind::list) return {Severity::error, PatternList(setting)};
  if (setting.scalar == "error") return {Severity::error};
  if (setting.scalar == "warn") return {Severity::warn};
  if (setting.scalar == "ignore") return {Severity::ignore};
  setting.expected("error, warn, ignore or a list of patterns in [ ]");
}

void PolicyRules::add_step(const Setting& item) {
  steps_.push_back(Step::parse(item));
  if (const Setting* join = item.find("join")) {
    ShardRules undone;
    for (const Setting& one : join->one_or_more()) undone.add(one);
    shards_backwards_.append(undone, steps_.back().options.under);
  }
}

void PolicyRules::include(const Setting& item, PolicyRules other) {
  item.allow_keys({"include", "reverse", "under", "optional", "only"});
  if (const Setting* reverse = item.find("reverse"); reverse != nullptr && reverse->flag())
    other = other.reversed();
  if (!other.own_key_place_.empty())
    item.reject(fmt::format("the key at {} cannot be included; put it in this policy",
                            other.own_key_place_));
  if (!other.select_.empty()) {
    if (!select_.empty() || !steps_.empty() || item.children.size() > 1)
      item.reject(
          "a policy with `select` can be included only first, with no options, and not after "
          "another `select`");
    set_select(other.select_, other.select_label_);
  }
  // Steps for the way back are listed last to first.
  if (const Setting* only = item.find("only"); only != nullptr && only->scalar == "reverse")
    std::ranges::reverse(other.steps_);
  for (const Step& step : other.steps_) steps_.emplace_back(step).confine(item);
  definitions_.merge(other.definitions_);
  const Setting* under = item.find("under");
  shards_.append(other.shards_, under != nullptr ? under->name() : "");
  shards_backwards_.append(other.shards_backwards_, under != nullptr ? under->name() : "");
}

PolicyRules PolicyRules::reversed() const {
  if (!select_.empty())
    fail<PolicyError>("the policy cannot run backwards: {} loses something, and has no inverse",
                      select_label_);
  PolicyRules inverse = *this;
  for (Step& step : inverse.steps_) step = step.reversed();
  std::ranges::reverse(inverse.steps_);
  std::swap(inverse.shards_, inverse.shards_backwards_);
  return inverse;
}

void PolicyRules::set_number(const std::string& name, std::int64_t value) {
  definitions_.insert_or_assign(
      name, Expression({Setting::Kind::scalar, "--set", 1, name, std::to_string(value)}));
}

void PolicyRules::set_select(std::string subtree, std::string label) {
  select_ = std::move(subtree);
  select_label_ = std::move(label);
}

Catalog PolicyRules::apply(Catalog catalog) const {
  if (!select_.empty()) select_subtree(catalog, select_, select_label_);
  Numbers numbers = numbers_for(catalog.surroundings);
  for (const Step& step : steps_) step.apply(catalog, numbers);
  return catalog;
}

}  // namespace shardwright
