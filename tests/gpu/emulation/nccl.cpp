// The emulation's libnccl: the calls that the NCCL module and the tests make. As with real NCCL on
// one host, a rank is not told when a peer aborts or dies. SHARDWRIGHT_EMULATED_NCCL gives the
// version that it acts like, as ncclGetVersion() counts.
#include <nccl.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>
#include <utility>

#include <thread>
#include "tests/gpu/emulation/traffic.h"

// Never freed, so that a later use is caught.
struct ncclComm {  // NOLINT(readability-identifier-naming)
  std::shared_ptr<shardwright::emulation::Fabric> fabric;
  int rank;
  int size;
  int gpu;
  bool is_blocking;
  ncclResult_t state = ncclSuccess;
  /// While the state is ncclInProgress: what brings the next one.
  std::function<ncclResult_t()> progress;
  /// What is queued or running. The streams hold it weakly, so that an abort ends it.
  std::list<std::shared_ptr<shardwright::emulation::Traffic>> in_flight;
  bool is_gone = false;
  /// The thread whose job on this communicator has yet to be completed, if any.
  std::thread::id job_thread;
};

namespace shardwright::emulation {
namespace {

struct OpenGroup {
  int depth = 0;
  ncclComm_t communicator = nullptr;
  std::shared_ptr<Queue> queue;
  std::shared_ptr<Traffic> traffic;
};
thread_local OpenGroup open_group;

const char* last_warning = "";

std::string_view setting(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

int version() {
  constexpr int kOfPyTorch24 = 22005;
  const std::string_view given = setting("SHARDWRIGHT_EMULATED_NCCL");
  return given.empty() ? kOfPyTorch24 : std::atoi(given.data());
}

// Before 2.26.2, a call on a non-blocking communicator leaves its job in the calling thread's own
// variables. Polling does not complete the job; only another call on that communicator does, and
// that resets the variables of whichever thread makes it.
struct ThreadsJob {
  ~ThreadsJob() {
    if (communicator != nullptr) violation("a thread ends with an NCCL job that is not completed");
  }
  const ncclComm* communicator = nullptr;
};
thread_local ThreadsJob threads_job;

void start_job(ncclComm& self) {
  if (version() >= 22602) return;
  if (threads_job.communicator != nullptr)
    violation("a thread calls NCCL before its job on another communicator is completed");
  if (self.is_blocking) return;
  threads_job.communicator = &self;
  self.job_thread = std::this_thread::get_id();
}

void complete_job(ncclComm& self) {
  if (self.job_thread == std::thread::id()) return;
  if (std::exchange(self.job_thread, {}) != std::this_thread::get_id())
    violation("an NCCL job is completed by another thread than the one that started it");
  threads_job.communicator = nullptr;
}

ncclComm& living(ncclComm_t communicator) {
  if (communicator->is_gone) violation("a communicator is used after it was aborted or destroyed");
  return *communicator;
}

ncclComm& idle(ncclComm_t communicator) {
  if (living(communicator).state == ncclInProgress) {
    violation("a communicator is used while its state is ncclInProgress");
  }
  complete_job(*communicator);
  return *communicator;
}

ncclResult_t poll(ncclComm& self) {
  if (living(&self).state == ncclInProgress) self.state = self.progress();
  if (self.state != ncclInProgress) self.progress = nullptr;
  return self.state;
}

ncclResult_t begin(Lock& lock, ncclComm& self, std::function<ncclResult_t()> progress) {
  start_job(self);
  self.state = ncclInProgress;
  // One poll is never enough, as it rarely is for the thread of a real non-blocking communicator.
  self.progress = [progress = std::move(progress), polls = 0]() mutable {
    return ++polls < 3 ? ncclInProgress : progress();
  };
  if (self.is_blocking) wait_until(lock, [&] { return poll(self) != ncclInProgress; });
  return self.state;
}

ncclResult_t meet_peers(const ncclComm& self) {
  const auto members = std::span(self.fabric->members).first(self.size);
  for (const Fabric::Member& member : members) {
    if (!member.has_joined) return ncclInProgress;
    if (member.ranks != self.size) violation("ranks disagree on the size of a communicator");
  }
  for (std::size_t a = 0; a < members.size(); ++a) {
    for (std::size_t b = 0; b < a; ++b) {
      if (members[a].gpu == members[b].gpu && members[a].host == members[b].host &&
          setting("NCCL_MULTI_RANK_GPU_ENABLE") != "1") {
        last_warning = "Duplicate GPU detected";
        return ncclInvalidUsage;
      }
    }
  }
  return ncclSuccess;
}

void launch(ncclComm& self, Queue& queue, const std::weak_ptr<Traffic>& weak) {
  const bool fails = is_to_fail(Event::nccl_operation);
  const bool hangs = is_to_fail(Event::nccl_silence);
  const auto step = [&self, weak, fails, hangs] {
    const std::shared_ptr<Traffic> traffic = weak.lock();
    if (traffic == nullptr) return true;
    if (fails) {
      last_warning = "an emulated link has failed";
      self.state = ncclRemoteError;
    }
    if (fails || hangs || !traffic->step()) return false;
    self.in_flight.remove(traffic);
    return true;
  };
  queue.waiting.push_back({step, true});
}

ncclResult_t add_call(const char* name, ncclComm_t communicator, cudaStream_t stream, int peer,
                      const std::function<void(Traffic&)>& add) {
  ncclGroupStart();
  {
    const Lock lock = enter();
    const ncclComm& self = idle(communicator);
    if (self.state != ncclSuccess) violation("a communicator is used after it has failed");
    if (peer < 0 || peer >= self.size) violation("a peer or root that does not exist");
    const std::shared_ptr<Queue> queue = queue_of(stream);
    if (queue->gpu != self.gpu) violation("a stream of another GPU than the communicator's");
    if (open_group.traffic == nullptr) {
      open_group = {open_group.depth, communicator, queue,
                    std::make_shared<Traffic>(self.fabric, self.rank, self.size, self.gpu)};
    }
    if (open_group.communicator != communicator || open_group.queue != queue) {
      violation("a group with several communicators or streams is not emulated");
    }
    add(*open_group.traffic);
    // Real NCCL logs its calls under the same setting and names.
    if (setting("NCCL_DEBUG_SUBSYS") == "COLL") std::fprintf(stderr, "NCCL INFO %s:\n", name);
  }
  return ncclGroupEnd();
}

ncclResult_t report(ncclComm_t communicator, int ncclComm::*field, int* value) {
  const Lock lock = enter();
  *value = idle(communicator).*field;
  return ncclSuccess;
}

void require_in_place(const void* source, const void* target) {
  if (source != target) violation("only collectives in place are emulated");
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the names are NCCL's.
extern "C" {

const char* ncclGetErrorString(ncclResult_t code) {
  if (code == ncclRemoteError) return "remote process exited or there was a network error";
  return code == ncclInvalidUsage ? "invalid usage" : "unhandled system error";
}

ncclResult_t ncclGetVersion(int* number) {
  *number = version();
  return ncclSuccess;
}

const char* ncclGetLastError(ncclComm_t) {
  const Lock lock = enter();
  return last_warning;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  Fabric::create().copy(id->internal, sizeof id->internal - 1);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  Lock lock = enter();
  if (rank < 0 || rank >= size || size > Fabric::kMostRanks) violation("a rank or size is invalid");
  if (config != nullptr && (config->magic != 0xcafebeef || config->version < 21400 ||
                            config->size < offsetof(ncclConfig_t, blocking) + sizeof(int))) {
    violation("a configuration that NCCL would refuse or ignore");
  }
  const std::string_view forced = setting("NCCL_COMM_BLOCKING");
  const bool is_blocking =
      forced.empty() ? config == nullptr || config->blocking != 0 : forced == "1";
  ncclComm& self =
      *(*made = new ncclComm{Fabric::open(id.internal), rank, size, current_gpu(), is_blocking});
  if (is_to_fail(Event::nccl_start)) return begin(lock, self, [] { return ncclSystemError; });
  if (is_to_fail(Event::nccl_stall)) return begin(lock, self, [] { return ncclInProgress; });
  Fabric::Member& member = self.fabric->members[rank];
  if (member.has_joined) violation("two members of a communicator have the same rank");
  member.ranks = size;
  member.gpu = self.gpu;
  member.host = std::hash<std::string_view>()(setting("NCCL_HOSTID"));
  member.has_joined = true;
  return begin(lock, self, [&self] { return meet_peers(self); });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t* state) {
  const Lock lock = enter();
  *state = poll(*communicator);
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t communicator) {
  const Lock lock = enter();
  complete_job(living(communicator));
  *communicator = {.is_gone = true};
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t communicator) {
  const Lock lock = enter();
  if (!idle(communicator).in_flight.empty()) {
    violation("a communicator is destroyed while work is queued on it");
  }
  *communicator = {.is_gone = true};
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t self, int* size) {
  return report(self, &ncclComm::size, size);
}
ncclResult_t ncclCommUserRank(ncclComm_t self, int* rank) {
  return report(self, &ncclComm::rank, rank);
}
ncclResult_t ncclCommCuDevice(ncclComm_t self, int* gpu) {
  return report(self, &ncclComm::gpu, gpu);
}

ncclResult_t ncclGroupStart() {
  ++open_group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (open_group.depth == 0) violation("ncclGroupEnd without ncclGroupStart");
  if (--open_group.depth > 0 || open_group.traffic == nullptr) return ncclSuccess;
  Lock lock = enter();
  OpenGroup group = std::exchange(open_group, {});
  ncclComm& self = living(group.communicator);
  group.traffic->connect();
  const std::weak_ptr<Traffic> traffic = self.in_flight.emplace_back(std::move(group.traffic));
  return begin(lock, self, [&self, queue = group.queue, traffic] {
    if (!traffic.lock()->connect()) return ncclInProgress;
    launch(self, *queue, traffic);
    return ncclSuccess;
  });
}

ncclResult_t ncclSend(const void* data, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t communicator, cudaStream_t stream) {
  return add_call("Send", communicator, stream, peer, [&](Traffic& traffic) {
    traffic.send({Signature::Kind::send_and_receive, count, type}, data, peer);
  });
}

ncclResult_t ncclRecv(void* data, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t communicator, cudaStream_t stream) {
  return add_call("Recv", communicator, stream, peer, [&](Traffic& traffic) {
    traffic.receive({Signature::Kind::send_and_receive, count, type}, data, peer);
  });
}

ncclResult_t ncclBroadcast(const void* source, void* target, std::size_t count, ncclDataType_t type,
                           int root, ncclComm_t communicator, cudaStream_t stream) {
  require_in_place(source, target);
  return add_call("Broadcast", communicator, stream, root, [&](Traffic& traffic) {
    traffic.broadcast({Signature::Kind::broadcast, count, type, root}, target);
  });
}

ncclResult_t ncclAllReduce(const void* source, void* target, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t communicator, cudaStream_t stream) {
  require_in_place(source, target);
  const bool is_average = operation == ncclAvg && (type == ncclFloat32 || type == ncclFloat64);
  if (operation != ncclSum && !is_average) violation("a reduction that is not emulated");
  return add_call("AllReduce", communicator, stream, 0, [&](Traffic& traffic) {
    traffic.all_reduce({is_average ? Signature::Kind::average : Signature::Kind::sum, count, type},
                       target);
  });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)

}  // namespace shardwright::emulation
