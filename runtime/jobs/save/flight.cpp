#include "runtime/jobs/save/flight.h"

#include <pthread.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <utility>

#include "formats/common/publish/step_names.h"
#include "formats/hdf5/hdf5_file.h"
#include "formats/store/paths.h"
#include "runtime/group/deferred_signals.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

// More would take cores from the training, and the disk is no faster for them.
constexpr int kMostWritingThreads = 2;

std::atomic<Flight::Logger> flight_logger = nullptr;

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

  std::vector<std::shared_ptr<Flight>> snapshot() {
    const std::lock_guard lock(mutex);
    return flights;
  }

  std::mutex mutex;
  std::vector<std::shared_ptr<Flight>> flights;
  std::atomic<bool> has_printed_an_error = false;
};

// One spelling for the paths that name one place.
std::string comparable_path(const std::string& path) {
  const std::filesystem::path normal =
      std::filesystem::path(absolute_path(path)).lexically_normal();
  return normal.has_filename() ? normal : normal.parent_path();
}

bool is_step_path(const std::string& path) {
  return !steps_among({std::filesystem::path(path).filename()}).empty();
}

std::string failure_of_save(const std::string& path, const Outcome& failure) {
  return fmt::format("the asynchronous save of {} failed: {}", printable(path), failure.text);
}

void print_save_error(const std::string& error) {
  std::fprintf(stderr, "shardwright: error: %s\n", error.c_str());
}

void print_save_warning(const std::string& warning) {
  std::fprintf(stderr, "shardwright: warning: %s\n", warning.c_str());
}

}  // namespace

struct Flight::Work {
  Work(const SaveTask& task, SavePlan planned, std::shared_ptr<Communicator> background)
      : background(std::move(background)),
        group(this->background ? *this->background : task.options.group.communicator()),
        request(std::move(planned.request)),
        job(group, task.stores, {task.options.memory, threads_for(task.options)}),
        write(job, request, task.options, Holders::rank_of_shard, task.make_writer,
              std::move(planned.report)) {}

  static int threads_for(const SaveOptions& options) {
    if (options.threads > 0) return options.threads;
    return std::min(options.group.communicator().topology().threads, kMostWritingThreads);
  }

  std::shared_ptr<Communicator> background;
  Communicator& group;
  WriteRequest request;
  Job job;
  WriteJob write;
  std::optional<DeferredSignals> signals;
};

Flight::Flight(const SaveTask& task)
    : group_(task.options.group), path_(task.path), absolute_path_(comparable_path(task.path)) {}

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

  if (background) background->set_timeout(group.timeout());
  std::shared_ptr<Flight> flight(new Flight(task));
  flight->work_ = std::make_unique<Work>(task, std::move(plan), std::move(background));
  Work& work = *flight->work_;
  if (work.background) {
    work.signals.emplace(DeferredSignals::Work::finishes);
    const auto save = [&self = *flight, &work, stopwatch, stall = stopwatch.seconds()] {
      DeferredSignals::never_stop_this_thread();
      try {
        self.report_ = work.write.run();
        self.report_.seconds = stopwatch.seconds();
        self.report_.stall_seconds = stall;
      } catch (...) {
        self.failure_ = Outcome::of_current_exception();
      }
      // The process is about to end, with no chance for anybody to ask.
      if (DeferredSignals::has_arrived()) {
        if (self.failure_) print_save_error(failure_of_save(self.path_, *self.failure_));
        self.log_warnings(print_save_warning);
      }
      work.signals.reset();
    };
    flight->saving_ = std::async(std::launch::async, save);
  } else {
    SaveReport& report = flight->report_ = work.write.run();
    report.seconds = report.stall_seconds = stopwatch.seconds();
    report.warnings.emplace_back(
        "the save did not run in the background: MPI was started without MPI_THREAD_MULTIPLE, and "
        "the ranks cannot reach each other over TCP by their host names or SHARDWRIGHT_HOST");
    std::promise<void> finished;
    finished.set_value();
    flight->saving_ = finished.get_future();
  }
  const std::lock_guard lock(Untold::all().mutex);
  return Untold::all().flights.emplace_back(std::move(flight));
}

void Flight::log_warnings(Logger logger) {
  if (group_.rank() != 0 || has_logged_.exchange(true)) return;
  for (const std::string& warning : report_.warnings) logger(warning);
}

void Flight::land() {
  if (process_ != getpid())
    fail<UsageError>("only the process that started a save can wait for it");
  saving_.wait();
  const std::lock_guard lock(mutex_);
  work_.reset();
  if (const Logger logger = flight_logger) log_warnings(logger);
}

bool Flight::done() {
  const bool is_busy = saving_.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
  if (group_.communicator().any("asking after a save", is_busy)) return false;
  land();
  return true;
}

SaveReport Flight::wait() {
  land();
  has_logged_ = true;
  {
    const std::lock_guard lock(Untold::all().mutex);
    std::erase_if(Untold::all().flights, [this](const auto& other) { return other.get() == this; });
  }
  if (failure_) failure_->raise();
  return report_;
}

void Flight::finish_unasked() {
  land();
  log_warnings(print_save_warning);
  try {
    wait();
  } catch (const Error&) {
    Outcome failure = Outcome::of_current_exception();
    failure.text = failure_of_save(path_, failure);
    failure.raise();
  }
}

// A process that saves alone passes a new group each time.
bool Flight::has_ranks_of(const Group& group) const {
  return &group.communicator() == &group_.communicator() ||
         (group.size() == 1 && group_.size() == 1);
}

// Another group's error is left for that group, whose ranks must all get it in the same call.
void Flight::finish_where(const Group& group, const std::function<bool(const Flight&)>& test) {
  for (const std::shared_ptr<Flight>& flight : Untold::all().snapshot()) {
    if (test(*flight)) flight->has_ranks_of(group) ? flight->finish_unasked() : flight->land();
  }
}

void Flight::finish_saves_to(const Group& group, const std::string& path) {
  finish_where(group, [&](const Flight& flight) {
    const std::string place = comparable_path(path);
    return flight.absolute_path_ == place || parent_directory(flight.absolute_path_) == place;
  });
}

void Flight::finish_pending(const Group& group, const std::string& path) {
  finish_where(group, [&](const Flight& flight) {
    return flight.has_ranks_of(group) &&
           (group.size() > 1 || flight.thread_ == std::this_thread::get_id());
  });
  finish_saves_to(group, is_step_path(path) ? parent_directory(path) : path);
}

void Flight::await_all() {
  for (const std::shared_ptr<Flight>& flight : Untold::all().snapshot()) {
    try {
      flight->finish_unasked();
    } catch (const Error& error) {
      print_save_error(error.what());
      Untold::all().has_printed_an_error = true;
    }
  }
}

void Flight::finish_all(bool is_orderly) {
  await_all();
  if (!Untold::all().has_printed_an_error || !is_orderly) return;
  std::fflush(nullptr);
  std::_Exit(kFatalStatus);
}

void Flight::log_warnings_with(Logger logger) { flight_logger = logger; }

}  // namespace shardwright
