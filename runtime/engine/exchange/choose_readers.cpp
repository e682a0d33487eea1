#include "runtime/engine/exchange/choose_readers.h"

#include <map>

#include "runtime/engine/exchange/read_survey.h"

namespace shardwright {
namespace {

// Up to here rank 0 chooses for all files, which lets it even out the ranks' shares across them.
constexpr int kMostRanksForOneChooser = 64;

// What each rank that has named a file says of it.
using Askers = std::map<int, StripeRequest::File>;
// By path: the answer to a request for that file alone.
using ReadersByFile = std::map<std::string, StripeReaders>;

void choose_for_file(const std::string& path, Askers askers,
                     std::map<int, ReadersByFile>& answers) {
  std::vector<int> ranks;
  std::vector<StripeRequest> requests;
  for (auto& [rank, file] : askers) {
    ranks.push_back(rank);
    file.path = path;
    requests.push_back({{std::move(file)}});
  }
  std::vector<StripeReaders> chosen = assign_stripes(requests, ranks);
  // Files start at different members, or the lowest ranks would get all the short ones.
  const auto start = static_cast<std::int64_t>(std::hash<std::string>()(path) >> 40);
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    for (StripeReaders::Run& run : chosen[i].runs) run.first_turn += start;
    if (!chosen[i].runs.empty()) answers[ranks[i]][path] = std::move(chosen[i]);
  }
}

StripeReaders join_answers(const StripeRequest& request, std::map<int, ReadersByFile> answers) {
  ReadersByFile by_file;
  for (auto& [chooser, some] : answers) by_file.merge(some);
  StripeReaders all;
  for (std::size_t position = 0; position < request.files.size(); ++position) {
    StripeReaders& one = by_file[request.files[position].path];
    for (const StripeReaders::Run& run : one.runs)
      all.runs.push_back({position, run.stripes, all.teams.size() + run.team, run.first_turn});
    all.teams.insert(all.teams.end(), one.teams.begin(), one.teams.end());
  }
  return all;
}

}  // namespace

// Each file falls to one rank, which counts the stripes that anybody wants of it.
bool sharing_pays(Communicator& group, const StripeRequest& own, std::int64_t stripe_size) {
  struct Bytes {
    std::int64_t direct = 0;
    std::int64_t shared = 0;
  };
  const auto count = [&] {
    std::map<std::string, std::vector<StripeRange>> files;
    for (const StripeRequest::File& file : own.files) files[file.path] = file.wanted;
    Bytes bytes{own.direct_bytes};
    for (const auto& [path, wanted] :
         group.reduce_by_key(kPlanningReads, std::move(files), unite_ranges)) {
      for (const StripeRange& range : wanted)
        bytes.shared += (range.end - range.begin) * stripe_size;
    }
    return bytes;
  };
  const Bytes all = group.reduce(kPlanningReads, count, [](Bytes& sum, Bytes later) {
    sum = {sum.direct + later.direct, sum.shared + later.shared};
  });
  return static_cast<double>(all.direct) > kLeastOverlap * static_cast<double>(all.shared);
}

// In a large group each file falls to one rank, which hears only from the ranks that name it.
StripeReaders choose_readers(Communicator& group, StripeRequest own) {
  if (group.size() <= kMostRanksForOneChooser) {
    return group.scatter(
        kPlanningReads, [&] { return std::move(own); },
        [](const std::vector<StripeRequest>& all) { return assign_stripes(all); });
  }
  std::map<int, ReadersByFile> answers;
  group.together(kPlanningReads, [&] {
    std::map<std::string, Askers> files;
    for (const StripeRequest::File& file : own.files)
      files[file.path][group.rank()] = {"", file.is_visible, file.wanted};
    const auto unite = [](Askers& all, Askers&& more) { all.merge(more); };
    for (auto& [path, askers] : group.reduce_by_key(kPlanningReads, std::move(files), unite)) {
      choose_for_file(path, std::move(askers), answers);
      group.pulse();
    }
  });
  StripeReaders readers;
  group.together(kPlanningReads, [&] {
    readers = join_answers(
        own, group.send_to_peers(kPlanningReads, std::move(answers), Collectives::Way::relayed));
  });
  return readers;
}

}  // namespace shardwright
