#pragma once

#include <cstdint>
#include <string>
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
  std::vector<std::vector<int>> teams;
  /// Whether all ranks together read clearly less this way than each on its own.
  bool sharing_pays = false;

  /// `file` is a position in that rank's request.
  int reader(std::size_t file, std::int64_t stripe) const;
};

/// The answer to each rank's request, for stripes of `stripe_size` bytes. Throws IoError for a
/// wanted file that no rank sees.
std::vector<StripeReaders> assign_stripes(const std::vector<StripeRequest>& requests,
                                          std::int64_t stripe_size);

}  // namespace shardwright
