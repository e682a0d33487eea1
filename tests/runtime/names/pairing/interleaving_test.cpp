#include "runtime/names/pairing/interleaving.h"

#include <gtest/gtest.h>

#include <array>
#include <random>

namespace shardwright {
namespace {

using Dealing = std::vector<std::size_t>;

// Every way to deal the parameters out to two groups that the saved shapes allow.
std::vector<Dealing> all_dealings(const std::vector<Shape>& shapes,
                                  const std::vector<SavedPosition>& saved, std::size_t in_first) {
  std::vector<Dealing> dealings;
  for (unsigned choice = 0; choice < 1U << shapes.size(); ++choice) {
    std::array<std::size_t, 2> next{0, in_first};
    Dealing dealing;
    for (std::size_t i = 0; i < shapes.size(); ++i) {
      const std::size_t position = next.at(choice >> i & 1U)++;
      if (position < saved.size() && saved[position].shapes[0] == shapes[i])
        dealing.push_back(position);
    }
    if (dealing.size() == shapes.size() && next[0] == in_first) dealings.push_back(dealing);
  }
  return dealings;
}

TEST(Interleaving, IsFoundExactlyWhereThereIsOnlyOne) {
  std::mt19937 random(17);
  std::array<int, 2> outcomes{};
  for (int round = 0; round < 500; ++round) {
    std::vector<Shape> shapes(1 + random() % 8);
    std::array<std::vector<SavedPosition>, 2> groups;
    std::vector<const Shape*> wanted;
    for (Shape& shape : shapes) {
      shape = {static_cast<std::int64_t>(1 + random() % 4)};
      const std::size_t group = random() % 2;
      groups.at(group).push_back({group, true, {shape}});
      wanted.push_back(&shape);
    }
    std::vector<SavedPosition> saved = groups[0];
    saved.insert(saved.end(), groups[1].begin(), groups[1].end());
    const std::vector<Dealing> dealings = all_dealings(shapes, saved, groups[0].size());
    const bool is_one = dealings.size() == 1;
    ++outcomes.at(is_one ? 1 : 0);
    EXPECT_EQ(find_only_interleaving(wanted, saved),
              is_one ? std::optional(dealings[0]) : std::nullopt);
  }
  EXPECT_GT(outcomes[0], 50);
  EXPECT_GT(outcomes[1], 50);
}

}  // namespace
}  // namespace shardwright
