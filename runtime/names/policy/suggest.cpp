#include "runtime/names/policy/suggest.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "runtime/names/advice/name_groups.h"
#include "runtime/names/match/wrappers.h"
#include "runtime/names/policy/policy_rules.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

using Words = std::vector<std::string_view>;

constexpr int kMostAttempts = 200;
constexpr std::size_t kCandidates = 4;

// The tensors of the checkpoint or of the model, in the order of the tree. The names are without
// wrappers, since a load sees through those.
struct TensorShapes {
  explicit TensorShapes(const Value& root) {
    for (const auto& [name, entry] : stored_tensors(root)) {
      if (shapes.emplace(without_wrappers(name), entry->shape).second)
        names.push_back(without_wrappers(name));
    }
  }
  std::vector<std::string> lacking_in(const TensorShapes& other) const {
    std::vector<std::string> some = names;
    std::erase_if(some, [&](const std::string& name) { return other.shapes.contains(name); });
    return some;
  }

  std::vector<std::string> names;
  std::unordered_map<std::string, Shape> shapes;
};

// Shapes are compared sorted, so that a transposed matrix still counts as the same.
Shape sorted(Shape shape) {
  std::ranges::sort(shape);
  return shape;
}

// Whether it can stand between single quotes in a pattern, for itself.
bool is_literal(std::string_view name) {
  return !name.empty() && name.find_first_of("*{}'") == name.npos && printable(name) == name &&
         name.back() != ' ';
}

Setting as_setting(std::string text) { return {Setting::Kind::scalar, "", 0, "", std::move(text)}; }

// A `rename` rule that might help.
struct Guess {
  /// What it makes of a name, if it matches.
  std::function<std::optional<std::string>(const std::string&)> compile() const {
    const Pattern pattern(as_setting(from));
    return [pattern, made = NameTemplate(as_setting(to), pattern)](const std::string& name) {
      const auto captures = pattern.capture(name);
      return captures ? std::optional(made.fill(*captures)) : std::nullopt;
    };
  }

  std::string from;
  std::string to;
};

// How many components two names share at the start, and how many at the end. The two never overlap.
std::pair<std::size_t, std::size_t> common_ends(const Words& a, const Words& b) {
  const std::size_t tail =
      std::mismatch(a.rbegin(), a.rend(), b.rbegin(), b.rend()).first - a.rbegin();
  const std::size_t head = std::ranges::mismatch(a, b).in1 - a.begin();
  return {std::min(head, std::min(a.size(), b.size()) - tail), tail};
}

// Rules that would turn `saved` into `wanted`. They replace more or less of what the two have in
// common by `*`, and numbers that both have by labels, so that one rule may serve many names.
std::vector<Guess> generalise(const std::string& saved, const std::string& wanted) {
  const Words a = components_of(saved);
  const Words b = components_of(wanted);
  const auto [head, tail] = common_ends(a, b);
  std::vector<Guess> guesses;
  const auto add = [&](std::size_t skipped_head, std::size_t skipped_tail, bool with_labels) {
    std::array<std::vector<std::string>, 2> sides{
        {{a.begin() + skipped_head, a.end() - skipped_tail},
         {b.begin() + skipped_head, b.end() - skipped_tail}}};
    int labels = 0;
    for (std::string& word : sides[0]) {
      const auto same = std::ranges::find(sides[1], word);
      if (with_labels && is_number(word) && same != sides[1].end() && labels < 4)
        word = *same = {'{', "nmij"[labels++], '}'};
    }
    for (auto& side : sides) {
      if (skipped_head > 0) side.insert(side.begin(), "*");
      if (skipped_tail > 0) side.emplace_back("*");
    }
    if (!sides[0].empty() && !sides[1].empty())
      guesses.push_back({fmt::format("{}", fmt::join(sides[0], ".")),
                         fmt::format("{}", fmt::join(sides[1], "."))});
  };
  for (const std::size_t skipped_tail : {tail, std::size_t{0}}) {
    for (const std::size_t context : {std::size_t{1}, std::size_t{0}, head})
      add(head - std::min(context, head), skipped_tail, true);
  }
  add(0, 0, false);
  return guesses;
}

// Greedy: takes the first name that is still missing, tries rules that make it from the likeliest
// unexpected names, and keeps the rule that supplies the most names. Then it goes on with the names
// as that rule leaves them.
class Suggester {
 public:
  Suggester(const Value& source, const Value& model) : saved_(source), wanted_(model) {}

  std::string guess_rules() {
    std::string rules;
    std::set<std::string> hopeless;
    for (int attempt = 0; attempt < kMostAttempts; ++attempt) {
      std::vector<std::string> missing = wanted_.lacking_in(saved_);
      std::erase_if(missing, [&](const std::string& name) { return hopeless.contains(name); });
      if (missing.empty()) break;
      const std::string rule = guess_rename(missing[0]);
      if (rule.empty()) hopeless.insert(missing[0]);
      rules += rule;
    }
    return rules + guess_transposes();
  }

 private:
  // How many missing names a rule supplies; negative if it undoes a match or makes two names one.
  int gain_of(const Guess& guess) const {
    const auto rename = guess.compile();
    std::set<std::string> names;
    int gain = 0;
    for (const std::string& name : saved_.names) {
      const std::string renamed = rename(name).value_or(name);
      if (!names.insert(renamed).second || (renamed != name && wanted_.shapes.contains(name)))
        return -1;
      const auto found = wanted_.shapes.find(renamed);
      if (renamed != name && found != wanted_.shapes.end())
        gain += sorted(found->second) == sorted(saved_.shapes.at(name)) ? 1 : -1;
    }
    return gain;
  }

  std::string guess_rename(const std::string& wanted) {
    if (!is_literal(wanted)) return {};
    const Words words = components_of(wanted);
    std::vector<std::pair<std::size_t, std::string>> candidates;
    for (std::string& name : saved_.lacking_in(wanted_)) {
      if (!is_literal(name) || sorted(saved_.shapes.at(name)) != sorted(wanted_.shapes.at(wanted)))
        continue;
      const auto [head, tail] = common_ends(components_of(name), words);
      candidates.emplace_back(head + 2 * tail, std::move(name));
    }
    std::ranges::stable_sort(candidates, std::greater(), [](const auto& one) { return one.first; });
    int most = 0;
    Guess best;
    std::string example;
    std::set<std::string> rivals;
    for (const auto& [likeness, name] :
         std::span(candidates).first(std::min(candidates.size(), kCandidates))) {
      for (const Guess& guess : generalise(name, wanted)) {
        const int gain = gain_of(guess);
        if (gain > most) {
          most = gain;
          best = guess;
          example = name;
          rivals.clear();
        }
        if (gain == most && name != example && likeness == candidates[0].first) rivals.insert(name);
      }
    }
    if (most == 0) return {};
    if (std::string rule = guess_renumbering(example, wanted); !rule.empty()) return rule;
    rename_all(best.compile());
    std::string text = fmt::format("  # A guess: {} is {}{}.\n", example, wanted,
                                   most > 1 ? fmt::format(", and so for {} more", most - 1) : "");
    if (!rivals.empty())
      text += fmt::format("  # CHECK: only the order tells it from {}.\n", fmt::join(rivals, ", "));
    const auto prefix = [](const std::string& pattern) {
      return pattern.ends_with(".*") && is_literal(parent_name(pattern)) ? parent_name(pattern)
                                                                         : "";
    };
    if (best.to == "*" && !prefix(best.from).empty())
      return text + fmt::format("  - strip_prefix: '{}'\n", prefix(best.from));
    if (best.from == "*" && !prefix(best.to).empty())
      return text + fmt::format("  - add_prefix: '{}'\n", prefix(best.to));
    return text + fmt::format("  - rename: {{from: '{}', to: '{}'}}\n", best.from, best.to);
  }

  // If two names differ in just a number, and each side has as many numbers there, those keep their
  // order. Some may have matched by chance.
  std::string guess_renumbering(const std::string& saved, const std::string& wanted) {
    const Words a = components_of(saved);
    const Words b = components_of(wanted);
    const auto [head, tail] = common_ends(a, b);
    if (a.size() != b.size() || head + tail + 1 != a.size() || tail == 0 || !is_number(a[head]) ||
        !is_number(b[head]))
      return {};
    const std::string prefix = saved.substr(0, a[head].data() - saved.data());
    const auto number_in = [&](const std::string& name) {
      constexpr std::size_t kMostDigits = 9;
      const std::string word =
          name.starts_with(prefix)
              ? name.substr(prefix.size(), name.find('.', prefix.size()) - prefix.size())
              : "";
      const bool fits = is_number(word) && word.size() <= kMostDigits &&
                        prefix.size() + word.size() < name.size();
      return fits ? std::stoi(word) : -1;
    };
    std::array<std::set<int>, 2> numbers;
    for (const std::string& name : saved_.names) numbers[0].insert(number_in(name));
    for (const std::string& name : wanted_.names) numbers[1].insert(number_in(name));
    for (std::set<int>& side : numbers) side.erase(-1);
    if (numbers[0].size() != numbers[1].size() || numbers[0] == numbers[1]) return {};
    std::map<int, int> map;
    std::vector<std::string> items;
    for (auto next = numbers[1].begin(); const int old : numbers[0])
      items.push_back(fmt::format("{}: {}", old, map[old] = *next++));
    rename_all([&](const std::string& name) -> std::optional<std::string> {
      if (number_in(name) < 0) return std::nullopt;
      return prefix + std::to_string(map.at(number_in(name))) +
             name.substr(name.find('.', prefix.size()));
    });
    return fmt::format(
        "  # A guess: these keep their order.\n  - renumber: {{match: '{}{{n}}.*', map: {{{}}}}}\n",
        prefix, fmt::join(items, ", "));
  }

  void rename_all(const std::function<std::optional<std::string>(const std::string&)>& rename) {
    const auto shapes = std::exchange(saved_.shapes, {});
    for (std::string& name : saved_.names) {
      const Shape& shape = shapes.at(name);
      name = rename(name).value_or(name);
      saved_.shapes[name] = shape;
    }
  }

  std::string guess_transposes() const {
    std::set<std::string> patterns;
    for (const auto& [name, shape] : wanted_.shapes) {
      const auto found = saved_.shapes.find(name);
      if (found == saved_.shapes.end() || shape.size() != 2 || shape[0] == shape[1] ||
          found->second != Shape{shape[1], shape[0]} || !is_literal(name))
        continue;
      Words words = components_of(name);
      if (const auto number = std::ranges::find_if(words, is_number);
          number != words.end() && words.end() - number > 2)
        *number = "{n}";
      patterns.insert(fmt::format("'{}'", fmt::join(words, ".")));
    }
    if (patterns.empty()) return {};
    return fmt::format(
        "  # A guess: these have their sizes the other way round.\n"
        "  # CHECK: square matrices may need it too, which their shapes cannot show.\n"
        "  - transpose: [{}]\n",
        fmt::join(patterns, ", "));
  }

  TensorShapes saved_;
  TensorShapes wanted_;
};

// The dicts that have the most of the model's shapes, and of those the fewest other tensors.
std::vector<std::string> likely_subtrees(const Value& source, const TensorShapes& model) {
  std::map<std::pair<std::int64_t, std::int64_t>, std::vector<std::string>> by_fit;
  std::multiset<Shape> wanted;
  for (const auto& item : model.shapes) wanted.insert(sorted(item.second));
  walk(source, [&](const std::string& name, const Value& node) {
    if (is_tensor(node) || (!name.empty() && !is_literal(name))) return false;
    const std::vector<NamedEntry> tensors = stored_tensors(node);
    if (2 * tensors.size() < wanted.size()) return false;
    std::multiset<Shape> left = wanted;
    for (const NamedEntry& tensor : tensors) left.extract(sorted(tensor.entry->shape));
    by_fit[{left.size(), tensors.size()}].push_back(name);
    return true;
  });
  if (by_fit.empty()) return {""};
  std::vector<std::string> names = by_fit.begin()->second;
  // Of those that lie inside one another, the one under which most names fit as they are.
  const auto fit = [&](const std::string& subtree) {
    const auto is_wanted = [&](const NamedEntry& tensor) {
      return is_below(tensor.name, subtree) &&
             model.shapes.contains(without_wrappers(relative_name(tensor.name, subtree)));
    };
    return std::tuple(std::ranges::count_if(stored_tensors(source), is_wanted),
                      subtree.find("ema") == subtree.npos,
                      std::ranges::count(subtree, '.') + int{!subtree.empty()});
  };
  names.resize(std::min<std::size_t>(names.size(), 16));
  std::ranges::stable_sort(names, std::greater(), fit);
  std::erase_if(names, [first = names[0]](const std::string& name) {
    return name != first && (is_under(first, name) || is_under(name, first));
  });
  return names;
}

std::string comment_on(std::string_view heading, const std::vector<std::string>& names) {
  constexpr std::size_t kMostLines = 10;
  if (names.empty()) return {};
  return fmt::format("# {}:\n#   {}\n", heading,
                     fmt::join(summarise_names(names, kMostLines), "\n#   "));
}

}  // namespace

Suggestion suggest_policy(Catalog source, const Catalog& model) {
  const auto apply = [](const std::string& yaml, Catalog catalog) {
    return PolicyRules(parse_yaml(yaml, "the suggestion")).apply(std::move(catalog));
  };
  const TensorShapes wanted(model.root);
  std::string yaml =
      "# Suggested from names and shapes alone. Check each guess before you use it.\n";
  const std::vector<std::string> subtrees = likely_subtrees(source.root, wanted);
  if (!subtrees[0].empty()) {
    yaml += "# A guess: this subtree has the model's shapes.\n";
    if (subtrees.size() > 1)
      yaml += fmt::format("# CHECK: so has {}.\n", fmt::join(std::span(subtrees).subspan(1), ", "));
    yaml += fmt::format("select: '{}'\n", subtrees[0]);
  }
  const Catalog selected = apply(yaml, source);
  const auto is_wrapped = [](const NamedEntry& tensor) {
    return without_wrappers(tensor.name) != tensor.name;
  };
  std::string rules =
      std::ranges::any_of(stored_tensors(selected.root), is_wrapped) ? "  - unwrap\n" : "";
  rules += Suggester(selected.root, model.root).guess_rules();
  if (!rules.empty()) yaml += "rules:\n" + rules;

  const TensorShapes result(apply(yaml, std::move(source)).root);
  std::vector<std::string> misfits = wanted.names;
  std::erase_if(misfits, [&](const std::string& name) {
    return !result.shapes.contains(name) || result.shapes.at(name) == wanted.shapes.at(name);
  });
  const std::string left =
      comment_on("Still missing from the checkpoint, which `missing:` would allow",
                 wanted.lacking_in(result)) +
      comment_on("Still not in the model, which a `drop` rule would leave out",
                 result.lacking_in(wanted)) +
      comment_on("Still of another shape", misfits);
  return {yaml + left, left.empty()};
}

}  // namespace shardwright
