// How an engine spreads steps over its threads, within its memory.
#include <sched.h>

#include <algorithm>
#include <bit>
#include <utility>

#include <shardwright/error.h>

#include "formats/store/patience.h"
#include "runtime/engine/local/engine.h"
#include "shard/labels.h"

namespace shardwright {
namespace {

// Smaller batches would spend more on requests than they gain by having more of them in flight.
constexpr std::int64_t kLeastBatch = std::int64_t{1} << 20;
// For requests about files that are not open yet, so that no store has said how many it takes.
constexpr std::size_t kOverlappedRequests = 32;

// Steps `begin` to `end` of a plan, for one worker to take in order.
struct Task {
  std::size_t begin = 0;
  std::size_t end = 0;
};

// The tasks that need much memory, and then those that need at most `small` bytes of it.
std::array<std::vector<Task>, 2> tasks_by_memory(const Plan& plan, std::int64_t small,
                                                 bool reads_into_target) {
  std::array<std::vector<Task>, 2> tasks;
  for (std::size_t step = 0; step < plan.reads.size(); ++step) {
    const Read& read = plan.reads[step];
    const std::optional<Encoding>& encoding = read.file().encoding;
    const bool is_in_place =
        reads_into_target && read.parts.size() == 1 && read.parts[0].is_verbatim();
    const bool is_light =
        encoding ? encoding->size <= small : is_in_place || read.end - read.begin <= small;
    std::vector<Task>& queue = tasks[is_light ? 1 : 0];
    // A compressed stream can only be decoded from its start, so one worker takes all its reads.
    if (encoding && step > 0 && &plan.reads[step - 1].file() == &read.file()) {
      ++queue.back().end;
    } else {
      queue.push_back({step, step + 1});
    }
  }
  for (std::size_t step = plan.reads.size(); step < plan.steps(); ++step)
    tasks[0].push_back({step, step + 1});
  return tasks;
}

}  // namespace

void Engine::work(std::size_t threads, const Step& step, const std::function<void()>& pulse) {
  add_workers(threads);
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
  const auto attempt = [&](const auto& action) {
    try {
      action();
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };
  const auto loop = [&, labels = profile::thread_labels](std::size_t worker) {
    const profile::Labelled labelled(labels);
    // There are more of these workers than cores. One that wakes up should wait its turn, so that
    // the one that is running can finish while its bytes are in the cache.
    const sched_param priority{};
    if (worker >= threads_with_gpu_) sched_setscheduler(0, SCHED_BATCH, &priority);
    attempt([&] {
      while (!failed && step(worker)) {
        if (worker == 0) pulse();
      }
    });
  };
  std::vector<std::future<void>> helpers;
  for (std::size_t i = 1; i < threads; ++i) helpers.push_back(start_helper([&, i] { loop(i); }));
  if (threads > 0) loop(0);
  for (std::future<void>& helper : helpers) await_helper(helper);
  // Also after a failure, so that no copy to a GPU is still writing to a target.
  for (Worker& worker : workers_) attempt([&] { worker.runner.mover().finish(); });
  if (failure) std::rethrow_exception(failure);
}

void Engine::for_each(std::size_t count, std::size_t threads,
                      const std::function<void(std::size_t, std::size_t)>& step,
                      const std::function<void()>& pulse) {
  std::atomic<std::size_t> next = 0;
  const auto take_next = [&](std::size_t worker) {
    const std::size_t number = next++;
    if (number < count) step(worker, number);
    return number < count;
  };
  work(std::min(count, threads), take_next, pulse);
}

void Engine::overlap(std::size_t count, const std::function<void(std::size_t)>& request) {
  for_each(
      count, kOverlappedRequests, [&](std::size_t, std::size_t i) { request(i); }, options_.pulse);
}

void Engine::run(const Plan& plan, const std::function<void()>& pulse) {
  shared_.fresh_pages.survey(threads_);
  if (files_.limits().in_flight > 1) return run_in_flight(plan, pulse);
  const PlanLimits limits = usual_limits();
  const auto run_one = [&](std::size_t worker, std::size_t step) {
    run_step(plan, step, limits, workers_[worker], Caching::streaming);
  };
  for_each(plan.steps(), threads_, run_one, pulse);
}

// Where storage is slow to answer, every worker keeps a request in flight. Only as many as the
// memory allows take the tasks that need a large buffer, and they take those first.
//
// Pinned memory is scarce, so only the first few workers have a way to the GPU. With a GPU, each
// worker fetches into its own buffer, and then borrows one of their runners to pass the bytes on.
void Engine::run_in_flight(const Plan& plan, const std::function<void()>& pulse) {
  const std::size_t workers = std::max<std::size_t>(files_.limits().in_flight, threads_);
  const auto tasks = tasks_by_memory(plan, options_.memory / 4 / static_cast<int>(workers),
                                     /*reads_into_target=*/gpus_.empty());
  const std::size_t large_workers = std::max<std::int64_t>(options_.memory * 3 / 4 / read_size_, 1);
  std::vector<std::mutex> runner_in_use(threads_);
  const PlanLimits limits = usual_limits();
  const auto run_one = [&](std::size_t worker, std::size_t step) {
    if (gpus_.empty()) return run_step(plan, step, limits, workers_[worker], Caching::streaming);
    Worker& lender = workers_[worker % threads_];
    if (const std::size_t first = plan.steps() - plan.computed.size();
        step >= first && worker >= threads_) {
      return compute(plan.computed[step - first], limits, workers_[worker],
                     [&](const Piece& store) {
                       const std::lock_guard lock(runner_in_use[worker % threads_]);
                       lender.runner.mover().copy(store, Caching::streaming);
                     });
    }
    const Read* read = step < plan.reads.size() ? &plan.reads[step] : nullptr;
    const auto file = read != nullptr ? files_.get(read->file()) : nullptr;
    const auto bytes = workers_[worker].buffer.take(file ? read->end - read->begin : 0);
    if (file) file->read(read->begin, bytes);
    const std::lock_guard lock(runner_in_use[worker % threads_]);
    if (!file) return run_step(plan, step, limits, lender, Caching::streaming);
    lender.runner.run(*read, *file, Caching::streaming, bytes.data());
  };

  std::array<std::atomic<std::size_t>, 2> next{};
  std::vector<Task> present(workers);
  const auto take_step = [&](std::size_t worker) {
    Task& task = present[worker];
    for (std::size_t queue = worker < large_workers ? 0 : 1; task.begin == task.end; ++queue) {
      if (queue == tasks.size()) return false;
      if (const std::size_t i = next[queue]++; i < tasks[queue].size()) task = tasks[queue][i];
    }
    run_one(worker, task.begin++);
    return true;
  };
  work(std::min(workers, tasks[0].size() + tasks[1].size()), take_step, pulse);
}

// A worker holds one batch and one read for it. Slow storage gets more workers, and so smaller
// batches. That a store is slow shows only once one of its files is open. The workers then stop,
// and others go on from there.
void Engine::stream(const BatchSource& next, std::span<const Source> frames) {
  std::atomic<std::size_t> next_frame = 0;
  const auto read_next_header = [&] {
    const std::size_t i = next_frame++;
    try {
      if (i < frames.size()) resolve(frames[i].frame, *frames[i].file);
    } catch (const Error&) {
      // The batch that needs this header will meet the fault, and report it.
    }
    return i < frames.size();
  };
  std::mutex turn;
  for (bool has_more = true; has_more;) {
    const RequestLimits storage = files_.limits();
    const std::int64_t affordable = gpus_.empty() ? options_.memory / 2 / kLeastBatch : 1;
    const auto workers = std::max<std::int64_t>(
        std::min<std::int64_t>(storage.in_flight, affordable), static_cast<int>(threads_));
    const auto size = static_cast<std::int64_t>(
        std::bit_floor<std::uint64_t>(std::min(options_.memory / 2 / workers, read_size_)));
    // On slow storage a batch takes one request, even when widened to whole checksum blocks.
    const PlanLimits limits =
        storage.in_flight > 1 ? PlanLimits{.read_size = size + size / 32, .avoids_staging = false}
                              : PlanLimits{size};
    const auto take_batch = [&](std::size_t worker) {
      if (std::cmp_greater_equal(worker, workers)) return read_next_header();
      std::unique_lock lock(turn);
      if (!has_more || files_.limits() != storage) return false;
      const std::optional<Batch> batch = next(size);
      has_more = batch.has_value();
      lock.unlock();
      if (batch) produce(*batch, limits, workers_[worker]);
      return true;
    };
    for (Worker& worker : workers_) {
      worker.buffer.shrink_to(size);
      worker.runner.staging().shrink_to(size);
      worker.scratch.shrink_to(size / 2);
    }
    work(frames.empty() ? workers : std::max<std::int64_t>(workers, storage.in_flight), take_batch,
         options_.pulse);
  }
}

}  // namespace shardwright
