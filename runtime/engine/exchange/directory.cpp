#include "runtime/engine/exchange/directory.h"

#include <algorithm>
#include <map>

#include "shard/binary.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

// A rank starts or stops wanting stripes.
struct Edge {
  std::int64_t stripe;
  bool opens;
  int rank;
  std::size_t wish;
  // NOLINTNEXTLINE(modernize-use-nullptr): clang-tidy 14 misreads a defaulted comparison.
  auto operator<=>(const Edge&) const = default;
};

struct WantedFile {
  std::vector<int> viewers;
  std::vector<Edge> edges;
};

class Assigner {
 public:
  explicit Assigner(std::size_t ranks) : runs_(ranks) {}

  void sweep(std::string_view path, WantedFile& file) {
    if (file.viewers.empty() && !file.edges.empty()) {
      fail<IoError>("{}: cannot open: No such file or directory, on any of the {} ranks",
                    printable(path), runs_.size());
    }
    std::sort(file.edges.begin(), file.edges.end());
    std::map<int, std::size_t> wishes_by_rank;
    std::int64_t begin = 0;
    for (const Edge& edge : file.edges) {
      if (edge.stripe > begin && !wishes_by_rank.empty())
        assign({begin, edge.stripe}, wishes_by_rank, file.viewers);
      begin = edge.stripe;
      if (edge.opens) {
        wishes_by_rank.emplace(edge.rank, edge.wish);
      } else {
        wishes_by_rank.erase(edge.rank);
      }
    }
  }

  Directories finish() {
    for (std::vector<Directory::Run>& runs : runs_) {
      BinaryWriter out;
      std::map<std::size_t, std::size_t> own_numbers;
      std::vector<std::size_t> used;
      out.number(runs.size());
      for (Directory::Run& run : runs) {
        const auto known = own_numbers.emplace(run.team, used.size());
        if (known.second) used.push_back(run.team);
        run.team = known.first->second;
        out.fixed(run);
      }
      for (const std::size_t team : used) {
        out.number(teams_[team].members->size());
        for (const int member : *teams_[team].members) out.number(member);
      }
      result_.encoded.push_back(out.take());
    }
    return std::move(result_);
  }

 private:
  struct Team {
    const std::vector<int>* members;
    std::int64_t turns = 0;
  };

  void assign(StripeRange stripes, const std::map<int, std::size_t>& wishes_by_rank,
              const std::vector<int>& viewers) {
    std::vector<int> members;
    for (const auto& wish : wishes_by_rank) {
      if (std::binary_search(viewers.begin(), viewers.end(), wish.first))
        members.push_back(wish.first);
    }
    if (members.empty()) members = viewers;
    const auto known = numbers_.emplace(std::move(members), teams_.size());
    // Teams start at different members, or the lowest ranks would get all the short runs.
    if (known.second) teams_.push_back({&known.first->first, std::ssize(teams_)});
    Team& team = teams_[known.first->second];
    for (const auto& [rank, wish] : wishes_by_rank)
      runs_[rank].push_back({wish, stripes, known.first->second, team.turns});
    const std::int64_t count = stripes.end - stripes.begin;
    team.turns += count;
    result_.stripes += count;
  }

  std::map<std::vector<int>, std::size_t> numbers_;
  std::vector<Team> teams_;
  std::vector<std::vector<Directory::Run>> runs_;
  Directories result_;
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

std::string encode_wishes(const std::vector<FileWish>& wishes, std::int64_t direct_bytes) {
  BinaryWriter out;
  out.integer(direct_bytes);
  for (const FileWish& wish : wishes) {
    out.text(wish.path);
    out.fixed(wish.is_visible);
    out.number(wish.wanted.size());
    for (const StripeRange& range : wish.wanted) out.fixed(range);
  }
  return out.take();
}

Directories assign_stripes(const std::vector<std::string>& wishes) {
  std::map<std::string_view, WantedFile> files;
  std::int64_t direct_bytes = 0;
  for (int rank = 0; rank < std::ssize(wishes); ++rank) {
    BinaryReader in(wishes[rank]);
    direct_bytes += in.integer();
    for (std::size_t wish = 0; !in.done(); ++wish) {
      WantedFile& file = files[in.text()];
      if (in.fixed<bool>()) file.viewers.push_back(rank);
      for (std::uint64_t left = in.number(); left > 0; --left) {
        const auto range = in.fixed<StripeRange>();
        file.edges.push_back({range.begin, true, rank, wish});
        file.edges.push_back({range.end, false, rank, wish});
      }
    }
  }
  Assigner assigner(wishes.size());
  for (auto& [path, file] : files) assigner.sweep(path, file);
  Directories made = assigner.finish();
  made.direct_bytes = direct_bytes;
  return made;
}

Directory::Directory(std::string_view encoded) {
  BinaryReader in(encoded);
  for (std::uint64_t left = in.number(); left > 0; --left) runs_.push_back(in.fixed<Run>());
  while (!in.done()) {
    std::vector<int>& team = teams_.emplace_back(in.number());
    for (int& member : team) member = static_cast<int>(in.number());
  }
  std::stable_sort(runs_.begin(), runs_.end(),
                   [](const Run& a, const Run& b) { return a.file < b.file; });
}

int Directory::reader(std::size_t file, std::int64_t stripe) const {
  const Run& run = *std::partition_point(runs_.begin(), runs_.end(), [&](const Run& other) {
    return std::tie(other.file, other.stripes.end) <= std::tie(file, stripe);
  });
  const std::vector<int>& team = teams_[run.team];
  return team[(run.first_turn + stripe - run.stripes.begin) % std::ssize(team)];
}

}  // namespace shardwright
