// The protocol of a round, which every collective is.
//
// 1. Each rank does its work, and sends rank 0 the outcome: a result, or the error that it met.
// 2. Rank 0 waits for them all. At the first error it tells every rank to stop, and a rank hears
//    that the next time that its work calls pulse().
// 3. Rank 0 sends all ranks one answer: its decision, or an error that sums up theirs.
//
// So all ranks leave a round in the same way. A rank that is busy sends heartbeats. One that has
// been silent for the timeout is named, and the job is ended, since no exception could reach it.
//
// A round's work may hold rounds of its own. Each outcome carries its depth. If one rank fails in
// the outer round while the others are in an inner one, the answer takes them out of both.
#include "runtime/group/communicator.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <utility>

#include "formats/store/activity.h"
#include "runtime/group/waiting/backoff.h"
#include "runtime/group/waiting/deferred_signals.h"
#include "shard/binary.h"
#include "shard/fail.h"
#include "shard/labels.h"

namespace shardwright {
namespace {

using namespace std::chrono_literals;

// A rank whose own work fails still finishes its transfers, so they rarely need aborting.
constexpr auto kGraceAfterFailure = 2s;
constexpr auto kLongestAbort = 10s;
// MPI may move bytes only while both ends poll.
constexpr auto kEagerTransfer = 200ms;

std::shared_ptr<const std::string> message_of(const Outcome& outcome) {
  return std::make_shared<const std::string>(outcome.encode());
}

void require_sendable(const std::string& text) {
  if (text.size() > Channel::kLongestText)
    fail<UsageError>("the names and plain values of a state exceed {} MiB",
                     Channel::kLongestText >> 20);
}

// A result goes to rank 0 with its phase after it, so that ranks in different calls are found out
// before one's result is taken for another's.
void append_phase(std::string& result, std::string_view phase) {
  result += '\0';
  result += phase;
}

std::vector<std::string> results_of_one_phase(std::vector<Outcome>& outcomes,
                                              std::string_view phase) {
  std::vector<std::string> results;
  for (Outcome& outcome : outcomes) {
    std::string& text = outcome.text;
    const std::size_t end = text.rfind('\0');
    if (const auto found = std::string_view(text).substr(end + 1); found != phase) {
      fail<UsageError>(
          "the ranks are in different collective calls: rank 0 is {}, but rank {} is {}", phase,
          results.size(), found);
    }
    text.resize(end);
    results.push_back(std::move(text));
  }
  return results;
}

}  // namespace

Communicator::Communicator(std::unique_ptr<Channel> channel)
    : Collectives(channel ? channel->rank() : 0, channel ? channel->size() : 1),
      channel_(std::move(channel)),
      outcomes_(rank() == 0 ? size() : 1),
      last_heard_(outcomes_.size()) {}

std::string Communicator::round(std::string_view phase, const Send& work, const Decide& decide) {
  // Later than the other ranks' deadlines, since they can end the whole job.
  const StallWatch::Phase watched(watch_, phase, 2 * timeout_);
  const ActivityListener listener([this] { keep_alive(); });
  const profile::Labelled labelled({.phase = phase});
  if (size() == 1) {
    std::vector<std::string> results{work()};
    return decide(results);
  }
  if (is_abandoned_) fail<UsageError>("this rank left the group in the middle of a call");
  if (outer_failure_) outer_failure_->raise();
  Outcome own;
  ++depth_;
  try {
    own.text = work();
    require_sendable(own.text);
    append_phase(own.text, phase);
  } catch (...) {
    own = Outcome::of_current_exception();
  }
  own.depth = --depth_;
  if (outer_failure_) fail_round(*outer_failure_);
  own.aborts_nccl = std::exchange(has_aborted_nccl_, false);
  std::fill(last_heard_.begin(), last_heard_.end(), clock_.now());
  Outcome answer = rank() == 0 ? lead(phase, std::move(own), decide) : follow(phase, own);
  std::fill(outcomes_.begin(), outcomes_.end(), std::nullopt);
  cancelled_ = false;
  flush(phase);
  if (answer.is_error()) {
    if (answer.aborts_nccl) {
      if (is_adopted_) answer.text += "; the caller's NCCL communicator has been aborted";
      drop_nccl();
    }
    fail_round(std::move(answer));
  }
  return std::move(answer.text);
}

// A rank that answered from an outer round has left that one too, so all others must, even if a
// hook in between catches the error.
void Communicator::fail_round(Outcome failure) {
  outer_failure_ = failure.depth < depth_ ? std::optional(failure) : std::nullopt;
  failure.raise();
}

Outcome Communicator::lead(std::string_view phase, Outcome own, const Decide& decide) {
  if (own.is_error() && !std::exchange(cancelled_, true)) {
    send_to_others({Outcome::Kind::cancelled, {}});
  }
  outcomes_[0] = std::move(own);
  for (Backoff backoff;
       std::find(outcomes_.begin(), outcomes_.end(), std::nullopt) != outcomes_.end();) {
    if (take_message()) continue;
    send_heartbeat_if_due();
    require_live_peers(phase);
    backoff.pause();
  }

  std::vector<Outcome> all;
  for (std::optional<Outcome>& outcome : outcomes_) all.push_back(std::move(*outcome));
  Outcome answer;
  if (auto error = combine_errors(all)) {
    answer = std::move(*error);
    answer.aborts_nccl = std::ranges::any_of(all, &Outcome::aborts_nccl);
  } else {
    try {
      std::vector<std::string> results = results_of_one_phase(all, phase);
      std::string decision = decide(results);
      require_sendable(decision);
      answer.text = std::move(decision);
    } catch (...) {
      answer = Outcome::of_current_exception();
    }
  }
  answer.depth = std::ranges::min_element(all, {}, &Outcome::depth)->depth;
  send_to_others(answer);
  return answer;
}

Outcome Communicator::follow(std::string_view phase, const Outcome& own) {
  channel_->send(0, message_of(own));
  for (Backoff backoff; !outcomes_[0];) {
    if (take_message()) continue;
    require_live_peers(phase);
    backoff.pause();
  }
  return std::move(*outcomes_[0]);
}

void Communicator::require_live_peers(std::string_view phase) {
  watch_.beat();
  if (is_interrupted() && clock_.now() - *interrupted_at_ > kGraceAfterFailure) {
    is_abandoned_ = true;
    fail<Error>("interrupted while {}", phase);
  }
  if (rank() != 0) {
    // Later than rank 0's deadline, since only it can name another rank.
    if (clock_.now() - last_heard_[0] > timeout_ * 3 / 2) give_up("rank 0", phase);
    return;
  }
  std::vector<int> silent;
  const Clock::time_point limit = clock_.now() - timeout_;
  for (int other = 1; other < size(); ++other) {
    if (!outcomes_[other] && last_heard_[other] < limit) silent.push_back(other);
  }
  if (!silent.empty()) give_up(describe_ranks(silent), phase);
}

// Takes at most one, so that nothing of the next round is taken for this one.
bool Communicator::take_message() {
  std::optional<Channel::Message> message = channel_->receive();
  if (!message) return false;
  last_heard_[message->sender] = clock_.now();
  Outcome outcome = Outcome::decode(std::move(message->bytes));
  if (outcome.kind == Outcome::Kind::heartbeat) {
    progress_.note(message->sender, BinaryReader(outcome.text).fixed<std::int64_t>());
    return true;
  }
  if (rank() != 0 && outcome.kind == Outcome::Kind::cancelled) {
    cancelled_ = true;
    return true;
  }
  if (rank() == 0 && outcome.is_error() && !std::exchange(cancelled_, true)) {
    send_to_others({Outcome::Kind::cancelled, {}});
  }
  outcomes_[message->sender] = std::move(outcome);
  return true;
}

void Communicator::send_heartbeat_if_due() {
  progress_.show_if_due();
  const bool reports = rank() != 0 && progress_.is_counting();
  if (Clock::now() - last_heartbeat_ <
      (reports ? std::min(timeout_ / 4, ProgressBoard::kInterval) : timeout_ / 4))
    return;
  last_heartbeat_ = Clock::now();
  const Outcome heartbeat{Outcome::Kind::heartbeat, encode_fixed(progress_.own_count())};
  if (rank() == 0) {
    send_to_others(heartbeat);
  } else {
    channel_->send(0, message_of(heartbeat));
  }
}

void Communicator::send_to_others(const Outcome& outcome) {
  const auto message = message_of(outcome);
  for (int other = 1; other < size(); ++other) channel_->send(other, message);
}

void Communicator::flush(std::string_view phase) {
  const Clock::time_point deadline = clock_.now() + timeout_ * 2;
  for (Backoff backoff; !channel_->all_sent(); backoff.pause()) {
    watch_.beat();
    if (clock_.now() > deadline) give_up(fmt::format("a peer of rank {}", rank()), phase);
  }
}

bool Communicator::is_interrupted() {
  if (!interrupted_at_ &&
      (DeferredSignals::stops_this_thread() || (is_interrupted_ && is_interrupted_())))
    interrupted_at_ = clock_.now();
  return interrupted_at_.has_value();
}

void Communicator::pulse() {
  watch_.beat();
  if (is_interrupted()) fail<Error>("interrupted");
  if (size() == 1) return progress_.show_if_due();
  while (take_message()) {
  }
  if (cancelled_) throw Cancelled{};
  send_heartbeat_if_due();
}

// Unlike pulse() this never throws, since a commit that has begun must run to its end.
void Communicator::keep_alive() try {
  watch_.beat();
  if (size() > 1) send_heartbeat_if_due();
} catch (const Error&) {
  // The round will find the channel broken when it next uses it.
}

void Communicator::transfer(std::string_view phase, Transport& transport,
                            const std::function<std::unique_ptr<Pending>()>& start) {
  std::fill(last_heard_.begin(), last_heard_.end(), clock_.now());
  const Clock::time_point deadline = clock_.now() + timeout_ * 2;
  Clock::time_point last_in_good_health = clock_.now();
  std::optional<Outcome> failure;
  try {
    const std::unique_ptr<Pending> pending = start();
    for (Backoff backoff(kEagerTransfer); !pending->done(); backoff.pause()) {
      if (size() == 1 || take_message()) continue;
      send_heartbeat_if_due();
      require_live_peers(phase);
      const Clock::time_point now = clock_.now();
      if (now > deadline) give_up(fmt::format("a transfer of rank {}", rank()), phase);
      if (!cancelled_) last_in_good_health = now;
      if (&transport == nccl_.get() && now - last_in_good_health > kGraceAfterFailure)
        throw Cancelled{};
    }
  } catch (...) {
    failure = Outcome::of_current_exception();
  }
  if (failure) abort_transfer(transport, *failure);
}

void Communicator::abort_transfer(Transport& transport, const Outcome& cause) {
  // What MPI has been given cannot be taken back, and could land in memory that has been freed.
  if (&transport != nccl_.get())
    end_job(fmt::format("rank {}: {}; ending the job\n", rank(), cause.text));
  abort_nccl();
  has_aborted_nccl_ = true;
  cause.raise();
}

std::vector<std::string> Communicator::exchange_messages(std::string_view phase,
                                                         std::vector<std::string> messages) {
  std::vector<std::string> received(size());
  if (size() == 1) return received;
  const auto exchange = [&](const auto& outgoing, const auto& incoming) {
    std::vector<Transfer> sends;
    std::vector<Transfer> receives;
    for (int step = 1; step < size(); ++step) {
      const int peer = (rank() + step) % size();
      sends.push_back({peer, outgoing(peer)});
      receives.push_back({peer, incoming(peer)});
    }
    transfer(phase, *channel_, [&] { return channel_->exchange(sends, receives); });
  };
  std::vector<std::size_t> sizes_out(size());
  std::vector<std::size_t> sizes_in(size());
  exchange(
      [&](int peer) {
        return std::as_writable_bytes(std::span(&(sizes_out[peer] = messages[peer].size()), 1));
      },
      [&](int peer) { return std::as_writable_bytes(std::span(&sizes_in[peer], 1)); });
  exchange(
      [&](int peer) { return writable_bytes_of(messages[peer]); },
      [&](int peer) { return writable_bytes_of(received[peer].assign(sizes_in[peer], '\0')); });
  return received;
}

// An exception would not do: the silent rank would still hold up MPI_Finalize.
void Communicator::give_up(std::string_view who, std::string_view phase) {
  end_job(fmt::format("{} showed no progress for {:g} s while {}; ending the job\n", who,
                      std::chrono::duration<double>(timeout_).count(), phase));
}

void Communicator::end_job(std::string message) {
  for (std::size_t other = 0; other < outcomes_.size(); ++other) {
    if (!outcomes_[other] || !outcomes_[other]->is_error()) continue;
    message += fmt::format("rank {} had failed before: {}\n", other, outcomes_[other]->text);
    break;
  }
  std::fputs(("shardwright: error: " + message).c_str(), stderr);
  if (nccl_) {
    // On a GPU that has stopped answering, aborting may hang too.
    std::thread([] {
      std::this_thread::sleep_for(kLongestAbort);
      std::_Exit(kFatalStatus);
    }).detach();
    nccl_->abort();
  }
  if (!channel_) std::_Exit(kFatalStatus);
  channel_->end_job(kFatalStatus);
  std::abort();
}

std::string Communicator::deal(
    std::string_view phase, const Send& work,
    const std::function<std::vector<std::string>(std::vector<std::string>&)>& decide) {
  std::vector<std::string> shares;
  const std::string sizes = round(phase, work, [&](std::vector<std::string>& results) {
    shares = decide(results);
    std::vector<std::size_t> all;
    for (const std::string& share : shares) all.push_back(share.size());
    return encode(all);
  });
  std::string own = rank() == 0
                        ? std::move(shares[0])
                        : std::string(decode<std::vector<std::size_t>>(sizes)[rank()], '\0');
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
  for (int other = 1; other < std::ssize(shares); ++other)
    sends.push_back({other, writable_bytes_of(shares[other])});
  if (rank() != 0) receives.push_back({0, writable_bytes_of(own)});
  if (size() > 1) transfer(phase, *channel_, [&] { return channel_->exchange(sends, receives); });
  return own;
}

const Topology& Communicator::topology() {
  if (topology_) return *topology_;
  return topology_.emplace(gather("starting", own_host_cores, find_topology)[rank()]);
}

}  // namespace shardwright
