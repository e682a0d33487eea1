#include "runtime/jobs/save/background_save.h"

#include <pthread.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <set>
#include <utility>

#include "formats/common/publish/step_names.h"
#include "formats/registry/registry.h"
#include "formats/store/paths.h"
#include "formats/store/urls.h"
#include "runtime/group/waiting/deferred_signals.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

// More would take cores from the training, and the disk is no faster for them.
constexpr int kMostWritingThreads = 2;

std::atomic<BackgroundSave::Logger> warning_logger = nullptr;

// The saves whose outcome nobody has asked for, oldest first. Never destroyed: it is used at exit.
struct Unreported {
  static Unreported& all() {
    static Unreported* unreported = [] {
      // A forked child has none of the threads, and starts afresh.
      pthread_atfork(nullptr, nullptr, [] { unreported = new Unreported; });
      return new Unreported;
    }();
    return *unreported;
  }

  std::vector<std::shared_ptr<BackgroundSave>> snapshot() {
    const std::lock_guard lock(mutex);
    return saves;
  }
  std::set<std::shared_ptr<Sequel>> unfinished_sequels() {
    const std::lock_guard lock(mutex);
    std::erase_if(sequels, [](const auto& sequel) { return sequel->is_over(); });
    return sequels;
  }

  std::mutex mutex;
  std::vector<std::shared_ptr<BackgroundSave>> saves;
  std::set<std::shared_ptr<Sequel>> sequels;
  std::map<std::string, std::string> warnings_at_exit;
  std::atomic<bool> has_printed_an_error = false;
};

// One spelling for the paths that name one place.
std::string comparable_path(const std::string& path) {
  const std::filesystem::path whole = absolute_path(path);
  const std::filesystem::path normal = is_url(whole.native()) ? whole : whole.lexically_normal();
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

// A process that saves alone passes a new group each time.
bool are_same_ranks(const Group& a, const Group& b) {
  return &a.communicator() == &b.communicator() || (a.size() == 1 && b.size() == 1);
}

}  // namespace

struct BackgroundSave::Work {
  Work(const SaveTask& task, SavePlan planned, CompleteRequest complete,
       std::shared_ptr<Communicator> background)
      : background(std::move(background)),
        group(this->background ? *this->background : task.options.group.communicator()),
        plan(std::move(planned)),
        complete(std::move(complete)),
        job(group, task.stores,
            {.memory = task.options.memory,
             .threads = threads_for(group, task.options.threads),
             .paths = {task.path}}),
        write(prepare_write(task, job, plan)) {}

  SaveReport run() {
    group.together("starting to write", [&] { complete(plan.request); });
    SaveReport report = write();
    // Freeing these takes a while, and would otherwise fall to the caller's thread.
    plan.request.catalog.root = {};
    plan.request.shardings.clear();
    return report;
  }

  std::shared_ptr<Communicator> background;
  Communicator& group;
  SavePlan plan;
  CompleteRequest complete;
  Job job;
  std::function<SaveReport()> write;
  std::optional<DeferredSignals> signals;
};

BackgroundSave::BackgroundSave(const SaveTask& task)
    : group_(task.options.group), path_(task.path), absolute_path_(comparable_path(task.path)) {}

BackgroundSave::~BackgroundSave() = default;

int BackgroundSave::threads_for(Communicator& group, int wished) {
  return wished > 0 ? wished : std::min(group.topology().threads, kMostWritingThreads);
}

void BackgroundSave::watch_exit(Communicator& group) {
  static std::once_flag exit_is_watched;
  std::call_once(exit_is_watched, [] {
    start_format_libraries();  // Their exit handlers must run after this one.
    on_exit([](int status, void*) { finish_all(status == 0); }, nullptr);
  });
  if (group.size() > 1) group.channel().before_finalize([] { finish_all(true); });
}

std::shared_ptr<BackgroundSave> BackgroundSave::start(const SaveTask& task, SavePlan plan,
                                                      CompleteRequest complete,
                                                      std::shared_ptr<Communicator> background,
                                                      const Stopwatch& stopwatch) {
  Communicator& group = task.options.group.communicator();
  watch_exit(group);
  if (background) background->set_timeout(group.timeout());
  std::shared_ptr<BackgroundSave> save(new BackgroundSave(task));
  save->work_ =
      std::make_unique<Work>(task, std::move(plan), std::move(complete), std::move(background));
  Work& work = *save->work_;
  if (work.background) {
    work.signals.emplace(DeferredSignals::Work::finishes);
    const auto write = [&self = *save, &work, stopwatch, stall = stopwatch.seconds()] {
      DeferredSignals::never_stop_this_thread();
      try {
        self.report_ = work.run();
        self.report_.seconds = stopwatch.seconds();
        self.report_.stall_seconds = stall;
      } catch (...) {
        self.failure_ = Outcome::of_current_exception();
      }
      // The process is about to end, with no chance for anybody to ask.
      if (DeferredSignals::has_arrived()) {
        if (self.failure_) print_save_error(failure_of_save(self.path_, *self.failure_));
        self.log_warnings(print_warning);
      }
      work.signals.reset();
    };
    save->saving_ = std::async(std::launch::async, write);
  } else {
    SaveReport& report = save->report_ = work.run();
    report.seconds = report.stall_seconds = stopwatch.seconds();
    report.warnings.emplace_back(
        "the save did not run in the background: MPI was started without MPI_THREAD_MULTIPLE, and "
        "the ranks cannot reach each other over TCP by their host names or SHARDWRIGHT_HOST");
    std::promise<void> finished;
    finished.set_value();
    save->saving_ = finished.get_future();
  }
  const std::lock_guard lock(Unreported::all().mutex);
  return Unreported::all().saves.emplace_back(std::move(save));
}

void BackgroundSave::log_warnings(Logger logger) {
  if (group_.rank() != 0 || has_logged_.exchange(true)) return;
  for (const std::string& warning : report_.warnings) logger(warning);
}

void BackgroundSave::join() {
  if (process_ != getpid())
    fail<UsageError>("only the process that started a save can wait for it");
  saving_.wait();
  const std::lock_guard lock(mutex_);
  work_.reset();
  if (const Logger logger = warning_logger) log_warnings(logger);
}

bool BackgroundSave::done() {
  const bool is_busy = saving_.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
  if (group_.communicator().any("asking after a save", is_busy)) return false;
  join();
  return true;
}

SaveReport BackgroundSave::wait() {
  join();
  has_logged_ = true;
  {
    const std::lock_guard lock(Unreported::all().mutex);
    std::erase_if(Unreported::all().saves,
                  [this](const auto& other) { return other.get() == this; });
  }
  if (failure_) failure_->raise();
  return report_;
}

void BackgroundSave::finish_unasked() {
  join();
  log_warnings(print_warning);
  try {
    wait();
  } catch (const Error&) {
    Outcome failure = Outcome::of_current_exception();
    failure.text = failure_of_save(path_, failure);
    failure.raise();
  }
}

// Another group's error is left for that group, whose ranks must all get it in the same call.
void BackgroundSave::finish_where(const Group& group,
                                  const std::function<bool(const BackgroundSave&)>& test) {
  for (const std::shared_ptr<BackgroundSave>& save : Unreported::all().snapshot()) {
    if (test(*save)) are_same_ranks(save->group_, group) ? save->finish_unasked() : save->join();
  }
}

void BackgroundSave::finish_writes_to(const Group& group, const std::string& path) {
  finish_where(group, [&](const BackgroundSave& save) {
    const std::string place = comparable_path(path);
    return save.absolute_path_ == place || parent_directory(save.absolute_path_) == place;
  });
}

void BackgroundSave::finish_saves_to(const Group& group, const std::string& path) {
  const auto folder = [&] {
    const std::string place = comparable_path(path);
    return is_step_path(place) ? parent_directory(place) : place;
  };
  finish_writes_to(group, path);
  for (const std::shared_ptr<Sequel>& sequel : Unreported::all().unfinished_sequels()) {
    if (comparable_path(sequel->folder()) != folder()) continue;
    are_same_ranks(sequel->group(), group) ? sequel->finish() : sequel->join();
  }
}

void BackgroundSave::finish_pending(const Group& group, const std::string& path) {
  finish_where(group, [&](const BackgroundSave& save) {
    return are_same_ranks(save.group_, group) &&
           (group.size() > 1 || save.thread_ == std::this_thread::get_id());
  });
  finish_writes_to(group, is_step_path(path) ? parent_directory(path) : path);
}

void BackgroundSave::await_all() {
  Unreported& all = Unreported::all();
  const auto print_error_of = [&](const auto& finish) {
    try {
      finish();
    } catch (const Error& error) {
      print_save_error(error.what());
      all.has_printed_an_error = true;
    }
  };
  for (const auto& save : all.snapshot()) print_error_of([&] { save->finish_unasked(); });
  for (const auto& sequel : all.unfinished_sequels()) print_error_of([&] { sequel->finish(); });
  const std::lock_guard lock(all.mutex);
  for (const auto& [subject, warning] : std::exchange(all.warnings_at_exit, {})) {
    if (!warning.empty()) print_warning(warning);
  }
}

void BackgroundSave::add_sequel(std::shared_ptr<Sequel> sequel) {
  const std::lock_guard lock(Unreported::all().mutex);
  Unreported::all().sequels.insert(std::move(sequel));
}

void BackgroundSave::join_sequels(const std::string& folder) {
  for (const std::shared_ptr<Sequel>& sequel : Unreported::all().unfinished_sequels()) {
    if (comparable_path(sequel->folder()) == comparable_path(folder)) sequel->join();
  }
}

void BackgroundSave::warn_at_exit(const std::string& subject, std::string warning) {
  const std::lock_guard lock(Unreported::all().mutex);
  Unreported::all().warnings_at_exit[subject] = std::move(warning);
}

void BackgroundSave::print_warning(const std::string& warning) {
  std::fprintf(stderr, "shardwright: warning: %s\n", warning.c_str());
}

void BackgroundSave::warn(const std::string& warning) {
  const Logger logger = warning_logger;
  (logger != nullptr ? logger : print_warning)(warning);
}

void BackgroundSave::finish_all(bool is_orderly) {
  await_all();
  if (!Unreported::all().has_printed_an_error || !is_orderly) return;
  std::fflush(nullptr);
  std::_Exit(kFatalStatus);
}

void BackgroundSave::log_warnings_with(Logger logger) { warning_logger = logger; }

}  // namespace shardwright
