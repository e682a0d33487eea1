#include "runtime/save/flight.h"

#include <pthread.h>

#include <cstdio>
#include <cstdlib>
#include <future>
#include <mutex>
#include <utility>

#include "formats/hdf5/hdf5_file.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

using namespace std::chrono_literals;

// More would take cores from the training, and the disk is no faster for them.
constexpr int kMostWritingThreads = 2;

// The flights whose outcome nobody has had, oldest first. Never destroyed: it is used at exit.
struct Untold {
  static Untold& all() {
    static Untold* untold = [] {
      // A forked child has none of the threads, and starts afresh.
      pthread_atfork(nullptr, nullptr, [] { untold = new Untold; });
      return new Untold;
    }();
    return *untold;
  }

  std::mutex mutex;
  std::vector<std::shared_ptr<Flight>> flights;
};

template <class Result>
bool is_ready(const std::future<Result>& future, std::chrono::milliseconds patience = 0ms) {
  return future.wait_for(patience) == std::future_status::ready;
}

}  // namespace

struct Flight::Work {
  Work(const SaveTask& task, SavePlan planned, std::shared_ptr<Communicator> background)
      : group(task.options.group),
        background(std::move(background)),
        request(std::move(planned.request)),
        engine(task.files,
               {task.options.memory, threads_for(task.options), true, [this] { pulse(); }}),
        job(task.files, engine, request, task.options, Holders::rank_of_shard, task.make_writer,
            std::move(planned.report)) {}
  ~Work() { is_cancelled = true; }

  static int threads_for(const SaveOptions& options) {
    if (options.threads > 0) return options.threads;
    return std::min(options.group.communicator().topology().threads, kMostWritingThreads);
  }

  void pulse() {
    if (background) return background->pulse();
    if (is_cancelled) throw Cancelled{};
    has_advanced = true;
  }

  // The group hears of this rank only while its thread makes progress.
  std::string await_filling() {
    try {
      while (!is_ready(filling, 20ms)) {
        if (has_advanced.exchange(false)) group.communicator().pulse();
      }
    } catch (const Cancelled&) {
      is_cancelled = true;
      filling.wait();
      throw;
    }
    return filling.get();
  }

  Group group;
  std::shared_ptr<Communicator> background;
  WriteRequest request;
  Engine engine;
  WriteJob job;
  Stopwatch stopwatch;
  double stall = 0;
  std::atomic<bool> has_advanced = false;
  std::atomic<bool> is_cancelled = false;
  // One of these runs. They come last, since destroying one waits for its thread.
  std::future<SaveReport> saving;
  std::future<std::string> filling;
};

Flight::~Flight() = default;

std::shared_ptr<Flight> Flight::start(const SaveTask& task, SavePlan plan,
                                      std::shared_ptr<Communicator> background,
                                      const Stopwatch& stopwatch) {
  Communicator& group = task.options.group.communicator();
  static std::once_flag exit_is_watched;
  std::call_once(exit_is_watched, [] {
    start_hdf5();  // Its exit handler must run after this one.
    on_exit([](int status, void*) { finish_all(status == 0); }, nullptr);
  });
  if (group.size() > 1) group.channel().before_finalize([] { finish_all(true); });

  std::shared_ptr<Flight> flight(new Flight);
  flight->path_ = task.path;
  flight->work_ = std::make_unique<Work>(task, std::move(plan), std::move(background));
  Work& work = *flight->work_;
  work.stopwatch = stopwatch;
  if (work.background) {
    work.background->set_timeout(group.timeout());
    work.stall = stopwatch.seconds();
    work.saving = std::async(std::launch::async, [&work] {
      SaveReport report = work.job.run(*work.background);
      report.seconds = work.stopwatch.seconds();
      return report;
    });
  } else {
    work.job.begin(group);
    work.stall = stopwatch.seconds();
    work.filling = std::async(std::launch::async, [&work] { return work.job.fill(); });
  }
  const std::lock_guard lock(Untold::all().mutex);
  return Untold::all().flights.emplace_back(std::move(flight));
}

void Flight::land() {
  if (!work_) return;
  try {
    if (work_->background) {
      report_ = work_->saving.get();
    } else {
      report_ =
          work_->job.commit(work_->group.communicator(), [&] { return work_->await_filling(); });
      report_.seconds = work_->stopwatch.seconds();
    }
    report_.stall_seconds = work_->stall;
  } catch (...) {
    failure_ = Outcome::of_current_exception();
  }
  work_.reset();
}

bool Flight::done() {
  if (!work_) return true;
  const bool is_busy = work_->background ? !is_ready(work_->saving) : !is_ready(work_->filling);
  if (work_->group.communicator().any("asking after a save", is_busy)) return false;
  land();
  return true;
}

SaveReport Flight::wait() {
  land();
  is_told_ = true;
  {
    const std::lock_guard lock(Untold::all().mutex);
    std::erase_if(Untold::all().flights, [this](const auto& other) { return other.get() == this; });
  }
  if (failure_) failure_->raise();
  return report_;
}

void Flight::finish_unasked() {
  if (is_told_ || process_ != getpid()) return;
  try {
    wait();
  } catch (const Error&) {
    Outcome failure = Outcome::of_current_exception();
    failure.text =
        fmt::format("the asynchronous save of {} failed: {}", printable(path_), failure.text);
    failure.raise();
  }
}

// A rank that leaves with an error cannot count on the other ranks' callers, only on their threads.
void Flight::finish_all(bool is_orderly) {
  std::unique_lock lock(Untold::all().mutex);
  const auto flights = std::exchange(Untold::all().flights, {});
  lock.unlock();
  bool has_failed = false;
  for (const std::shared_ptr<Flight>& flight : flights) {
    if (!is_orderly && flight->work_ && !flight->work_->background) {
      flight->work_->is_cancelled = true;
      continue;
    }
    try {
      flight->finish_unasked();
    } catch (const Error& error) {
      std::fprintf(stderr, "shardwright: error: %s\n", error.what());
      has_failed = true;
    }
  }
  if (!has_failed || !is_orderly) return;
  std::fflush(nullptr);
  std::_Exit(kFatalStatus);
}

}  // namespace shardwright
