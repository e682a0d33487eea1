#pragma once

#include <string>
#include <vector>

namespace shardwright {

// Who reads which stripe of which file. A stripe goes to a rank that wants it and sees the file, if
// there is one, so bytes that only one rank wants never cross the network.

/// Stripes `begin` to `end`.
struct StripeRange {
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

/// What one rank has to do with one file.
struct FileWish {
  std::string path;
  bool is_visible = false;
  /// Ascending and apart.
  std::vector<StripeRange> wanted;
};

/// Stripe numbers, in any order and with repeats, as ranges.
std::vector<StripeRange> ranges_of(std::vector<std::int64_t> stripes);
/// `direct_bytes` is what the rank would read of these files on its own.
std::string encode_wishes(const std::vector<FileWish>& wishes, std::int64_t direct_bytes = 0);

struct Directories {
  /// For each rank, what Directory takes.
  std::vector<std::string> encoded;
  /// Summed over the ranks.
  std::int64_t direct_bytes = 0;
  /// How many are wanted by any rank.
  std::int64_t stripes = 0;
};

/// From each rank's encoded wishes. Throws IoError for a wanted file that no rank sees.
Directories assign_stripes(const std::vector<std::string>& wishes);

/// The readers of the stripes that one rank wants.
class Directory {
 public:
  explicit Directory(std::string_view encoded);
  /// `file` is a position among that rank's wishes.
  int reader(std::size_t file, std::int64_t stripe) const;

  /// Stripes that the members of a team read in turn.
  struct Run {
    std::size_t file = 0;
    StripeRange stripes;
    std::size_t team = 0;
    std::int64_t first_turn = 0;
  };

 private:
  std::vector<Run> runs_;
  std::vector<std::vector<int>> teams_;
};

}  // namespace shardwright
