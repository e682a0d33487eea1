#include "runtime/checkpointer/local/drains.h"

#include <algorithm>
#include <utility>

#include "runtime/checkpointer/folder/retries.h"
#include "runtime/checkpointer/local/local_read.h"
#include "runtime/group/waiting/deferred_signals.h"
#include "shard/fail.h"
#include "shard/reversed.h"

namespace shardwright {

Drains::Drains(Group group, std::string folder, Retention retention, Copy copy)
    : group_(std::move(group)),
      folder_(std::move(folder)),
      retention_(retention),
      copy_(std::move(copy)),
      background_(group_.communicator().duplicate_for_thread()) {
  BackgroundSave::watch_exit(group_.communicator());
  if (background_) return;
  warnings_.emplace_back(
      "saves wait for their drains: the ranks have no MPI_THREAD_MULTIPLE, and cannot reach each "
      "other over TCP by their host names or SHARDWRIGHT_HOST");
}

void Drains::add(const Drain& drain) {
  const std::lock_guard lock(mutex_);
  for (Queued& other : queue_) {
    if (other.drain.path != drain.path) continue;
    other.drain.need = std::max(other.drain.need, drain.need);
    return;
  }
  queue_.push_back({drain});
  drop_superseded();
  if (queue_.size() < worrying_length_) return;
  worrying_length_ *= 2;
  warnings_.push_back(fmt::format(
      "{} steps wait to be drained to {}, and stay on the hosts' disks until then; a larger "
      "durable_every would let the drains keep up",
      queue_.size(), printable(folder_)));
}

// A step that the run folder would lose again at once need not wait there, and fill the disks.
void Drains::drop_superseded() {
  std::deque<Queued> kept;
  std::set<std::int64_t> newer;
  for (Queued& one : reversed(queue_)) {
    const std::int64_t number = one.drain.number;
    const bool is_beyond_keep = retention_.keep > 0 && std::ssize(newer) >= retention_.keep &&
                                !retention_.is_milestone(number);
    const bool is_saved_again = newer.contains(number);
    const bool is_superseded = is_saved_again || is_beyond_keep ||
                               (one.drain.need == Drain::Need::if_idle && !newer.empty());
    if (is_saved_again) {
      Drain& later =
          std::ranges::find(kept, number, [](auto& other) { return other.drain.number; })->drain;
      later.need = std::max(later.need, one.drain.need);
    }
    if (is_superseded && !one.is_under_way) continue;
    newer.insert(number);
    kept.push_front(std::move(one));
  }
  queue_ = std::move(kept);
}

void Drains::drop_after(std::int64_t step) {
  const std::lock_guard lock(mutex_);
  std::erase_if(queue_, [&](const Queued& one) { return one.drain.number > step; });
}

std::set<std::string> Drains::pending() {
  const std::lock_guard lock(mutex_);
  std::set<std::string> paths;
  for (const Queued& one : queue_) paths.insert(one.drain.path);
  return paths;
}

std::vector<std::string> Drains::take_warnings() {
  const std::lock_guard lock(mutex_);
  return std::exchange(warnings_, {});
}

std::optional<Drain> Drains::take_next(bool is_first) {
  const std::lock_guard lock(mutex_);
  if (is_first && passes_left_ > 1) return std::nullopt;  // The last of them will do.
  const auto next = std::ranges::min_element(queue_, {}, [](const Queued& one) {
    return std::tuple(one.has_been_tried, one.drain.need != Drain::Need::urgent, one.failures);
  });
  if (next == queue_.end() || next->has_been_tried) return std::nullopt;
  next->is_under_way = next->has_been_tried = true;
  return next->drain;
}

void Drains::note_outcome(const Drain& drain, std::optional<Outcome> failure, bool is_lost) {
  const auto own =
      std::ranges::find(queue_, drain.path, [](const Queued& one) { return one.drain.path; });
  if (failure) {
    failure->text =
        fmt::format("step {} could not be drained to {}{}: {}", drain.number, printable(folder_),
                    is_lost ? "" : ", and stays on the hosts' disks", failure->text);
    if (std::ranges::count(warnings_, failure->text) == 0) warnings_.push_back(failure->text);
  } else if (!owes_lost_step_) {
    loss_.reset();
  }
  if (failure && !is_lost) {
    *own = {own->drain, false, true, own->failures + 1, std::move(failure)};
    return drop_superseded();
  }
  if (is_lost) {
    loss_ = std::move(failure);
    owes_lost_step_ = owes_lost_step_ || own->drain.need != Drain::Need::if_idle;
  }
  queue_.erase(own);
}

// Returns false if the step stays in the queue.
bool Drains::try_to_drain(Communicator& group, const Drain& drain, bool retries) {
  std::vector<std::string> warnings;
  std::optional<Outcome> failure;
  bool is_lost = false;
  try {
    const auto copy = [&] { return copy_(group, drain.path); };
    warnings = retries ? with_retries(copy) : copy();
  } catch (const Error& error) {
    failure = Outcome::of_current_exception();
    is_lost = dynamic_cast<const LostStep*>(&error) != nullptr;
  }
  if (group.rank() == 0) {
    const std::lock_guard lock(mutex_);
    std::ranges::move(warnings, std::back_inserter(warnings_));
    note_outcome(drain, failure, is_lost);
  }
  return !failure || is_lost;
}

// A step that fails waits for the next pass, since the training is to go on while the run folder
// cannot be reached. If two fail in a row, the fault is not the steps', and the rest wait too.
void Drains::run_pass(Communicator& group) {
  constexpr std::string_view kPhase = "draining";
  bool is_first = true;
  for (int failures = 0; failures < 2; is_first = false) {
    const std::optional<Drain> drain = group.on_root(kPhase, [&] { return take_next(is_first); });
    if (!drain) break;
    failures = try_to_drain(group, *drain, /*retries=*/failures == 0) ? 0 : failures + 1;
  }
  const std::string failure = group.on_root(kPhase, [&] {
    const std::lock_guard lock(mutex_);
    std::optional<Outcome> newest = loss_;
    for (Queued& one : queue_) {
      one.has_been_tried = false;
      if (one.failure) newest = one.failure;
    }
    return newest ? newest->encode() : std::string();
  });
  const std::lock_guard lock(mutex_);
  failure_ = failure.empty() ? std::nullopt : std::optional(Outcome::decode(failure));
}

// Every rank makes as many passes as there have been calls of start().
void Drains::work() {
  DeferredSignals::never_stop_this_thread();
  for (std::unique_lock lock(mutex_); passes_left_ > 0; --passes_left_) {
    background_->set_timeout(timeout_);
    lock.unlock();
    std::optional<Outcome> failure;
    try {
      run_pass(*background_);
    } catch (...) {
      failure = Outcome::of_current_exception();
    }
    // The process is about to end, with no chance for anybody to ask.
    if (DeferredSignals::has_arrived()) {
      for (const std::string& warning : take_warnings()) BackgroundSave::print_warning(warning);
    }
    lock.lock();
    if (failure) failure_ = std::move(failure);
  }
}

void Drains::start(Communicator& caller) {
  if (!background_) {
    run_pass(caller);
    return BackgroundSave::add_sequel(shared_from_this());
  }
  std::unique_lock lock(mutex_);
  timeout_ = caller.timeout();
  if (passes_left_++ == 0) {
    auto signals = std::make_unique<DeferredSignals>(DeferredSignals::Work::finishes);
    working_ = std::async(std::launch::async, [this, signals = std::move(signals)]() mutable {
      work();
      signals.reset();
    });
  }
  lock.unlock();
  BackgroundSave::add_sequel(shared_from_this());
}

void Drains::join() {
  std::unique_lock lock(mutex_);
  const std::shared_future<void> working = working_;
  lock.unlock();
  if (working.valid()) working.wait();
}

void Drains::finish() {
  join();
  std::unique_lock lock(mutex_);
  const std::optional<Outcome> failure = std::exchange(failure_, std::nullopt);
  loss_.reset();
  owes_lost_step_ = false;
  lock.unlock();
  for (const std::string& warning : take_warnings()) {
    if (!failure || warning != failure->text) BackgroundSave::warn(warning);
  }
  if (failure) failure->raise();
}

bool Drains::is_over() {
  const std::lock_guard lock(mutex_);
  return passes_left_ == 0 && !failure_ && warnings_.empty();
}

}  // namespace shardwright
