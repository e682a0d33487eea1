#include "runtime/names/advice/name_groups.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <numeric>
#include <unordered_map>
#include <unordered_set>

#include "shard/fail.h"
#include "shard/show.h"

namespace shardwright {
namespace {

constexpr std::size_t kListedNumbers = 4;

using Indices = std::vector<std::size_t>;

// Which numbers are hidden, so that names which differ only in them share a line: none, those that
// are whole components ("layers.7"), or any digits ("conv7").
enum class Folding { none, numbered_components, digits };

bool is_digit(char c) { return c >= '0' && c <= '9'; }

// Calls `visit(offset, digits)` for each number that the folding hides.
template <class Visit>
void for_each_number(std::string_view name, Folding folding, const Visit& visit) {
  if (folding == Folding::none) return;
  for (std::size_t begin = 0; begin < name.size(); ++begin) {
    if (!is_digit(name[begin])) continue;
    std::size_t end = begin;
    while (end < name.size() && is_digit(name[end])) ++end;
    const bool whole =
        (begin == 0 || name[begin - 1] == '.') && (end == name.size() || name[end] == '.');
    if (whole || folding == Folding::digits) visit(begin, name.substr(begin, end - begin));
    begin = end;
  }
}

// `name` with its nth number replaced by `replacement(n)`.
template <class Replacement>
std::string replace_numbers(std::string_view name, Folding folding,
                            const Replacement& replacement) {
  std::string text;
  text.reserve(name.size());
  std::size_t copied = 0;
  std::size_t n = 0;
  for_each_number(name, folding, [&](std::size_t offset, std::string_view digits) {
    text += name.substr(copied, offset - copied);
    text += replacement(n++);
    copied = offset + digits.size();
  });
  text += name.substr(copied);
  return text;
}

// "7", "{0..31}", "{0,2,5}", or "{0,2,..,62}" for many with gaps.
std::string describe_numbers(const std::unordered_set<std::string_view>& distinct) {
  std::vector<std::string_view> numbers(distinct.begin(), distinct.end());
  std::ranges::sort(numbers, {}, [](std::string_view one) { return std::pair(one.size(), one); });
  if (numbers.size() == 1) return std::string(numbers[0]);
  const auto value = [](std::string_view digits) {
    std::uint64_t number = 0;
    std::from_chars(digits.data(), digits.data() + digits.size(), number);
    return number;
  };
  if (value(numbers.back()) - value(numbers[0]) == numbers.size() - 1) {
    return fmt::format("{{{}..{}}}", numbers[0], numbers.back());
  }
  if (numbers.size() > kListedNumbers) {
    return fmt::format("{{{},{},..,{}}}", numbers[0], numbers[1], numbers.back());
  }
  return fmt::format("{{{}}}", fmt::join(numbers, ","));
}

// Names that are equal but for their numbers, which are all "0" in `text`.
struct Skeleton {
  std::string text;
  Indices members;
};

// Works in two steps. First, names that differ only in their numbers become one skeleton. If there
// are still more skeletons than lines, they are clustered by their common prefixes: all start as
// one cluster, which is split as far as the lines allow.
class Grouper {
 public:
  Grouper(std::span<const std::string_view> names, std::size_t max_groups)
      : names_(names), max_groups_(max_groups) {}

  std::vector<NameGroup> run() {
    if (names_.size() <= max_groups_) fold(Folding::none);
    if (skeletons_.empty()) fold(Folding::numbered_components);
    if (skeletons_.size() > max_groups_ && has_digits_in_words()) fold(Folding::digits);
    std::vector<NameGroup> groups;
    for (const Cluster& cluster : clusters()) groups.push_back(describe(cluster));
    return groups;
  }

 private:
  // Skeletons that share their first `prefix` bytes, which end with a dot.
  struct Cluster {
    Indices skeletons;
    std::size_t names = 0;
    std::size_t prefix = 0;
    bool is_remainder = false;
  };

  bool has_digits_in_words() const {
    return std::ranges::any_of(skeletons_, [](const Skeleton& skeleton) {
      return skeleton.text.find_first_of("123456789") != std::string::npos;
    });
  }

  void fold(Folding folding) {
    folding_ = folding;
    skeletons_.clear();
    skeletons_.reserve(names_.size());  // The index points into them.
    std::unordered_map<std::string_view, std::size_t> index(names_.size());
    for (std::size_t i = 0; i < names_.size(); ++i) {
      std::string text = replace_numbers(names_[i], folding, [](std::size_t) { return '0'; });
      auto found = index.find(text);
      if (found == index.end()) {
        skeletons_.push_back({std::move(text), {}});
        found = index.emplace(skeletons_.back().text, skeletons_.size() - 1).first;
      }
      skeletons_[found->second].members.push_back(i);
    }
  }

  Cluster make_cluster(Indices skeletons) const {
    Cluster cluster{std::move(skeletons)};
    std::string_view common = skeletons_[cluster.skeletons[0]].text;
    for (const std::size_t s : cluster.skeletons) {
      const std::string& text = skeletons_[s].text;
      const auto end = std::mismatch(common.begin(), common.end(), text.begin(), text.end()).first;
      common = {common.begin(), end};
      cluster.names += skeletons_[s].members.size();
    }
    cluster.prefix = common.rfind('.') + 1;
    return cluster;
  }

  // Divides a cluster by the component that follows its prefix. Gives up, with no parts, once there
  // are more than `most`.
  std::vector<Cluster> split(const Cluster& cluster, std::size_t most) const {
    std::unordered_map<std::string_view, std::size_t> index;
    std::vector<Indices> parts;
    for (const std::size_t s : cluster.skeletons) {
      const std::string_view text = skeletons_[s].text;
      const std::size_t end = std::min(text.find('.', cluster.prefix), text.size()) + 1;
      const std::size_t part = index.emplace(text.substr(0, end), parts.size()).first->second;
      if (part == most) return {};
      if (part == parts.size()) parts.emplace_back();
      parts[part].push_back(s);
    }
    std::vector<Cluster> clusters;
    clusters.reserve(parts.size());
    for (Indices& part : parts) clusters.push_back(make_cluster(std::move(part)));
    return clusters;
  }

  static bool is_larger(const Cluster& a, const Cluster& b) { return a.names > b.names; }

  // Splits clusters, largest first, as long as all their parts get a line.
  std::vector<Cluster> clusters() const {
    Indices all(skeletons_.size());
    std::iota(all.begin(), all.end(), 0);
    std::vector<Cluster> open{make_cluster(std::move(all))};
    std::vector<Cluster> done;
    while (!open.empty()) {
      const auto largest = std::min_element(open.begin(), open.end(), is_larger);
      Cluster cluster = std::move(*largest);
      open.erase(largest);
      std::vector<Cluster> parts = split(cluster, max_groups_ - done.size() - open.size());
      if (parts.size() <= 1) {
        done.push_back(std::move(cluster));
      } else {
        std::move(parts.begin(), parts.end(), std::back_inserter(open));
      }
    }
    fill_spare_lines(done);
    const auto place = [](const Cluster& c) { return std::pair(c.is_remainder, c.skeletons[0]); };
    std::ranges::sort(done, {}, place);
    return done;
  }

  // Lines may be left over because no cluster could be split whole. They go to the largest parts of
  // the cluster that hides the most skeletons, whose other parts share one line.
  void fill_spare_lines(std::vector<Cluster>& clusters) const {
    const std::size_t spare = max_groups_ - clusters.size();
    Cluster& rest = *std::ranges::max_element(
        clusters, {}, [](const Cluster& one) { return one.skeletons.size(); });
    if (spare == 0 || rest.skeletons.size() == 1) return;
    std::vector<Cluster> parts = split(rest, rest.skeletons.size());
    std::stable_sort(parts.begin(), parts.end(), is_larger);
    Indices others;
    for (const Cluster& part : std::span(parts).subspan(spare)) {
      others.insert(others.end(), part.skeletons.begin(), part.skeletons.end());
    }
    rest = make_cluster(std::move(others));
    rest.is_remainder = rest.skeletons.size() > 1;
    std::move(parts.begin(), parts.begin() + static_cast<std::ptrdiff_t>(spare),
              std::back_inserter(clusters));
  }

  NameGroup describe(const Cluster& cluster) const {
    NameGroup group;
    const bool has_wildcard = cluster.skeletons.size() > 1;
    for (const std::size_t s : cluster.skeletons) {
      const Indices& members = skeletons_[s].members;
      group.members.insert(group.members.end(), members.begin(), members.end());
    }
    std::sort(group.members.begin(), group.members.end());

    std::string_view shown = skeletons_[cluster.skeletons[0]].text;
    if (has_wildcard) shown = shown.substr(0, cluster.prefix);
    std::vector<std::unordered_set<std::string_view>> numbers;
    for_each_number(shown, folding_,
                    [&](std::size_t, std::string_view) { numbers.emplace_back(); });
    for (const std::size_t member : group.members) {
      std::size_t n = 0;
      for_each_number(names_[member], folding_, [&](std::size_t, std::string_view digits) {
        if (n < numbers.size()) numbers[n++].insert(digits);
      });
    }
    std::string text = replace_numbers(shown, folding_,
                                       [&](std::size_t n) { return describe_numbers(numbers[n]); });
    group.label = show_name(has_wildcard ? text + '*' : text);
    if (has_wildcard) {
      group.hidden = names_[group.members[0]];
      for (auto dots = std::count(shown.begin(), shown.end(), '.'); dots > 0; --dots) {
        group.hidden.remove_prefix(group.hidden.find('.') + 1);
      }
    }
    if (cluster.names > 1) {
      group.label +=
          fmt::format(" ({} {}names)", cluster.names, cluster.is_remainder ? "other " : "");
    }
    return group;
  }

  std::span<const std::string_view> names_;
  std::size_t max_groups_;
  Folding folding_ = Folding::none;
  std::vector<Skeleton> skeletons_;
};

}  // namespace

std::vector<NameGroup> group_names(std::span<const std::string_view> names,
                                   std::size_t max_groups) {
  if (names.empty() || max_groups == 0) return {};
  return Grouper(names, max_groups).run();
}

std::vector<std::string> summarise_names(const std::vector<std::string>& names,
                                         std::size_t max_lines) {
  const std::vector<std::string_view> views(names.begin(), names.end());
  std::vector<std::string> lines;
  for (NameGroup& group : group_names(views, max_lines)) lines.push_back(std::move(group.label));
  return lines;
}

}  // namespace shardwright
