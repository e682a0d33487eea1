#include "runtime/names/policy/policy_rules.h"

#include <algorithm>
#include <iterator>
#include <sstream>

#include "runtime/names/match/wrappers.h"
#include "runtime/names/scales/scaled_weights.h"
#include "shard/caller.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {

namespace {

// Appends the definitions under a mapping's `let`, if it has one.
Lets with_let(Lets lets, const Setting& mapping) {
  const Setting* let = mapping.find("let");
  if (let == nullptr) return lets;
  if (let->kind != Setting::Kind::mapping && let->kind != Setting::Kind::nothing)
    let->expected("numbers by name");
  Definitions definitions;
  for (const Setting& item : let->children) definitions.emplace(item.key, Expression(item));
  lets.push_back(std::make_shared<const Definitions>(std::move(definitions)));
  return lets;
}

void add_words(const Setting& setting, std::set<std::string>& words) {
  std::string text = setting.scalar;
  std::ranges::replace_if(
      text, [](char c) { return std::string_view("+-*/()").find(c) != std::string_view::npos; },
      ' ');
  std::istringstream stream(text);
  words.insert(std::istream_iterator<std::string>(stream), {});
  for (const Setting& child : setting.children) add_words(child, words);
}

// The key under which a training snapshot has its model, or empty.
std::string key_of_model(const Value& root) {
  for (const char* key : {"model", "state_dict", "model_state_dict", "module"}) {
    const Value* part = root.is<Dict>() ? root.as<Dict>().find(key) : nullptr;
    if (part != nullptr && !is_tensor(*part) && contains_tensor(*part)) return key;
  }
  return {};
}

std::string advice_for(const Step& step, const std::string& model_key, bool has_inverse) {
  if (!model_key.empty() && step.options.under.empty()) {
    return fmt::format(
        "The policy {} is for a model's weights, which this checkpoint has under {}. Pick them "
        "with {}{}.",
        step.shipped, quote(model_key),
        for_caller({"--select ", "the policy's select: ", "the policy's select: "}), model_key);
  }
  return fmt::format(
      "The policy {} is for other tensors than these. Check that it is the one for this kind of "
      "model{}.",
      step.shipped,
      !has_inverse ? ""
                   : fmt::format(", and that it runs in the right direction, which {} turns",
                                 for_caller({"--reverse", "`reverse` in an include",
                                             "Policy::reversed()"})));
}

}  // namespace

PolicyRules::PolicyRules(const Setting& document, const Open& open, ReadConfig read_config)
    : read_config_(read_config) {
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
    set_select(select->scalar == "." ? "" : select->name(), select->place() + " (select)");
  }
  lets_ = with_let({}, document);
  add_words(document, words_);
  if (const Setting* mesh = document.find("mesh")) shards_.set_mesh(*mesh);
  if (const Setting* shard = document.find("shard")) {
    for (const Setting& item : shard->items()) {
      item.allow_keys({"match", "dim", "replicate", "parts", "heads"});
      shards_.add(item, lets_);
    }
  }
  if (const Setting* rules = document.find("rules")) {
    for (const Setting& item : rules->items()) {
      const Setting* name = item.find("include");
      name != nullptr ? include(item, open(*name)) : add_step(item);
    }
    // Each layout rule wraps tensors in a few more views, and reading one recurses through them
    // all.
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
  steps_.emplace_back(Step::parse(item)).lets = lets_;
  if (const Setting* join = item.find("join")) {
    ShardRules undone;
    for (const Setting& one : join->one_or_more()) undone.add(one, lets_);
    shards_backwards_.append(undone, steps_.back().options.under, {});
  }
}

void PolicyRules::include(const Setting& item, PolicyRules other) {
  item.allow_keys({"include", "let", "reverse", "under", "optional", "only"});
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
  // Reversing the policy will reverse these steps too, and they must then run as they are written.
  if (const Setting* only = item.find("only"); only != nullptr && only->scalar == "reverse")
    std::ranges::reverse(other.steps_);
  Lets outer = with_let({}, item);
  outer.insert(outer.end(), lets_.begin(), lets_.end());
  for (Step& step : other.steps_) {
    step.take_options(item);
    step.lets.insert(step.lets.begin(), outer.begin(), outer.end());
    steps_.push_back(std::move(step));
  }
  words_.merge(other.words_);
  const Setting* under = item.find("under");
  shards_.append(other.shards_, under != nullptr ? under->name() : "", outer);
  shards_backwards_.append(other.shards_backwards_, under != nullptr ? under->name() : "", outer);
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

void PolicyRules::append(const PolicyRules& later) {
  if (!later.select_.empty())
    fail<PolicyError>("{}: only the first of two policies can select", later.select_label_);
  steps_.insert(steps_.end(), later.steps_.begin(), later.steps_.end());
  words_.insert(later.words_.begin(), later.words_.end());
  for (const Pattern& pattern : later.missing_.ignored.patterns()) missing_.ignored.add(pattern);
  for (const Pattern& pattern : later.unexpected_.ignored.patterns())
    unexpected_.ignored.add(pattern);
}

bool PolicyRules::keeps(std::string_view name) const {
  if (!keeps_anything()) return false;
  const auto covers = [&](std::string_view path) {
    for (std::size_t dot = path.find('.'); dot != path.npos; dot = path.find('.', dot + 1)) {
      if (keep_.matches(path.substr(0, dot))) return true;
    }
    return keep_.matches(path);
  };
  return covers(name) || (matches_wrappers_ && covers(without_wrappers(name)));
}

void PolicyRules::set_number(const std::string& name, std::int64_t value) {
  if (!words_.contains(name)) {
    fail<PolicyError>(
        "the policy uses no number named {}; {:.200}", quote(name),
        words_.empty() ? "it has none" : suggest(name, {words_.begin(), words_.end()}));
  }
  set_[name] = value;
}

void PolicyRules::set_shipped(const std::string& name) {
  for (Step& step : steps_) step.shipped = name;
}

void PolicyRules::set_select(std::string subtree, std::string label) {
  select_ = std::move(subtree);
  select_label_ = std::move(label);
}

Catalog PolicyRules::apply(Catalog catalog, const std::string& assets,
                           const std::function<void(Catalog&)>& before_changes) const {
  // Scales are found first, while they still have the names by which they can be recognised.
  // An earlier policy may have found them already.
  if (catalog.scaled_weights.empty()) catalog.scaled_weights = find_scaled_weights(catalog.root);
  const bool moves_scaled = !catalog.scaled_weights.empty() && !steps_.empty();
  std::vector<NamedEntry> before;
  if (moves_scaled) before = stored_tensors(catalog.root);
  if (!select_.empty()) select_subtree(catalog, select_, select_label_);
  Numbers numbers = numbers_for(catalog.surroundings, assets);
  const std::string model_key = key_of_model(catalog.root);
  const bool has_inverse =
      std::ranges::all_of(steps_, [](const Step& step) { return step.irreversible.empty(); });
  bool has_changes = false;
  for (const Step& step : steps_) {
    if (!step.forward) continue;
    if (!has_changes && step.effect == Effect::may_change) {
      has_changes = true;
      if (before_changes) before_changes(catalog);
    }
    numbers.enter(step.lets);
    RuleOptions options = step.options;
    if (!step.shipped.empty()) options.advice = advice_for(step, model_key, has_inverse);
    apply_rule(*step.forward, options, catalog, numbers);
  }
  if (moves_scaled) require_scales_in_step(catalog, before);
  return catalog;
}

}  // namespace shardwright
