#include "runtime/names/advice/nearest.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdint>
#include <numeric>

#include "shard/names.h"

namespace shardwright {
namespace {

// Edit distance is quadratic, so it sees only a shortlist, and only the ends of long names.
constexpr std::size_t kShortlist = 64;
constexpr std::size_t kComparedLength = 160;
// Distances run from 0, for equal names, to 1.
constexpr double kFarthest = 0.5;
constexpr double kFarthestFromPattern = 0.3;
constexpr double kPreference = 0.15;

struct Scored {
  double distance;
  std::size_t position;
  // NOLINTNEXTLINE(modernize-use-nullptr): clang-tidy 14 misreads a defaulted comparison.
  friend auto operator<=>(const Scored&, const Scored&) = default;
};

std::string_view compared_part(std::string_view name) {
  return name.substr(name.size() - std::min(name.size(), kComparedLength));
}

// The runs of three bytes in a name, hashed. How many of them two names share is a cheap and rough
// measure of likeness.
class Trigrams {
 public:
  explicit Trigrams(std::string_view name) : size_(name.size()) {
    scan(name, [&](std::size_t slot) { present_[slot] = 1; });
  }

  std::size_t shared_with(std::string_view other) const {
    std::size_t shared = 0;
    scan(other, [&](std::size_t slot) { shared += present_[slot]; });
    return std::min(shared, size_);
  }

 private:
  static constexpr int kBits = 14;

  template <class Visit>
  static void scan(std::string_view name, const Visit& visit) {
    std::uint32_t window = '.';
    for (const char byte : name) {
      window = (window << 8 | static_cast<unsigned char>(byte)) & 0xffffff;
      visit(window * 0x9e3779b1U >> (32 - kBits));
    }
  }

  std::array<std::uint8_t, std::size_t{1} << kBits> present_{};
  std::size_t size_;
};

// The fewest insertions, removals, replacements and swaps of neighbours that turn `a` into `b`.
std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> older(b.size() + 1);
  std::vector<std::size_t> old(b.size() + 1);
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (std::size_t i = 1; i <= a.size(); ++i) {
    older.swap(old);
    old.swap(row);
    row[0] = i;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      row[j] = std::min({old[j] + 1, row[j - 1] + 1, old[j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        row[j] = std::min(row[j], older[j - 2] + 1);
      }
    }
  }
  return row.back();
}

double ratio(std::size_t part, std::size_t whole) {
  return static_cast<double>(part) / static_cast<double>(std::max<std::size_t>(whole, 1));
}

double spelling_distance(std::string_view a, std::string_view b) {
  return ratio(edit_distance(a, b), std::max(a.size(), b.size()));
}

// The runs of a name between its dots, underscores and other punctuation.
std::vector<std::string_view> words_of(std::string_view name) {
  std::vector<std::string_view> words;
  std::size_t begin = 0;
  for (std::size_t i = 0; i <= name.size(); ++i) {
    if (i < name.size() && std::ispunct(static_cast<unsigned char>(name[i])) == 0) continue;
    if (i > begin) words.push_back(name.substr(begin, i - begin));
    begin = i + 1;
  }
  return words;
}

// How far the words of `a` are, on average, from the nearest word of `b`.
double word_distance(std::string_view a, std::string_view b) {
  const std::vector<std::string_view> words = words_of(a);
  const std::vector<std::string_view> others = words_of(b);
  double total = 0;
  for (const std::string_view word : words) {
    double best = 1;
    for (const std::string_view other : others)
      best = std::min(best, spelling_distance(word, other));
    total += best;
  }
  return words.empty() ? 1 : total / static_cast<double>(words.size());
}

double distance_between(std::string_view a, std::string_view b) {
  const double spelling = spelling_distance(a, b);
  // A prefix is one difference, however long it is.
  if (ends_in(a, b) || ends_in(b, a)) return spelling / 8;
  // Spelling alone favours short names, and words alone ignore their order.
  return spelling / 2 + (word_distance(a, b) + word_distance(b, a)) / 4;
}

void keep_best(std::vector<Scored>& scored, std::size_t count) {
  const auto end = scored.begin() + static_cast<std::ptrdiff_t>(std::min(count, scored.size()));
  std::partial_sort(scored.begin(), end, scored.end());
  scored.erase(end, scored.end());
}

// Shortlists the positions below `size` by a rough distance, then ranks them by the true one.
template <class Rough, class Exact>
std::vector<std::size_t> search(std::size_t size, std::size_t count, double farthest,
                                const Rough& rough, const Exact& exact) {
  std::vector<Scored> scored;
  scored.reserve(size);
  for (std::size_t i = 0; i < size; ++i) scored.push_back({rough(i), i});
  keep_best(scored, kShortlist);
  for (Scored& one : scored) one.distance = exact(one.position);
  std::erase_if(scored, [&](const Scored& one) { return one.distance > farthest; });
  keep_best(scored, count);
  std::vector<std::size_t> positions;
  positions.reserve(scored.size());
  for (const Scored& one : scored) positions.push_back(one.position);
  return positions;
}

}  // namespace

std::vector<std::size_t> nearest_names(std::string_view name,
                                       std::span<const std::string_view> candidates,
                                       std::size_t count,
                                       const std::function<bool(std::size_t)>& preferred) {
  name = compared_part(name);
  const Trigrams trigrams(name);
  const auto rough = [&](std::size_t i) {
    const std::string_view other = compared_part(candidates[i]);
    const bool differs_by_prefix = ends_in(name, other) || ends_in(other, name);
    return -ratio(trigrams.shared_with(other), name.size() + other.size()) -
           (differs_by_prefix ? 1 : 0);
  };
  return search(candidates.size(), count, kFarthest, rough, [&](std::size_t i) {
    return distance_between(name, compared_part(candidates[i])) -
           (preferred && preferred(i) ? kPreference : 0);
  });
}

std::vector<std::size_t> nearest_to_pattern(std::string_view pattern,
                                            std::span<const std::string_view> candidates,
                                            std::size_t count) {
  pattern = compared_part(pattern);
  const Trigrams trigrams(pattern);
  const auto rough = [&](std::size_t i) {
    return -static_cast<double>(trigrams.shared_with(compared_part(candidates[i])));
  };
  return search(candidates.size(), count, kFarthestFromPattern, rough, [&](std::size_t i) {
    return word_distance(pattern, compared_part(candidates[i]));
  });
}

}  // namespace shardwright
