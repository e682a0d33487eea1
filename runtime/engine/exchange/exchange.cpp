#include "runtime/engine/exchange/exchange.h"

#include <atomic>
#include <future>

namespace shardwright {
namespace {

constexpr std::string_view kExchanging = "exchanging";

// Keeps the first error for later. A rank that left its transfers undone would hang its peers.
class HeldError {
 public:
  void unless_failed(const std::function<void()>& action) {
    try {
      if (!error_) action();
    } catch (...) {
      error_ = std::current_exception();
    }
  }
  void release() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  std::exception_ptr error_;
};

// Runs a plan on other threads, since the caller's alone may call MPI.
class Packing {
 public:
  Packing(Engine& engine, const Plan& plan)
      : result_(std::async(std::launch::async, [this, &engine, &plan] {
          engine.run(plan, [this] {
            has_progressed_ = true;
            if (is_stopped_) throw Cancelled{};
          });
        })) {}
  ~Packing() { is_stopped_ = true; }

  /// Passes the threads' progress on to the group, so that a long read is not taken for a hang.
  void wait(Communicator& group) {
    while (result_.wait_for(std::chrono::milliseconds(10)) != std::future_status::ready) {
      if (has_progressed_.exchange(false)) group.pulse();
    }
    result_.get();
  }

 private:
  std::atomic<bool> has_progressed_ = false;
  std::atomic<bool> is_stopped_ = false;
  std::future<void> result_;  // Last: it joins the thread that uses the others.
};

// MPI's transfers come before NCCL's: they cannot be left undone, and NCCL's can be aborted.
void run_round(Communicator& group, Engine& engine, const ExchangePlan& plan, std::size_t round,
               Mover& mover) {
  HeldError error;
  std::optional<Packing> next;
  if (round + 1 < plan.rounds.size()) {
    error.unless_failed([&] { next.emplace(engine, plan.rounds[round + 1].pack); });
  }
  for (const bool by_nccl : {false, true}) {
    for (const auto& numbered : plan.rounds[round].windows[by_nccl ? 1 : 0]) {
      const ExchangePlan::Window& window = numbered.second;
      Transport& transport = by_nccl ? static_cast<Transport&>(*plan.nccl) : group.channel();
      group.transfer(kExchanging, transport,
                     [&] { return transport.exchange(window.sends, window.receives); });
      error.unless_failed([&] {
        for (const Piece& piece : window.unpack) mover.copy(piece, Caching::streaming);
        mover.finish();
      });
    }
  }
  error.release();
  if (next) next->wait(group);
}

}  // namespace

void run_exchange(Communicator& group, Engine& engine, const ExchangePlan& plan,
                  const std::function<void()>& after_step) {
  Mover mover(engine.slab_size());
  group.together("reading", [&] {
    engine.run(plan.alone);
    if (!plan.rounds.empty()) {
      for (const Device gpu : engine.gpus()) mover.reserve(gpu);
      engine.run(plan.rounds[0].pack);
    }
    after_step();
  });
  for (std::size_t round = 0; round < plan.rounds.size(); ++round) {
    group.together(kExchanging, [&] {
      run_round(group, engine, plan, round, mover);
      after_step();
    });
  }
}

}  // namespace shardwright
