#include "runtime/policy/policy_rules.h"

#include "shard/fail.h"
#include "shard/geometry.h"

namespace shardwright {

PolicyRules::PolicyRules(const Setting& document) {
  if (document.kind == Setting::Kind::nothing) return;
  if (document.kind == Setting::Kind::list) {
    document.reject("a policy is a mapping; a list of rules goes under `rules:`");
  }
  document.allow_keys({"select", "rules", "shard", "wrappers", "resize", "missing", "unexpected",
                       "keep", "per_rank"});
  if (const Setting* select = document.find("select")) {
    set_select(select->name(), select->place() + " (select)");
  }
  if (const Setting* rules = document.find("rules")) {
    for (const Setting& item : rules->items()) steps_.push_back(Step::parse(item));
  }
  if (const Setting* shard = document.find("shard")) {
    for (const Setting& item : shard->items()) add_placement(item);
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

void PolicyRules::add_placement(const Setting& item) {
  item.allow_keys({"match", "dim", "replicate"});
  const Setting* dim = item.find("dim");
  const Setting* replicate = item.find("replicate");
  if ((replicate != nullptr && replicate->flag()) == (dim != nullptr)) {
    item.reject("an item of \"shard\" needs either `dim: N` or `replicate: true`");
  }
  const Setting& match = item.at("match");
  if (match.one_or_more().empty()) match.expected("at least one pattern");
  for (const Setting& pattern : match.one_or_more()) {
    shard_patterns_.add(Pattern(pattern));
    placements_.push_back(dim != nullptr ? Placement(Shard{dim->integer()}) : Replicate{});
  }
}

void PolicyRules::set_select(std::string subtree, std::string label) {
  select_ = std::move(subtree);
  select_label_ = std::move(label);
}

Catalog PolicyRules::apply(Catalog catalog) const {
  if (!select_.empty()) select_subtree(catalog, select_, select_label_);
  for (const Step& step : steps_) step.apply(catalog);
  return catalog;
}

Placement PolicyRules::placement(std::string_view name, const Shape& shape) const {
  if (shape.empty()) return Replicate{};
  const auto found = shard_patterns_.find(name);
  if (!found) return Shard{0};
  const auto* shard = std::get_if<Shard>(&placements_[*found]);
  if (shard == nullptr) return Replicate{};
  const int dims = static_cast<int>(shape.size());
  if (shard->dim < -dims || shard->dim >= dims) {
    fail<PolicyError>("{} (shard): {} has the shape {}, and so no dim {}",
                      shard_patterns_.patterns()[*found].place(), quote(name), to_string(shape),
                      shard->dim);
  }
  return Shard{(shard->dim + dims) % dims};
}

}  // namespace shardwright
