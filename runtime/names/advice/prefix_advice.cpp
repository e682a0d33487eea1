#include "runtime/names/advice/prefix_advice.h"

#include <algorithm>
#include <unordered_set>

#include "runtime/names/match/wrappers.h"
#include "shard/caller.h"
#include "shard/fail.h"
#include "shard/show.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

// How many leading components of the missing names may be the ones that differ.
constexpr std::size_t kDeepestPrefix = 4;

// A place in the checkpoint that has all the names looked for.
struct Place {
  std::string prefix;
  std::string_view example;  ///< One whole name there.
};

// The shortest start of `name` that is `bare_prefix` once wrappers are removed.
std::string spelled_prefix(std::string_view name, std::string_view bare_prefix) {
  if (bare_prefix.empty()) return {};
  std::size_t left = components_of(bare_prefix).size();
  std::string prefix;
  for (const std::string_view component : components_of(name)) {
    prefix = join_name(prefix, component);
    if (!may_be_wrapper(component) && --left == 0) break;
  }
  return prefix;
}

// Names to search, with wrappers set aside.
class SearchSpace {
 public:
  explicit SearchSpace(const std::vector<DescribedName>& names) : names_(names) {
    bare_.reserve(names.size());
    for (const DescribedName& name : names) bare_.push_back(without_wrappers(name.name));
  }

  // The places that have each of `wanted`, once the prefix `from` is removed from it. Any name that
  // ends like the first of `wanted` gives a place to try. This takes linear time: trying a place
  // stops at the first name that it lacks, and no name is found for two places.
  std::vector<Place> places_of(const std::vector<std::string>& wanted, std::string_view from) {
    const std::string_view first = relative_name(wanted[0], from);
    std::vector<Place> places;
    std::unordered_set<std::string_view> tried;
    for (std::size_t i = 0; i < bare_.size(); ++i) {
      std::string_view prefix = bare_[i];
      if (prefix != first && !ends_in(prefix, first)) continue;
      prefix.remove_suffix(std::min(prefix.size(), first.size() + 1));
      if (index_.empty()) index_.insert(bare_.begin(), bare_.end());
      const auto is_there = [&](const std::string& name) {
        return index_.contains(join_name(prefix, relative_name(name, from)));
      };
      if (tried.insert(prefix).second && std::all_of(wanted.begin(), wanted.end(), is_there)) {
        places.push_back({spelled_prefix(names_[i].name, prefix), names_[i].name});
      }
    }
    return places;
  }

 private:
  const std::vector<DescribedName>& names_;
  std::vector<std::string> bare_;
  std::unordered_set<std::string_view> index_;
};

// Whether the tree has a dict of this name, as opposed to flat keys that start with it.
bool is_container(const Value& root, std::string_view wanted) {
  bool found = false;
  walk(root, [&](const std::string& name, const Value& node) {
    found = found || (name == wanted && node.is<Dict>());
    return is_under(wanted, name);
  });
  return found;
}

// Whether a place that has `wanted` of the names looked for holds little else.
bool is_whole_subtree(const Place& place, const std::vector<DescribedName>& saved,
                      std::size_t wanted) {
  const auto held = std::ranges::count_if(
      saved, [&](const DescribedName& name) { return is_below(name.name, place.prefix); });
  return static_cast<std::size_t>(held) < 2 * wanted;
}

// The name to `select` for a place. `select` comes before the rules, so this is its name in the
// file. Empty if a rule has changed more than the start of the names there.
std::string stored_prefix(const Place& place, const Catalog& catalog) {
  const Origin* origin = catalog.origin_of(std::string(place.example));
  if (origin == nullptr) return place.prefix;
  const std::string& stored = origin->stored_name;
  const std::string_view rest = relative_name(place.example, place.prefix);
  return ends_in(stored, rest) ? stored.substr(0, stored.size() - rest.size() - 1) : "";
}

// If the file has all the `wanted` names and rules have moved them away, the rule that moved the
// first. Otherwise null.
const std::string* rule_at_fault(const std::vector<std::string>& wanted, const Catalog& catalog) {
  const std::string* rule = nullptr;
  std::vector<std::string> stored;
  stored.reserve(catalog.origins.size());
  for (const auto& [name, origin] : catalog.origins) {
    stored.push_back(without_wrappers(origin.stored_name));
    if (stored.back() == wanted[0] && (rule == nullptr || origin.rule < *rule)) rule = &origin.rule;
  }
  if (rule == nullptr) return nullptr;
  const std::unordered_set<std::string_view> index(stored.begin(), stored.end());
  const auto was_moved = [&](const std::string& name) { return index.contains(name); };
  return std::all_of(wanted.begin(), wanted.end(), was_moved) ? rule : nullptr;
}

// The sentence that says where the missing names are.
std::string finding(const std::vector<Place>& places) {
  std::string text = fmt::format("The checkpoint has every missing name under \"{}\"",
                                 show_name(places[0].prefix));
  if (places.size() > 1) text += fmt::format(", and under \"{}\"", show_name(places[1].prefix));
  if (places.size() > 2) text += fmt::format(" and {} more", places.size() - 2);
  return text + '.';
}

std::vector<std::string> advise_to_strip(const std::vector<Place>& places, const Catalog& catalog) {
  const Place& place = places[0];
  if (place.prefix.empty()) {
    return {"The checkpoint has every missing name but for wrappers such as \"module\".",
            "They match under `wrappers: auto`, the default, where each has just one counterpart."};
  }
  const std::string select = stored_prefix(place, catalog);
  std::vector<std::string> lines{finding(places)};
  if (!select.empty()) {
    const std::string_view advice =
        for_caller({"To load only that, pass `--select {0}` or put `select: {0}` in a policy.",
                    R"(To load only that, pass policy={{"select": "{0}"}}.)",
                    "To load only that, put `select: {0}` in a policy."});
    lines.push_back(fmt::format(fmt::runtime(advice), show_name(select)));
  }
  if (select.empty() || !is_container(catalog.root, place.prefix)) {
    lines.push_back(
        fmt::format("To remove the prefix and keep the other names, add the rule "
                    "`strip_prefix: {}`.",
                    show_name(place.prefix)));
  }
  return lines;
}

std::vector<std::string> advise_to_rename(const Place& place, std::string_view wanted_prefix) {
  const std::string to = show_name(wanted_prefix);
  if (place.prefix.empty()) {
    return {fmt::format("The checkpoint has every missing name without the prefix \"{}\".", to),
            fmt::format("To add it, use the rule `add_prefix: {}`.", to)};
  }
  const std::string from = show_name(place.prefix);
  return {fmt::format("The checkpoint has every missing name with \"{}\" in place of \"{}\".", from,
                      to),
          fmt::format("If they are the same, add the rule `rename: {{from: \"{}.*\", to: "
                      "\"{}.*\"}}`.",
                      from, to)};
}

}  // namespace

std::vector<std::string> advise_on_prefix(const Mismatch& mismatch, const Catalog& catalog,
                                          const std::vector<DescribedName>& saved) {
  if (mismatch.missing.empty()) return {};
  std::vector<std::string> wanted;
  wanted.reserve(mismatch.missing.size());
  for (const DescribedName& name : mismatch.missing) wanted.push_back(without_wrappers(name.name));
  if (const std::string* rule = rule_at_fault(wanted, catalog)) {
    return {
        fmt::format("The file has every missing name until the policy changes it: see {}.", *rule)};
  }
  std::string_view common = parent_name(wanted[0]);
  for (const std::string& name : wanted) {
    while (!is_below(name, common)) common = parent_name(common);
  }

  // With no unexpected names, the counterparts may be among those that the load passed over. Then
  // most names in the space are already matched, and only whole subtrees are worth pointing at.
  const bool whole_subtrees = mismatch.unexpected.empty();
  SearchSpace space(whole_subtrees ? saved : mismatch.unexpected);
  const auto is_plausible = [&](const std::vector<Place>& places) {
    return !places.empty() &&
           (!whole_subtrees || is_whole_subtree(places[0], saved, wanted.size()));
  };
  if (const auto places = space.places_of(wanted, ""); is_plausible(places)) {
    return advise_to_strip(places, catalog);
  }
  if (common.empty()) return {};
  std::string prefix;
  std::vector<std::string_view> components = components_of(common);
  components.resize(std::min(components.size(), whole_subtrees ? 1 : kDeepestPrefix));
  for (const std::string_view component : components) {
    prefix = join_name(prefix, component);
    const auto places = space.places_of(wanted, prefix);
    if (places.size() == 1 && is_plausible(places)) return advise_to_rename(places[0], prefix);
  }
  return {};
}

}  // namespace shardwright
