#include "runtime/engine/exchange/stripe_readers.h"

#include <algorithm>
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
  explicit Assigner(std::size_t ranks) : answers_(ranks) {}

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

  std::vector<StripeReaders> finish(double direct_stripes) {
    // Each rank is told only of the teams that read for it.
    for (StripeReaders& answer : answers_) {
      std::ranges::stable_sort(answer.runs, {}, &StripeReaders::Run::file);
      std::map<std::size_t, std::size_t> own_numbers;
      for (StripeReaders::Run& run : answer.runs) {
        const auto known = own_numbers.emplace(run.team, answer.teams.size());
        if (known.second) answer.teams.push_back(*teams_[run.team].members);
        run.team = known.first->second;
      }
      answer.sharing_pays = direct_stripes > kLeastOverlap * static_cast<double>(wanted_stripes_);
    }
    return std::move(answers_);
  }

 private:
  struct Team {
    const std::vector<int>* members;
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
    const auto known = numbers_.emplace(std::move(members), teams_.size());
    // Teams start at different members, or the lowest ranks would get all the short runs.
    if (known.second) teams_.push_back({&known.first->first, std::ssize(teams_)});
    Team& team = teams_[known.first->second];
    for (const auto& [rank, position] : askers)
      answers_[rank].runs.push_back({position, stripes, known.first->second, team.turns});
    const std::int64_t count = stripes.end - stripes.begin;
    team.turns += count;
    wanted_stripes_ += count;
  }

  std::map<std::vector<int>, std::size_t> numbers_;
  std::vector<Team> teams_;
  std::vector<StripeReaders> answers_;
  std::int64_t wanted_stripes_ = 0;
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

std::vector<StripeReaders> assign_stripes(const std::vector<StripeRequest>& requests,
                                          std::int64_t stripe_size) {
  std::map<std::string_view, WantedFile> files;
  std::int64_t direct_bytes = 0;
  for (int rank = 0; rank < std::ssize(requests); ++rank) {
    direct_bytes += requests[rank].direct_bytes;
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
  Assigner assigner(requests.size());
  for (auto& [path, file] : files) assigner.sweep(path, file);
  return assigner.finish(static_cast<double>(direct_bytes) / static_cast<double>(stripe_size));
}

int StripeReaders::reader(std::size_t file, std::int64_t stripe) const {
  const Run& run = *std::partition_point(runs.begin(), runs.end(), [&](const Run& other) {
    return std::tie(other.file, other.stripes.end) <= std::tie(file, stripe);
  });
  const std::vector<int>& team = teams[run.team];
  return team[(run.first_turn + stripe - run.stripes.begin) % std::ssize(team)];
}

}  // namespace shardwright
