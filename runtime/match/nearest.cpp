#include "runtime/match/nearest.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>

#include "runtime/match/components.h"

namespace shardwright {
namespace {

// Edit distance is quadratic, so it sees only a shortlist, and only the ends of long names.
constexpr std::size_t kShortlist = 64;
constexpr std::size_t kComparedLength = 160;
// Distances run from 0, for equal names, to 1.
constexpr double kFarthest = 0.5;
constexpr double kPreference = 0.15;

struct Scored {
  double distance;
  std::size_t position;
  friend auto operator<=>(const Scored&, const Scored&) = default;
};

std::string_view compared_part(std::string_view name) {
  return name.substr(name.size() - std::min(name.size(), kComparedLength));
}

// The runs of three bytes in a name, hashed.
class Trigrams {
 public:
  explicit Trigrams(std::string_view name) : size_(name.size()) {
    scan(name, [&](std::size_t slot) { present_[slot] = 1; });
  }

  double distance(std::string_view other) const {
    std::size_t shared = 0;
    scan(other, [&](std::size_t slot) { shared += present_[slot]; });
    return 1 - 2 * static_cast<double>(std::min(shared, size_)) /
                   static_cast<double>(size_ + other.size() + 1);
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

// Insertions, removals, replacements and swaps of neighbours.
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

double distance_between(std::string_view a, std::string_view b) {
  const double distance = static_cast<double>(edit_distance(a, b)) /
                          static_cast<double>(std::max({a.size(), b.size(), std::size_t{1}}));
  // A prefix is one difference, however long it is.
  return ends_in(a, b) || ends_in(b, a) ? distance / 8 : distance;
}

void keep_best(std::vector<Scored>& scored, std::size_t count) {
  const auto end = scored.begin() + static_cast<std::ptrdiff_t>(std::min(count, scored.size()));
  std::partial_sort(scored.begin(), end, scored.end());
  scored.erase(end, scored.end());
}

}  // namespace

std::vector<std::size_t> nearest_names(std::string_view name,
                                       std::span<const std::string_view> candidates,
                                       std::size_t count,
                                       const std::function<bool(std::size_t)>& preferred) {
  name = compared_part(name);
  const Trigrams trigrams(name);
  std::vector<Scored> scored;
  scored.reserve(candidates.size());
  for (std::size_t i = 0; i < candidates.size(); ++i) {
    const std::string_view other = compared_part(candidates[i]);
    const bool differs_by_prefix = ends_in(name, other) || ends_in(other, name);
    scored.push_back({trigrams.distance(other) - (differs_by_prefix ? 1 : 0), i});
  }
  keep_best(scored, kShortlist);
  for (Scored& one : scored) {
    one.distance = distance_between(name, compared_part(candidates[one.position]));
    if (preferred && preferred(one.position)) one.distance -= kPreference;
  }
  std::erase_if(scored, [](const Scored& one) { return one.distance > kFarthest; });
  keep_best(scored, count);
  std::vector<std::size_t> positions;
  positions.reserve(scored.size());
  for (const Scored& one : scored) positions.push_back(one.position);
  return positions;
}

}  // namespace shardwright
