#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <tuple>
#include <vector>

namespace shardwright {

// Who reads which stripe of which file. A stripe goes to a rank that wants it and sees the file, if
// there is one, so bytes that only one rank wants never cross the network. Arithmetic only.

/// Below this many reads of each byte, passing bytes on costs more than it saves.
inline constexpr double kLeastOverlap = 1.25;

/// Stripes `begin` to `end`.
struct StripeRange {
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

/// Stripe numbers, in any order and with repeats, as ranges.
std::vector<StripeRange> ranges_of(std::vector<std::int64_t> stripes);

/// Adds `more` to `ranges`. Both are ascending and apart, and `ranges` stays so.
void unite_ranges(std::vector<StripeRange>& ranges, const std::vector<StripeRange>& more);

/// What one rank wants of the files, and which of them it could read for others.
struct StripeRequest {
  struct File {
    std::string path;
    bool is_visible = false;
    /// Ascending and apart.
    std::vector<StripeRange> wanted;
  };
  std::vector<File> files;
  /// What the rank would read of them on its own.
  std::int64_t direct_bytes = 0;
};

/// Some ranks, in ascending order. They are held as runs of evenly spaced ranks, so the replicas of
/// a mesh take a few bytes however many they are.
class Team {
 public:
  Team() = default;
  explicit Team(std::span<const int> ranks);

  /// The members take turns.
  int member_for(std::int64_t turn) const;
  auto fields() { return std::tie(runs_, size_); }

 private:
  struct Run {
    int first = 0;
    int step = 0;
    /// How many members come before it.
    int position = 0;
  };
  std::vector<Run> runs_;
  int size_ = 0;
};

/// The readers of the stripes that one rank wants.
struct StripeReaders {
  /// Stripes that the members of a team read in turn.
  struct Run {
    std::size_t file = 0;
    StripeRange stripes;
    std::size_t team = 0;
    std::int64_t first_turn = 0;
  };
  /// By file, then by stripe.
  std::vector<Run> runs;
  std::vector<Team> teams;

  /// `file` is a position in that rank's request.
  int reader(std::size_t file, std::int64_t stripe) const;
};

/// The answer to each request. They are those of `ranks`, in ascending order, or if that is empty,
/// of all ranks. Throws IoError for a wanted file that no rank sees.
std::vector<StripeReaders> assign_stripes(const std::vector<StripeRequest>& requests,
                                          std::span<const int> ranks = {});

}  // namespace shardwright
