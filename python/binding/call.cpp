#include "python/binding/call.h"

#include <array>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <deque>
#include <mutex>

#include "runtime/group/communicator.h"
#include "runtime/jobs/save/flight.h"
#include "shard/fail.h"

namespace shardwright::python {
namespace {

using Clock = std::chrono::steady_clock;
using Kind = Outcome::Kind;

constexpr std::array<std::pair<Kind, const char*>, 6> kErrorClasses{
    {{Kind::io_error, "IoError"},
     {Kind::format_error, "FormatError"},
     {Kind::policy_error, "PolicyError"},
     {Kind::mismatch_error, "MismatchError"},
     {Kind::usage_error, "UsageError"},
     {Kind::error, "Error"}}};

nb::object error_class(const char* name) {
  return nb::module_::import_("shardwright._errors").attr(name);
}

// Warnings arrive without the GIL, and wait here for the end of the call.
class WarningQueue {
 public:
  // Never destroyed, since saves are also waited for at exit.
  static WarningQueue& instance() {
    static auto* const queue = new WarningQueue;
    return *queue;
  }

  void add(const std::string& warning) {
    const std::lock_guard lock(mutex_);
    warnings_.push_back(warning);
    is_empty_ = false;
  }

  void log_all() {
    while (const std::optional<std::string> warning = take()) {
      try {
        nb::module_::import_("shardwright._reports").attr("log_warning")(to_text(*warning));
      } catch (const nb::python_error&) {
        add(*warning);  // A Ctrl-C during the wait comes out here.
        throw;
      }
    }
  }

 private:
  std::optional<std::string> take() {
    if (is_empty_) return std::nullopt;
    const std::lock_guard lock(mutex_);
    if (warnings_.empty()) return std::nullopt;
    std::string warning = std::move(warnings_.front());
    warnings_.pop_front();
    is_empty_ = warnings_.empty();
    return warning;
  }

  std::mutex mutex_;
  std::deque<std::string> warnings_;
  std::atomic<bool> is_empty_ = true;
};

// One call of this thread. A hook may make another inside it.
class Call {
 public:
  explicit Call(const Caller& caller)
      : group_(caller.group.communicator()), old_timeout_(group_.timeout()), outer_(innermost) {
    if (caller.timeout)
      caller.group.set_timeout(std::chrono::milliseconds(std::llround(*caller.timeout * 1000)));
    innermost = this;
    listen();
  }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call() {
    group_.set_timeout(old_timeout_);
    group_.set_interrupt({});
    innermost = outer_;
    if (outer_ != nullptr) outer_->listen();
  }

  static inline thread_local Call* innermost = nullptr;
  /// The first exception of Python's that is not one of ours.
  std::exception_ptr raised;
  bool is_interrupted = false;

 private:
  void listen() {
    group_.set_interrupt([this] {
      constexpr std::chrono::milliseconds kInterval(50);
      if (is_interrupted || Clock::now() - last_look_ < kInterval) return is_interrupted;
      const nb::gil_scoped_acquire gil;
      last_look_ = Clock::now();
      is_interrupted = PyErr_CheckSignals() != 0;
      if (is_interrupted) raised = std::make_exception_ptr(nb::python_error());
      return is_interrupted;
    });
  }

  Communicator& group_;
  std::chrono::milliseconds old_timeout_;
  Call* outer_;
  Clock::time_point last_look_ = Clock::now();
};

}  // namespace

void without_python(const Caller& caller, const std::function<void()>& work) {
  Call call(caller);
  try {
    const nb::gil_scoped_release released;
    work();
  } catch (const Error&) {
    WarningQueue::instance().log_all();
    if (!call.raised) throw;
    std::rethrow_exception(call.raised);
  }
  WarningQueue::instance().log_all();
  if (call.is_interrupted) std::rethrow_exception(call.raised);
}

void log_warnings_of_saves() {
  Flight::log_warnings_with([](const std::string& warning) {
    if (Py_IsInitialized() != 0) return WarningQueue::instance().add(warning);
    std::fprintf(stderr, "shardwright: warning: %s\n", warning.c_str());
  });
}

void with_python(const std::function<void()>& callback) {
  const nb::gil_scoped_acquire gil;
  try {
    callback();
  } catch (const nb::python_error& error) {
    const std::string text = from_text(nb::str(error.value()));
    if (error.matches(error_class("Cancelled"))) throw Cancelled{};
    for (const auto& [kind, name] : kErrorClasses) {
      if (error.matches(error_class(name))) Outcome{kind, text}.raise();
    }
    if (!Call::innermost->raised) Call::innermost->raised = std::current_exception();
    fail<Error>("{}: {}", from_text(error.type().attr("__name__")), text);
  }
}

void translate_errors() {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error&) {
      const Outcome outcome = Outcome::of_current_exception();
      for (const auto& [kind, name] : kErrorClasses) {
        if (kind == outcome.kind)
          PyErr_SetObject(error_class(name).ptr(), to_text(outcome.text).ptr());
      }
    } catch (const Cancelled&) {
      PyErr_SetString(error_class("Cancelled").ptr(), "");
    }
  });
}

}  // namespace shardwright::python
