#include "runtime/group/transport/failures.h"

#include <algorithm>
#include <array>
#include <iterator>

#include "shard/fail.h"

namespace shardwright {
namespace {

constexpr std::size_t kLongestDescription = 60;
// More than such a description has room for.
constexpr std::size_t kMostRuns = 32;
constexpr std::size_t kMostCauses = 3;

void append_run(std::vector<std::pair<int, int>>& runs, std::pair<int, int> run) {
  if (!runs.empty() && runs.back().second + 1 == run.first) {
    runs.back().second = run.second;
  } else if (runs.size() < kMostRuns) {
    runs.push_back(run);
  }
}

}  // namespace

RankSet::RankSet(std::span<const int> ascending) : size_(static_cast<int>(ascending.size())) {
  for (const int rank : ascending) append_run(runs_, {rank, rank});
}

void RankSet::add(const RankSet& other) {
  std::vector<std::pair<int, int>> all;
  std::ranges::merge(runs_, other.runs_, std::back_inserter(all));
  runs_.clear();
  for (const std::pair<int, int>& run : all) append_run(runs_, run);
  size_ += other.size_;
}

std::string RankSet::describe() const {
  std::string text = size_ == 1 ? "rank " : "ranks ";
  int shown = 0;
  for (const auto& [first, last] : runs_) {
    if (text.size() > kLongestDescription) break;
    text += fmt::format("{}{}", shown == 0 ? "" : ", ", first);
    if (last > first) text += fmt::format("-{}", last);
    shown += last - first + 1;
  }
  return shown < size_ ? text + fmt::format(" and {} more", size_ - shown) : text;
}

std::string describe_ranks(std::span<const int> ascending) { return RankSet(ascending).describe(); }

Failures::Failures(int rank, const Outcome& outcome) {
  if (outcome.is_error())
    causes_.push_back({outcome.kind, outcome.text, RankSet(std::array{rank})});
}

Failures::Failures(const Outcome& of_group) : of_group_({of_group.kind, of_group.text}) {}

void Failures::append(Failures&& later) {
  for (Cause& cause : later.causes_) {
    if (const auto same = std::ranges::find(causes_, cause.text, &Cause::text);
        same != causes_.end()) {
      same->ranks.add(cause.ranks);
    } else if (causes_.size() < kMostCauses) {
      causes_.push_back(std::move(cause));
    } else {
      others_.add(cause.ranks);
    }
  }
  others_.add(later.others_);
  if (!of_group_) of_group_ = std::move(later.of_group_);
}

Outcome Failures::summary(int ranks) const {
  if (causes_.empty()) {
    return of_group_ ? Outcome{of_group_->first, of_group_->second}
                     : Outcome{Outcome::Kind::error, "a rank has cancelled the call"};
  }
  if (causes_[0].ranks.size() == ranks) return {causes_[0].kind, causes_[0].text};
  Outcome combined{causes_[0].kind, {}};
  for (const Cause& cause : causes_) {
    combined.text += fmt::format("{}{}: {}", combined.text.empty() ? "" : "\n",
                                 cause.ranks.describe(), cause.text);
  }
  if (others_.size() > 0) combined.text += fmt::format("\n{} failed too", others_.describe());
  return combined;
}

}  // namespace shardwright
