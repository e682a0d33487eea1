#include "testing/watchdog.h"

#include <utility>

#include "testing/whereabouts.h"

namespace shardwright::kit {

using namespace std::chrono_literals;

Watchdog::Watchdog(Channel& channel, Clock::duration allowance)
    : channel_(channel), allowance_(allowance), deadline_(Clock::now() + allowance) {
  if (channel.rank() == 0) referee_.emplace(channel, allowance == 0s);
  thread_ = std::thread([this] { run(); });
}

Watchdog::~Watchdog() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void Watchdog::report(Severity severity, std::string text) {
  const std::lock_guard lock(mutex_);
  own_findings_ += "\nOn rank " + std::to_string(channel_.rank()) + " at " + text;
  outbox_.push_back({Message::Kind::finding, severity, std::move(text)});
  changed_.notify_all();
}

Message Watchdog::meet(std::string point, std::string next) {
  std::unique_lock lock(mutex_);
  outbox_.push_back({Message::Kind::arrived, Severity::passed, std::move(point)});
  next_activity_ = std::move(next);
  changed_.notify_all();
  changed_.wait(lock, [&] { return !next_activity_; });
  return std::move(verdict_);
}

void Watchdog::set_deadline(Clock::duration from_now) {
  const std::lock_guard lock(mutex_);
  deadline_ = Clock::now() + from_now;
}

void Watchdog::run() {
  std::unique_lock lock(mutex_);
  while (!channel_.all_sent() || !stopping_) {
    for (const Message& message : std::exchange(outbox_, {})) message.send(channel_, 0);
    while (const auto received = channel_.receive()) {
      take(received->sender, Message::decode(received->bytes));
    }
    if (referee_) {
      referee_->tick(activity_, deadline_);
    } else {
      check_on_referee();
    }
    changed_.wait_for(lock, next_activity_ ? 1ms : 20ms);
  }
}

void Watchdog::take(int sender, Message message) {
  if (message.kind == Message::Kind::verdict) {
    verdict_ = std::move(message);
    activity_ = *std::exchange(next_activity_, std::nullopt);
    deadline_ = Clock::now() + allowance_;
    own_findings_.clear();
    changed_.notify_all();
  } else if (message.kind == Message::Kind::where) {
    Message{Message::Kind::here, Severity::passed, whereabouts_of(tests_thread_)}.send(channel_, 0);
  } else {
    referee_->take(sender, std::move(message));
  }
}

// Rank 0 would have ended the job by now. Rank 1 goes first, so that only one says so.
void Watchdog::check_on_referee() {
  if (allowance_ == 0s || Clock::now() < deadline_ + (channel_.rank() == 1 ? 6s : 12s)) return;
  end_job(channel_,
          activity_ + " did not end by its deadline:\n  rank 0: does not answer" + own_findings_);
}

}  // namespace shardwright::kit
