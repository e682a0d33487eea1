#include "runtime/names/match/wrappers.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "shard/hash_index.h"
#include "shard/names.h"

namespace shardwright {
namespace {

// For each component of a name that is no wrapper, how many `module`s stand right before it.
// "module.a.module.module.w" has {1, 2}.
using Depths = std::vector<int>;

struct Candidate {
  std::size_t position;
  std::string_view name;
  Depths depths;
  bool paired = false;
};
using Side = std::vector<Candidate>;

// The names on both sides that are equal once all wrappers are removed. Nearly every family has one
// name on each side. A larger one arises where a model has a real child called `module`.
struct Family {
  Side wanted;
  Side saved;
};

Depths module_depths(std::string_view name) {
  std::vector<std::string_view> components = components_of(name);
  components.pop_back();
  Depths depths{0};
  for (const std::string_view component : components) {
    if (component == kModuleComponent) {
      ++depths.back();
    } else if (!is_certain_wrapper(component)) {
      depths.push_back(0);
    }
  }
  return depths;
}

void pair_up(Candidate& wanted, Candidate& saved, Positions& matches) {
  wanted.paired = saved.paired = true;
  matches[wanted.position] = saved.position;
}

// Pairs the whole family if adding or removing `module`s at one place turns one side into the
// other. A wrapper around a model that has a real child `module` looks like this, and there the
// names that happen to be equal stand for different tensors.
bool pair_by_shift(Family& family, Positions& matches) {
  if (family.wanted.size() != family.saved.size()) return false;
  for (Side* side : {&family.wanted, &family.saved}) {
    std::sort(side->begin(), side->end(),
              [](const Candidate& a, const Candidate& b) { return a.depths < b.depths; });
    const auto alike = [](const Candidate& a, const Candidate& b) { return a.depths == b.depths; };
    if (std::adjacent_find(side->begin(), side->end(), alike) != side->end()) return false;
  }
  // A shift keeps the order, so the sorted sides can only pair in step.
  const auto shift_at = [&](std::size_t i) {
    Depths shift = family.saved[i].depths;
    for (std::size_t d = 0; d < shift.size(); ++d) shift[d] -= family.wanted[i].depths[d];
    return shift;
  };
  const Depths shift = shift_at(0);
  if (std::count_if(shift.begin(), shift.end(), [](int by) { return by != 0; }) > 1) return false;
  for (std::size_t i = 1; i < family.wanted.size(); ++i) {
    if (shift_at(i) != shift) return false;
  }
  for (std::size_t i = 0; i < family.wanted.size(); ++i) {
    pair_up(family.wanted[i], family.saved[i], matches);
  }
  return true;
}

// Pairs the candidates whose key is held by exactly one unpaired name on each side.
template <class Key>
void pair_equal(Family& family, Key Candidate::*key, Positions& matches) {
  const auto less = [&](const Candidate* a, const Candidate* b) { return a->*key < b->*key; };
  const auto unpaired = [&](Side& side) {
    std::vector<Candidate*> sorted;
    for (Candidate& candidate : side) {
      if (!candidate.paired) sorted.push_back(&candidate);
    }
    std::sort(sorted.begin(), sorted.end(), less);
    return sorted;
  };
  const auto wanted = unpaired(family.wanted);
  const auto saved = unpaired(family.saved);
  for (Candidate* candidate : wanted) {
    const auto own = std::equal_range(wanted.begin(), wanted.end(), candidate, less);
    const auto other = std::equal_range(saved.begin(), saved.end(), candidate, less);
    if (own.second - own.first == 1 && other.second - other.first == 1) {
      pair_up(*candidate, **other.first, matches);
    }
  }
}

Candidate* only_unpaired(Side& side) {
  const auto is_free = [](const Candidate& candidate) { return !candidate.paired; };
  if (std::count_if(side.begin(), side.end(), is_free) != 1) return nullptr;
  return &*std::find_if(side.begin(), side.end(), is_free);
}

// Wrapping never makes the deeper of two names the shallower, so a last pair that would cross an
// earlier one is left unmatched.
void pair_last(Family& family, Positions& matches) {
  Candidate* wanted = only_unpaired(family.wanted);
  Candidate* saved = only_unpaired(family.saved);
  if (wanted == nullptr || saved == nullptr) return;
  const auto crosses = [&](const Candidate& other) {
    return other.paired && (wanted->depths <=> other.depths) != (saved->depths <=> other.depths);
  };
  if (std::none_of(family.wanted.begin(), family.wanted.end(), crosses)) {
    pair_up(*wanted, *saved, matches);
  }
}

// Tries the surest kind of evidence first, and leaves unpaired whatever stays in doubt.
void match_family(Family& family, Positions& matches) {
  for (Side* side : {&family.wanted, &family.saved}) {
    for (Candidate& candidate : *side) candidate.depths = module_depths(candidate.name);
  }
  if (pair_by_shift(family, matches)) return;
  pair_equal(family, &Candidate::name, matches);
  pair_equal(family, &Candidate::depths, matches);
  pair_last(family, matches);
}

}  // namespace

bool is_certain_wrapper(std::string_view component) {
  return component == "_orig_mod" || component == "_fsdp_wrapped_module" ||
         component == "_fpw_module" || component == "_dmp_wrapped_module" ||
         component == "_checkpoint_wrapped_module";
}

bool may_be_wrapper(std::string_view component) {
  return component == kModuleComponent || is_certain_wrapper(component);
}

std::string without_wrappers(std::string_view name) {
  std::string bare;
  bare.reserve(name.size());
  for (std::size_t dot = name.find('.'); dot != std::string_view::npos; dot = name.find('.')) {
    const std::string_view component = name.substr(0, dot);
    if (!may_be_wrapper(component)) bare += name.substr(0, dot + 1);
    name.remove_prefix(dot + 1);
  }
  bare += name;
  return bare;
}

std::string_view BareNames::operator()(std::string_view name) {
  for (std::size_t at = 0, dot = 0; (dot = name.find('.', at)) != name.npos; at = dot + 1) {
    if (may_be_wrapper(name.substr(at, dot - at)))
      return kept_.emplace_back(without_wrappers(name));
  }
  return name;
}

std::string bare_path(const std::string& path) {
  // A dummy last component lets the path's own last one be removed too.
  std::string bare = without_wrappers(join_name(path, "x"));
  bare.resize(bare.size() > 1 ? bare.size() - 2 : 0);
  return bare;
}

int leading_modules(std::string_view name) {
  int count = 0;
  for (std::size_t dot = 0; (dot = name.find('.')) != name.npos; name.remove_prefix(dot + 1)) {
    if (!may_be_wrapper(name.substr(0, dot))) break;
    count += name.substr(0, dot) == kModuleComponent ? 1 : 0;
  }
  return count;
}

std::string without_wrappers(std::string_view name, const std::vector<ModuleRun>& runs) {
  std::string bare;
  int removable = 0;
  std::size_t begin = 0;
  for (std::size_t dot = 0; (dot = name.find('.', begin)) != name.npos; begin = dot + 1) {
    for (const ModuleRun& run : runs) {
      if (run.offset == begin) removable = std::max(removable, run.count);
    }
    const std::string_view component = name.substr(begin, dot - begin);
    if (component == kModuleComponent && removable > 0) {
      --removable;
    } else if (!is_certain_wrapper(component)) {
      removable = 0;
      bare += name.substr(begin, dot + 1 - begin);
    }
  }
  bare += name.substr(begin);
  return bare;
}

Positions match_through_wrappers(const std::vector<std::string_view>& wanted,
                                 const std::vector<std::string_view>& saved) {
  Positions matches(wanted.size());
  // The usual resume has the same names in the same order, and need not pay for a search.
  if (wanted == saved) {
    std::iota(matches.begin(), matches.end(), std::size_t{0});
    return matches;
  }
  // Nearly all families have one name on each side, so they are only counted at first.
  struct Count {
    std::uint32_t wanted = 0;
    std::uint32_t saved = 0;
    std::size_t last_saved = 0;
  };
  BareNames bare;
  NameIndex families(wanted.size());
  std::vector<std::size_t> family_of_wanted;
  for (const std::string_view name : wanted)
    family_of_wanted.push_back(families.add(bare(name)).first);
  std::vector<Count> counts(families.size());
  for (const std::size_t family : family_of_wanted) ++counts[family].wanted;
  std::vector<std::pair<std::size_t, std::size_t>> saved_and_family;
  for (std::size_t i = 0, next = 0; i < saved.size(); ++i) {
    const auto family = families.find(bare(saved[i]), next);
    if (!family) continue;
    ++counts[*family].saved;
    counts[*family].last_saved = i;
    saved_and_family.emplace_back(i, *family);
    next = *family + 1;
  }

  std::unordered_map<std::size_t, Family> larger;
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    const Count& count = counts[family_of_wanted[i]];
    if (count.wanted == 1 && count.saved == 1) {
      matches[i] = count.last_saved;
    } else if (count.saved > 0) {
      larger[family_of_wanted[i]].wanted.push_back({i, wanted[i]});
    }
  }
  for (const auto& [i, family] : saved_and_family) {
    if (const auto found = larger.find(family); found != larger.end())
      found->second.saved.push_back({i, saved[i]});
  }
  for (auto& family : larger) match_family(family.second, matches);
  return matches;
}

}  // namespace shardwright
