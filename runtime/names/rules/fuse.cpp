// Rules that make one tensor of a few, or the reverse: concat, split and join.
#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "formats/common/ranks/unjoined.h"
#include "runtime/names/rules/each_tensor.h"
#include "shard/any_tensor.h"
#include "shard/fail.h"
#include "shard/geometry.h"

namespace shardwright {
namespace {

// How several tensors lie in one along `dim`. The dimension has `groups` equal runs, and each run
// holds a share of every tensor, in the proportions `parts`. With 2 groups, a fused q, k and v are
// laid out as q0 k0 v0 q1 k1 v1.
struct Fusion {
  // Dimension `d` as two: the group, and the index within it.
  EntryPtr by_group(const EntryPtr& entry, std::size_t d) const {
    if (entry->shape[d] % groups != 0)
      fail<UsageError>("dim {} of {} is not {} equal groups", d, to_string(entry->shape), groups);
    return views::reshape(entry,
                          views::replacing(entry->shape, d, {groups, entry->shape[d] / groups}));
  }
  // The reverse of by_group().
  static EntryPtr ungrouped(const EntryPtr& entry, std::size_t d) {
    const std::int64_t size = entry->shape[d] * entry->shape[d + 1];
    return views::reshape(entry,
                          views::replacing(views::replacing(entry->shape, d + 1, {}), d, {size}));
  }

  Entries split(const Entries& inputs) const {
    const std::size_t d = views::dimension(dim, inputs[0]->shape);
    const EntryPtr whole = by_group(inputs[0], d);
    const std::int64_t total = std::accumulate(parts.begin(), parts.end(), std::int64_t{0});
    if (whole->shape[d + 1] % total != 0) {
      fail<UsageError>("dim {} of {} cannot be divided in the proportions {}{}", d,
                       to_string(inputs[0]->shape), to_string(parts),
                       groups > 1 ? fmt::format(" within each of {} groups", groups) : "");
    }
    Entries outputs;
    std::int64_t start = 0;
    for (const std::int64_t part : parts) {
      const std::int64_t size = whole->shape[d + 1] / total * part;
      outputs.push_back(
          ungrouped(views::narrow(whole, d + 1, std::exchange(start, start + size), size), d));
    }
    return outputs;
  }

  Entries concat(const Entries& inputs) const {
    const std::size_t d = views::dimension(dim, inputs[0]->shape);
    Entries outputs{views::concat(inputs, d)};
    if (groups > 1) {
      Entries grouped;
      for (const EntryPtr& input : inputs) grouped.push_back(by_group(input, d));
      outputs = {ungrouped(views::concat(grouped, d + 1), d)};
    }
    // Proportions that are wrong would go unnoticed until the way back.
    const auto shape = [](const EntryPtr& entry) { return entry->shape; };
    if (!parts.empty() && !std::ranges::equal(split(outputs), inputs, {}, shape, shape))
      fail<UsageError>("the parts are not in the proportions {}", to_string(parts));
    return outputs;
  }

  std::int64_t dim = 0;
  std::int64_t groups = 1;
  Shape parts;
};

// A Fusion as the policy states it, before the checkpoint's numbers are known.
struct FusionSettings {
  explicit FusionSettings(const Setting& argument)
      : dim(Expression::find(argument, "dim")), groups(Expression::find(argument, "groups")) {
    if (const Setting* given = argument.find("parts")) parts = Expression::list(*given);
  }

  Fusion evaluate(Numbers& numbers) const {
    Fusion fusion{numbers(dim, 0), groups ? numbers.positive(*groups) : 1};
    std::int64_t common = 0;
    for (const Expression& part : parts)
      common = std::gcd(common, fusion.parts.emplace_back(numbers.positive(part)));
    for (std::int64_t& part : fusion.parts) part /= common;
    return fusion;
  }

  std::optional<Expression> dim;
  std::optional<Expression> groups;
  std::vector<Expression> parts;
};

std::span<const Setting> list_of_parts(const Setting& list, const FusionSettings& settings) {
  if (list.kind != Setting::Kind::list || list.children.size() < 2)
    list.expected("a list of at least two patterns");
  if (!settings.parts.empty() && settings.parts.size() != list.children.size())
    list.reject(fmt::format("there are {} patterns, but {} parts", list.children.size(),
                            settings.parts.size()));
  return list.children;
}

RulePtr concatenating(const Setting& from, const Setting& to, const FusionSettings& settings) {
  std::vector<std::pair<Pattern, NameTemplate>> inputs;
  for (const Setting& item : list_of_parts(from, settings))
    inputs.emplace_back(Pattern(item), NameTemplate(to, Pattern(item)));
  return layout_rule_from([=](Scope& scope) {
    std::map<std::string, Leaves> by_output;
    for (Leaf* leaf : scope.leaves()) {
      for (std::size_t i = 0; i < inputs.size(); ++i) {
        const auto captures = inputs[i].first.capture(scope.name(*leaf));
        if (!captures) continue;
        const std::string output = inputs[i].second.fill(*captures);
        Leaf*& place = by_output.try_emplace(output, inputs.size()).first->second[i];
        if (place != nullptr)
          scope.reject(fmt::format("{} and {} would be the same part of {}", quote(place->name),
                                   quote(leaf->name), quote(output)));
        place = leaf;
        break;
      }
    }
    if (by_output.empty()) return scope.matched_nothing(inputs[0].first.text(), {}, "tensor");
    const auto make = std::bind_front(&Fusion::concat, settings.evaluate(scope.numbers));
    for (auto& [output, leaves] : by_output) {
      if (const auto lacking = std::ranges::find(leaves, nullptr); lacking != leaves.end()) {
        scope.reject(fmt::format("{} has no part that matches {}", quote(output),
                                 quote(inputs[lacking - leaves.begin()].first.text())));
      }
      scope.derive({std::move(leaves), {output}, make, make});
    }
  });
}

RulePtr splitting(const Setting& from, const Setting& to, const FusionSettings& settings) {
  const Pattern pattern(from);
  std::vector<NameTemplate> outputs;
  for (const Setting& item : list_of_parts(to, settings)) outputs.emplace_back(item, pattern);
  return layout_rule_from([=, patterns = PatternList::required(from)](Scope& scope) {
    for (Leaf* leaf : scope.matching(patterns, "tensor")) {
      Fusion fusion = settings.evaluate(scope.numbers);
      fusion.parts.resize(outputs.size(), 1);
      const auto make = std::bind_front(&Fusion::split, fusion);
      std::vector<std::string> names;
      for (const NameTemplate& output : outputs)
        names.push_back(output.fill(pattern.capture(scope.name(*leaf)).value()));
      scope.derive({{leaf}, std::move(names), make, make});
    }
  });
}

struct JoinItem {
  PatternList patterns;
  FusionSettings settings;
};

// Each rank holds its share of every part. So the ranks' tensors side by side are a fused tensor
// with a group for each rank, which is split into whole parts and joined again.
EntryPtr join_ranks(const Entries& ranks, Fusion fusion) {
  const std::size_t d = views::dimension(fusion.dim, ranks[0]->shape);
  const EntryPtr whole = views::concat(ranks, d);
  if (fusion.parts.empty()) return whole;
  if (!std::ranges::all_of(ranks,
                           [&](const EntryPtr& part) { return part->shape == ranks[0]->shape; }))
    fail<UsageError>("the ranks' shares have different shapes");
  fusion.groups = std::ssize(ranks);
  return views::concat(fusion.split({whole}), d);
}

Derivation::Make joining(const JoinItem& item, const std::string& name, Scope& scope) {
  return [&item, name, &scope](const Entries& inputs) {
    const auto* unjoined = dynamic_cast<const Unjoined*>(inputs[0].get());
    if (unjoined == nullptr)
      fail<UsageError>("it is not in parts; `join` must be the first rule to touch it");
    const Entries& ranks = unjoined->parts;
    if (item.settings.dim) return Entries{join_ranks(ranks, item.settings.evaluate(scope.numbers))};
    for (std::size_t rank = 1; rank < ranks.size(); ++rank) {
      scope.require_equal(
          ranks[0], ranks[rank],
          fmt::format("ranks 0 and {} differ in {} or its optimizer state, so they are no replicas",
                      rank, quote(name)));
    }
    return Entries{ranks[0]};
  };
}

}  // namespace

// concat: {from: [PATTERN...], to: NAME, dim: N, groups: N, parts: [N...]}
RulePtr parse_concat(const Setting& argument, bool backwards) {
  argument.allow_keys({"from", "to", "dim", "groups", "parts"});
  if (!backwards)
    return concatenating(argument.at("from"), argument.at("to"), FusionSettings(argument));
  needs_to_run_backwards(argument, "parts");
  return splitting(argument.at("to"), argument.at("from"), FusionSettings(argument));
}

// split: {from: PATTERN, to: [NAME...], dim: N, groups: N, parts: [N...]}
RulePtr parse_split(const Setting& argument, bool backwards) {
  argument.allow_keys({"from", "to", "dim", "groups", "parts"});
  return backwards ? concatenating(argument.at("to"), argument.at("from"), FusionSettings(argument))
                   : splitting(argument.at("from"), argument.at("to"), FusionSettings(argument));
}

// join: [{match: PATTERNS, dim: N, parts: [N...]} or {match: PATTERNS, replicate: true}, ...]
//
// It joins the tensors of per-rank files that do not say how they were split. Its inverse changes
// no tensor, since PolicyRules turns the items into the `shard` of the reversed policy.
RulePtr parse_join(const Setting& argument, bool backwards) {
  std::vector<JoinItem> items;
  for (const Setting& item : argument.one_or_more()) {
    item.allow_keys({"match", "dim", "parts", "replicate"});
    items.push_back({PatternList::required(item.at("match")), FusionSettings(item)});
  }
  if (backwards) return rule_from([](Scope&) {});
  return layout_rule_from([items](Scope& scope) {
    for (Leaf* leaf : scope.leaves()) {
      if (dynamic_cast<const Unjoined*>(entry_of(*leaf->value).get()) == nullptr) continue;
      const auto item = std::ranges::find_if(
          items, [&](const JoinItem& one) { return one.patterns.matches(scope.name(*leaf)); });
      if (item == items.end()) continue;
      const Derivation::Make make = joining(*item, leaf->name, scope);
      scope.derive({{leaf}, {std::string(scope.name(*leaf))}, make, make});
    }
  });
}

}  // namespace shardwright
