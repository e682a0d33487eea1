#pragma once

#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "runtime/group/transport/outcome.h"

namespace shardwright {

/// Some ranks, as far as a message would show them: the lowest few runs, and how many there are.
class RankSet {
 public:
  RankSet() = default;
  explicit RankSet(std::span<const int> ascending);

  int size() const { return size_; }
  /// Of a set that has none of these ranks.
  void add(const RankSet& other);
  /// As describe_ranks().
  std::string describe() const;
  auto fields() { return std::tie(runs_, size_); }

 private:
  std::vector<std::pair<int, int>> runs_;  // The first and the last rank of each.
  int size_ = 0;
};

/// What went wrong on some consecutive ranks in one round. Its size does not grow with their
/// number.
class Failures {
 public:
  Failures() = default;
  /// Of one rank, whose work has ended with an error or has been cancelled.
  Failures(int rank, const Outcome& outcome);
  /// An error that is no one rank's, as when their values cannot be merged. It counts only if the
  /// work of all ranks has succeeded.
  explicit Failures(const Outcome& of_group);

  void append(Failures&& later);
  /// One error that tells of them all, in a group of `ranks`.
  Outcome summary(int ranks) const;
  auto fields() { return std::tie(causes_, others_, of_group_); }

 private:
  struct Cause {
    Outcome::Kind kind = Outcome::Kind::error;
    std::string text;
    RankSet ranks;
  };

  std::vector<Cause> causes_;
  /// Those whose causes there was no room for.
  RankSet others_;
  std::optional<std::pair<Outcome::Kind, std::string>> of_group_;
};

}  // namespace shardwright
