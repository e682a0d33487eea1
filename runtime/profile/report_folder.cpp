#include "runtime/profile/report_folder.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <thread>

#include "formats/store/paths.h"
#include "formats/store/store.h"
#include "runtime/profile/report_files.h"
#include "runtime/profile/wording.h"
#include "shard/binary.h"
#include "shard/fail.h"

namespace shardwright::profile {
namespace {

constexpr std::chrono::seconds kLongestWait(2);

// Says whether it came about in time.
template <class Condition>
bool wait_for(const Condition& holds) {
  const auto start = std::chrono::steady_clock::now();
  while (!holds()) {
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited > kLongestWait) return false;
    std::this_thread::sleep_for(std::chrono::microseconds(200) + waited / 8);
  }
  return true;
}

// Tells this job's files from those that an earlier one left.
std::string job_name() {
  for (const char* variable : {"TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE", "SLURM_JOB_ID"}) {
    if (const char* value = std::getenv(variable)) return printable(value);
  }
  return {};
}

Json read_ranks(const std::vector<std::string>& paths, int ranks) {
  Json reports = Json::array();
  for (const std::string& path : paths) {
    try {
      const auto file = posix_store().open(path);
      Json report = Json::parse(file->read_string(0, file->size()));
      if (report.at("job") != job_name() || report.at("ranks") != ranks) continue;
      report.erase("job");
      reports.push_back(std::move(report));
    } catch (const std::exception&) {
      // Its rank has started another scope, or it is no file of ours. The verdict has the count.
    }
  }
  return reports;
}

// Not through stdio, whose lock a held thread may have.
void print_lines(const std::string& lines, const std::string& folder) {
  const std::string text = fmt::format("{} See {}/index.html\n", lines, printable(folder));
  [[maybe_unused]] const auto written = ::write(STDERR_FILENO, text.data(), text.size());
}

std::string verdict_lines(const Json& ranks) {
  const auto [peak, growth, rest] = verdict(ranks);
  return fmt::format("shardwright: {}\nshardwright: {}\nshardwright: {}", printable(peak),
                     printable(growth), printable(rest));
}

}  // namespace

Seat seat_from_launcher() {
  // The innermost launcher first.
  for (const auto& [rank_variable, size_variable] :
       {std::pair{"RANK", "WORLD_SIZE"},
        {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
        {"PMI_RANK", "PMI_SIZE"},
        {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"}}) {
    const char* rank = std::getenv(rank_variable);
    const char* size = std::getenv(size_variable);
    if (rank == nullptr || size == nullptr) continue;
    const Seat seat{std::atoi(rank), std::atoi(size)};
    if (seat.rank >= 0 && seat.rank < seat.ranks) return seat;
  }
  return {};
}

ReportFolder::ReportFolder(const std::string& path, Seat seat) : seat_(seat) {
  if (path.empty() || path.find('\0') != std::string::npos)
    fail<UsageError>("a memory profile needs a folder, not {}", quote(path));
  // The program may change its directory inside the scope.
  path_ = absolute_path(path);
  while (path_.size() > 1 && path_.ends_with('/')) path_.pop_back();
}

std::string ReportFolder::rank_path(int rank) const {
  return fmt::format("{}/ranks/{}.json", path_, rank);
}

void ReportFolder::prepare() const {
  posix_store().make_directories(path_ + "/ranks");
  // A folder that cannot be written is better found now than after the run.
  const std::string probe = fmt::format("{}/.probe-{}", path_, seat_.rank);
  replace_file(probe, "");
  posix_store().remove(probe);
  posix_store().remove(rank_path(seat_.rank));
}

void ReportFolder::replace_file(const std::string& path, std::string_view text) const {
  Store& files = posix_store();
  const std::string partial = fmt::format("{}/.partial-{}-{}", path_, seat_.rank, getpid());
  files.remove(partial);
  const auto file = files.create(partial, 0);
  file->write(0, bytes_of(text));
  file->finish(false);
  files.rename(partial, path, true);
}

ReportFolder::Listing ReportFolder::list_ranks() const {
  Listing listing;
  for (const std::string& name : posix_store().list(path_ + "/ranks")) {
    const int rank = std::atoi(name.c_str());
    if (rank < 0 || rank >= seat_.ranks || name != fmt::format("{}.json", rank)) continue;
    try {
      listing[rank] = posix_store().open(rank_path(rank))->version();
    } catch (const IoError&) {
      // Its rank has just started another scope.
    }
  }
  return listing;
}

// One rank at a time joins the files, and looks again once it has let go of the lock. So the others
// can leave at once, and the work does not grow with the square of their number.
Json ReportFolder::join_ranks(Patience patience) const {
  for (Json ranks = Json::array();; patience = Patience::none) {
    Lock lock;
    const auto take_lock = [&] {
      if (seat_.ranks > 1) lock = posix_store().lock(path_ + "/ranks/.lock");
      return lock.state != Lock::State::busy;
    };
    if (patience != Patience::none) {
      wait_for(take_lock);
    } else if (!take_lock()) {
      return ranks;
    }
    if (patience == Patience::for_ranks)
      wait_for([&] { return std::ssize(list_ranks()) == seat_.ranks; });
    const Listing joined = list_ranks();
    std::vector<std::string> paths;
    for (const auto& [rank, version] : joined) paths.push_back(rank_path(rank));
    ranks = read_ranks(paths, seat_.ranks);
    if (ranks.empty()) return ranks;
    for (const ReportFile& file : report_files(ranks))
      replace_file(path_ + "/" + file.name, file.text);
    lock = {};
    if (list_ranks() == joined) return ranks;
  }
}

void ReportFolder::publish(const RankReport& report) const {
  Json own = report.json;
  own["job"] = job_name();
  posix_store().make_directories(path_ + "/ranks");
  replace_file(rank_path(seat_.rank), json_text(own));

  if (own.at("ending") == "limit") {
    print_lines(verdict_lines(Json::array({own})), path_);
    join_ranks(Patience::for_lock);
  } else if (seat_.rank == 0) {
    const Json ranks = join_ranks(Patience::for_ranks);
    print_lines(verdict_lines(ranks.empty() ? Json::array({own}) : ranks), path_);
  } else {
    join_ranks(Patience::none);
    // Rank 0 may be killed before it can speak.
    if (own.at("ending") == "exception") {
      print_lines(
          fmt::format("shardwright: An exception ended rank {}'s memory profile.", seat_.rank),
          path_);
    }
  }
}

}  // namespace shardwright::profile
