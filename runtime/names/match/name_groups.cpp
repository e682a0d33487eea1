#include "runtime/names/match/name_groups.h"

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

using Positions = std::vector<std::size_t>;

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
  std::sort(numbers.begin(), numbers.end(), [](std::string_view a, std::string_view b) {
    return std::pair(a.size(), a) < std::pair(b.size(), b);
  });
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
  std::string text;
  for (const std::string_view number : numbers) (text += text.empty() ? '{' : ',') += number;
  return text + '}';
}

// Names that are equal but for their numbers, which are all "0" in `text`.
struct Stencil {
  std::string text;
  Positions members;
};

class Grouper {
 public:
  Grouper(std::span<const std::string_view> names, std::size_t max_groups)
      : names_(names), max_groups_(max_groups) {}

  std::vector<NameGroup> run() {
    if (names_.size() <= max_groups_) fold(Folding::none);
    if (stencils_.empty()) fold(Folding::numbered_components);
    if (stencils_.size() > max_groups_ && has_digits_in_words()) fold(Folding::digits);
    std::vector<NameGroup> groups;
    for (const Cluster& cluster : clusters()) groups.push_back(describe(cluster));
    return groups;
  }

 private:
  // Stencils that share their first `prefix` bytes, which end with a dot.
  struct Cluster {
    Positions stencils;
    std::size_t names = 0;
    std::size_t prefix = 0;
    bool is_remainder = false;
  };

  bool has_digits_in_words() const {
    return std::any_of(stencils_.begin(), stencils_.end(), [](const Stencil& stencil) {
      return stencil.text.find_first_of("123456789") != std::string::npos;
    });
  }

  void fold(Folding folding) {
    folding_ = folding;
    stencils_.clear();
    stencils_.reserve(names_.size());  // The index points into them.
    std::unordered_map<std::string_view, std::size_t> index(names_.size());
    for (std::size_t i = 0; i < names_.size(); ++i) {
      std::string text = replace_numbers(names_[i], folding, [](std::size_t) { return '0'; });
      auto found = index.find(text);
      if (found == index.end()) {
        stencils_.push_back({std::move(text), {}});
        found = index.emplace(stencils_.back().text, stencils_.size() - 1).first;
      }
      stencils_[found->second].members.push_back(i);
    }
  }

  Cluster make_cluster(Positions stencils) const {
    Cluster cluster{std::move(stencils)};
    std::string_view common = stencils_[cluster.stencils[0]].text;
    for (const std::size_t s : cluster.stencils) {
      const std::string& text = stencils_[s].text;
      const auto end = std::mismatch(common.begin(), common.end(), text.begin(), text.end()).first;
      common = {common.begin(), end};
      cluster.names += stencils_[s].members.size();
    }
    cluster.prefix = common.rfind('.') + 1;
    return cluster;
  }

  // Divides a cluster by the component that follows its prefix. Gives up, with no parts, once there
  // are more than `most`.
  std::vector<Cluster> split(const Cluster& cluster, std::size_t most) const {
    std::unordered_map<std::string_view, std::size_t> index;
    std::vector<Positions> parts;
    for (const std::size_t s : cluster.stencils) {
      const std::string_view text = stencils_[s].text;
      const std::size_t end = std::min(text.find('.', cluster.prefix), text.size()) + 1;
      const std::size_t part = index.emplace(text.substr(0, end), parts.size()).first->second;
      if (part == most) return {};
      if (part == parts.size()) parts.emplace_back();
      parts[part].push_back(s);
    }
    std::vector<Cluster> clusters;
    clusters.reserve(parts.size());
    for (Positions& part : parts) clusters.push_back(make_cluster(std::move(part)));
    return clusters;
  }

  static bool is_larger(const Cluster& a, const Cluster& b) { return a.names > b.names; }

  // Splits clusters, largest first, as long as all their parts get a line.
  std::vector<Cluster> clusters() const {
    Positions all(stencils_.size());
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
    const auto place = [](const Cluster& c) { return std::pair(c.is_remainder, c.stencils[0]); };
    std::sort(done.begin(), done.end(),
              [&](const Cluster& a, const Cluster& b) { return place(a) < place(b); });
    return done;
  }

  // Shows the largest parts of the cluster that hides most.
  void fill_spare_lines(std::vector<Cluster>& clusters) const {
    const std::size_t spare = max_groups_ - clusters.size();
    Cluster& rest = *std::max_element(
        clusters.begin(), clusters.end(),
        [](const Cluster& a, const Cluster& b) { return a.stencils.size() < b.stencils.size(); });
    if (spare == 0 || rest.stencils.size() == 1) return;
    std::vector<Cluster> parts = split(rest, rest.stencils.size());
    std::stable_sort(parts.begin(), parts.end(), is_larger);
    Positions others;
    for (const Cluster& part : std::span(parts).subspan(spare)) {
      others.insert(others.end(), part.stencils.begin(), part.stencils.end());
    }
    rest = make_cluster(std::move(others));
    rest.is_remainder = rest.stencils.size() > 1;
    std::move(parts.begin(), parts.begin() + static_cast<std::ptrdiff_t>(spare),
              std::back_inserter(clusters));
  }

  NameGroup describe(const Cluster& cluster) const {
    NameGroup group;
    const bool has_wildcard = cluster.stencils.size() > 1;
    for (const std::size_t s : cluster.stencils) {
      const Positions& members = stencils_[s].members;
      group.members.insert(group.members.end(), members.begin(), members.end());
    }
    std::sort(group.members.begin(), group.members.end());

    std::string_view shown = stencils_[cluster.stencils[0]].text;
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
  std::vector<Stencil> stencils_;
};

}  // namespace

std::vector<NameGroup> group_names(std::span<const std::string_view> names,
                                   std::size_t max_groups) {
  if (names.empty() || max_groups == 0) return {};
  return Grouper(names, max_groups).run();
}

}  // namespace shardwright
