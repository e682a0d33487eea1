#include "testing/referee.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>

#include "runtime/group/transport/outcome.h"

namespace shardwright::kit {
namespace {

using namespace std::chrono_literals;

// Long enough to merge the ranks' equal findings, and short enough to print them before a crash.
constexpr auto kMergeTime = 200ms;
// After a fatal failure the test is lost, and the others probably wait for the rank that had it.
constexpr auto kGraceTime = 5s;
constexpr auto kAnswerTime = 3s;

void print(const std::string& text) {
  std::fwrite(text.data(), 1, text.size(), stdout);
  std::fflush(stdout);
}

bool is_complete(const std::vector<std::string>& by_rank) {
  return std::find(by_rank.begin(), by_rank.end(), "") == by_rank.end();
}

/// A line for each distinct text, with the ranks that gave it.
std::string tabulate(const std::vector<std::string>& by_rank) {
  std::map<std::string, std::vector<int>> ranks;
  for (int rank = 0; rank < std::ssize(by_rank); ++rank) ranks[by_rank[rank]].push_back(rank);
  std::string lines;
  for (int rank = 0; rank < std::ssize(by_rank); ++rank) {
    const std::vector<int>& alike = ranks[by_rank[rank]];
    if (alike[0] == rank) lines += "\n  " + describe_ranks(alike) + ": " + by_rank[rank];
  }
  return lines;
}

}  // namespace

void end_job(Channel& channel, const std::string& reason) {
  alarm(10);  // In case the output or MPI is stuck too.
  print("[  FAILED  ] " + reason + "\nEnding the job; later tests have not run.\n");
  channel.end_job(EXIT_FAILURE);
  std::_Exit(EXIT_FAILURE);
}

Referee::Referee(Channel& channel, bool patient)
    : channel_(channel), patient_(patient), arrivals_(channel.size()), answers_(channel.size()) {}

void Referee::take(int sender, Message message) {
  if (message.kind == Message::Kind::finding) {
    add_finding(sender, std::move(message));
  } else if (message.kind == Message::Kind::here) {
    answers_[sender] = std::move(message.text);
  } else if (reason_.empty()) {
    arrivals_[sender] = std::move(message.text);
    if (is_complete(arrivals_)) conclude();
  }
}

void Referee::add_finding(int sender, Message message) {
  verdict_.severity = std::max(verdict_.severity, message.severity);
  if (message.severity == Severity::fatal && !first_to_bail_out_) {
    first_to_bail_out_ = sender;
    bailed_out_at_ = Clock::now();
  }
  if (unprinted_.empty()) print_at_ = Clock::now() + kMergeTime;
  for (Finding& finding : unprinted_) {
    const auto place = std::lower_bound(finding.ranks.begin(), finding.ranks.end(), sender);
    if (finding.text != message.text || (place != finding.ranks.end() && *place == sender))
      continue;
    finding.ranks.insert(place, sender);
    return;
  }
  unprinted_.push_back({message.severity, std::move(message.text), {sender}});
}

void Referee::print_findings() {
  for (const Finding& finding : unprinted_) {
    const std::string text =
        std::string(finding.severity == Severity::skipped ? "Skipped" : "Failure") + " on " +
        describe_ranks(finding.ranks) + " at " + finding.text + "\n";
    print(text);
    verdict_.text += text;
  }
  unprinted_.clear();
}

void Referee::conclude() {
  print_findings();
  if (std::count(arrivals_.begin(), arrivals_.end(), arrivals_[0]) != channel_.size()) {
    end_job(channel_, "The ranks are not running the same tests:" + tabulate(arrivals_));
  }
  for (int rank = 0; rank < channel_.size(); ++rank) verdict_.send(channel_, rank);
  verdict_ = {Message::Kind::verdict};
  first_to_bail_out_.reset();
  std::fill(arrivals_.begin(), arrivals_.end(), "");
}

void Referee::tick(const std::string& activity, Clock::time_point deadline) {
  const Clock::time_point now = Clock::now();
  if (now > print_at_) print_findings();
  if (patient_) return;
  if (!reason_.empty()) {
    if (is_complete(answers_) || now > asked_at_ + kAnswerTime) give_up();
  } else if (first_to_bail_out_ && channel_.size() > 1 && now > bailed_out_at_ + kGraceTime) {
    ask_where(activity + " did not end within " + std::to_string(kGraceTime.count()) +
              " s of a fatal failure on rank " + std::to_string(*first_to_bail_out_) + ":");
  } else if (now > deadline) {
    ask_where(activity + " did not end by its deadline (SHARDWRIGHT_TEST_DEADLINE):");
  }
}

void Referee::ask_where(std::string reason) {
  reason_ = std::move(reason);
  asked_at_ = Clock::now();
  for (int rank = 0; rank < channel_.size(); ++rank) {
    if (arrivals_[rank].empty()) {
      Message{Message::Kind::where}.send(channel_, rank);
    } else {
      answers_[rank] = "left it, and waits for the others";
    }
  }
}

void Referee::give_up() {
  print_findings();
  std::replace(answers_.begin(), answers_.end(), std::string(), std::string("does not answer"));
  end_job(channel_, reason_ + tabulate(answers_));
}

}  // namespace shardwright::kit
