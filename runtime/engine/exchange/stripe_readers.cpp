#include "runtime/engine/exchange/stripe_readers.h"

#include <algorithm>
#include <iterator>
#include <map>

#include "shard/fail.h"

namespace shardwright {
namespace {

// A rank starts or stops wanting stripes.
struct Edge {
  std::int64_t stripe;
  bool opens;
  int rank;
  std::size_t position;  // Of the file, in the rank's request.
  // NOLINTNEXTLINE(modernize-use-nullptr): clang-tidy 14 misreads a defaulted comparison.
  auto operator<=>(const Edge&) const = default;
};

struct WantedFile {
  std::vector<int> viewers;
  std::vector<Edge> edges;
};

class Assigner {
 public:
  Assigner(std::size_t requests, std::span<const int> ranks) : answers_(requests), ranks_(ranks) {}

  // Goes through a file from edge to edge. Between two edges the same ranks want every stripe.
  void sweep(std::string_view path, WantedFile& file) {
    if (file.viewers.empty() && !file.edges.empty()) {
      fail<IoError>("{}: cannot open: No such file or directory, on any of the {} ranks",
                    printable(path), answers_.size());
    }
    std::sort(file.edges.begin(), file.edges.end());
    std::map<int, std::size_t> askers;
    std::int64_t begin = 0;
    for (const Edge& edge : file.edges) {
      if (edge.stripe > begin && !askers.empty())
        assign({begin, edge.stripe}, askers, file.viewers);
      begin = edge.stripe;
      if (edge.opens) {
        askers.emplace(edge.rank, edge.position);
      } else {
        askers.erase(edge.rank);
      }
    }
  }

  std::vector<StripeReaders> finish() {
    // Each rank is told only of the teams that read for it.
    for (StripeReaders& answer : answers_) {
      std::ranges::stable_sort(answer.runs, {}, &StripeReaders::Run::file);
      std::map<std::size_t, std::size_t> own_numbers;
      for (StripeReaders::Run& run : answer.runs) {
        const auto known = own_numbers.emplace(run.team, answer.teams.size());
        if (known.second) answer.teams.push_back(teams_[run.team].members);
        run.team = known.first->second;
      }
    }
    return std::move(answers_);
  }

 private:
  struct BusyTeam {
    Team members;
    std::int64_t turns = 0;
  };

  void assign(StripeRange stripes, const std::map<int, std::size_t>& askers,
              const std::vector<int>& viewers) {
    std::vector<int> members;
    for (const auto& asker : askers) {
      if (std::binary_search(viewers.begin(), viewers.end(), asker.first))
        members.push_back(asker.first);
    }
    if (members.empty()) members = viewers;
    for (int& member : members) member = ranks_.empty() ? member : ranks_[member];
    const auto known = numbers_.emplace(std::move(members), teams_.size());
    // Teams start at different members, or the lowest ranks would get all the short runs.
    if (known.second) teams_.push_back({Team(known.first->first), std::ssize(teams_)});
    BusyTeam& team = teams_[known.first->second];
    for (const auto& [rank, position] : askers)
      answers_[rank].runs.push_back({position, stripes, known.first->second, team.turns});
    team.turns += stripes.end - stripes.begin;
  }

  std::map<std::vector<int>, std::size_t> numbers_;
  std::vector<BusyTeam> teams_;
  std::vector<StripeReaders> answers_;
  std::span<const int> ranks_;
};

}  // namespace

std::vector<StripeRange> ranges_of(std::vector<std::int64_t> stripes) {
  std::sort(stripes.begin(), stripes.end());
  std::vector<StripeRange> ranges;
  for (const std::int64_t stripe : stripes) {
    if (ranges.empty() || stripe > ranges.back().end) ranges.push_back({stripe, stripe});
    ranges.back().end = stripe + 1;
  }
  return ranges;
}

void unite_ranges(std::vector<StripeRange>& ranges, const std::vector<StripeRange>& more) {
  std::vector<StripeRange> all;
  std::ranges::merge(ranges, more, std::back_inserter(all), {}, &StripeRange::begin,
                     &StripeRange::begin);
  ranges.clear();
  for (const StripeRange& range : all) {
    if (ranges.empty() || range.begin > ranges.back().end) ranges.push_back(range);
    ranges.back().end = std::max(ranges.back().end, range.end);
  }
}

std::vector<StripeReaders> assign_stripes(const std::vector<StripeRequest>& requests,
                                          std::span<const int> ranks) {
  std::map<std::string_view, WantedFile> files;
  for (int rank = 0; rank < std::ssize(requests); ++rank) {
    for (std::size_t position = 0; position < requests[rank].files.size(); ++position) {
      const auto& [path, is_visible, wanted] = requests[rank].files[position];
      WantedFile& file = files[path];
      if (is_visible) file.viewers.push_back(rank);
      for (const StripeRange& range : wanted) {
        file.edges.push_back({range.begin, true, rank, position});
        file.edges.push_back({range.end, false, rank, position});
      }
    }
  }
  Assigner assigner(requests.size(), ranks);
  for (auto& [path, file] : files) assigner.sweep(path, file);
  return assigner.finish();
}

int StripeReaders::reader(std::size_t file, std::int64_t stripe) const {
  const Run& run = *std::partition_point(runs.begin(), runs.end(), [&](const Run& other) {
    return std::tie(other.file, other.stripes.end) <= std::tie(file, stripe);
  });
  return teams[run.team].member_for(run.first_turn + stripe - run.stripes.begin);
}

Team::Team(std::span<const int> ranks) : size_(static_cast<int>(ranks.size())) {
  for (int first = 0, end = 0; first < size_; first = end) {
    const int step = first + 1 < size_ ? ranks[first + 1] - ranks[first] : 0;
    for (end = first + 1; end < size_ && ranks[end] - ranks[end - 1] == step;) ++end;
    runs_.push_back({ranks[first], step, first});
  }
}

int Team::member_for(std::int64_t turn) const {
  const auto position = static_cast<int>(turn % size_);
  const Run& run = *std::prev(std::ranges::upper_bound(runs_, position, {}, &Run::position));
  return run.first + (position - run.position) * run.step;
}

}  // namespace shardwright
