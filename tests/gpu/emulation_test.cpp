// That the emulation is as strict as it claims. One process plays two ranks.
#include <cuda.h>
#include <gtest/gtest.h>
#include <nccl.h>

#include <array>
#include <csignal>
#include <cstring>
#include <thread>

#include "runtime/device/cuda/copy_job.h"
#include "tests/gpu/emulation/control.h"

namespace shardwright::emulation {
namespace {

constexpr std::size_t kSize = 64;

struct EmulatedGpu {
  explicit EmulatedGpu(int index) : index(index) {
    cudaSetDevice(index);
    cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
    cudaMalloc(&memory, kSize);
    cudaHostAlloc(&pinned, kSize, cudaHostAllocPortable);
  }
  void copy(void* target, const void* source, std::size_t size = kSize) const {
    cudaMemcpyAsync(target, source, size, cudaMemcpyDefault, stream);
  }
  char& first_pinned() const { return *static_cast<char*>(pinned); }

  int index;
  cudaStream_t stream = nullptr;
  cudaEvent_t event = nullptr;
  void* memory = nullptr;
  void* pinned = nullptr;
  ncclComm_t communicator = nullptr;
};

class EmulatedCuda : public ::testing::Test {
 protected:
  void launch(std::int64_t count, int offset) const {
    constexpr std::uint32_t kStartOfFatBinary = 0xba55ed50;
    CUmodule module = nullptr;
    CUfunction kernel = nullptr;
    cuModuleLoadData(&module, &kStartOfFatBinary);
    cuModuleGetFunction(&kernel, module, cuda::kCopyKernelName);
    auto* const memory = static_cast<std::byte*>(gpu.memory);
    cuda::CopyJob job{memory, memory + offset, count, 1, 4, 4};
    job.axes[0] = {count, 0, 4};
    void* arguments[] = {&job};
    cuLaunchKernel(kernel, 1, 1, 1, 32, 1, 1, 0, gpu.stream, arguments, nullptr);
    cudaStreamSynchronize(gpu.stream);
  }

  EmulatedGpu other{1};
  EmulatedGpu gpu{0};
};

TEST_F(EmulatedCuda, TheHostCannotTouchDeviceMemory) {
  auto* const memory = static_cast<volatile char*>(gpu.memory);
  // A sanitizer's handler would turn the signal into an exit status.
  struct sigaction usual {};
  sigaction(SIGSEGV, nullptr, &usual);
  std::signal(SIGSEGV, SIG_DFL);
  EXPECT_EXIT(*memory = 1, ::testing::KilledBySignal(SIGSEGV), "");
  EXPECT_EXIT(std::exit(*memory), ::testing::KilledBySignal(SIGSEGV), "");
  sigaction(SIGSEGV, &usual, nullptr);
}

TEST_F(EmulatedCuda, WorkHappensOnlyAsFarAsItIsWaitedFor) {
  gpu.first_pinned() = 0;
  for (const int value : {1, 2}) {
    cudaMemsetAsync(gpu.memory, value, kSize, gpu.stream);
    gpu.copy(gpu.pinned, gpu.memory);
    if (value == 1) cudaEventRecord(gpu.event, gpu.stream);
  }
  cudaStreamSynchronize(other.stream);
  EXPECT_EQ(gpu.first_pinned(), 0);
  EXPECT_EQ(cudaEventQuery(gpu.event), cudaSuccess);
  EXPECT_EQ(gpu.first_pinned(), 1);
  cudaDeviceSynchronize();
  EXPECT_EQ(gpu.first_pinned(), 2);
}

TEST_F(EmulatedCuda, RefusesMemoryThatWorkMayNotUse) {
  std::array<char, kSize> pageable{};
  EXPECT_DEATH(gpu.copy(gpu.memory, pageable.data()), "not pinned");
  EXPECT_DEATH(gpu.copy(gpu.memory, gpu.pinned, kSize + 1), "out of bounds");
  EXPECT_DEATH(gpu.copy(gpu.memory, gpu.memory), "overlap");
  EXPECT_DEATH(gpu.copy(other.memory, gpu.pinned), "not of GPU 0");
  cudaFree(gpu.memory);
  EXPECT_DEATH(gpu.copy(gpu.memory, gpu.pinned), "freed");
  EXPECT_DEATH(cudaFree(gpu.memory), "not an allocation");
}

TEST_F(EmulatedCuda, RefusesToFreeMemoryUnderQueuedWork) {
  gpu.copy(gpu.memory, gpu.pinned);
  EXPECT_DEATH(cudaFree(gpu.memory), "freed while work is queued");
  EXPECT_DEATH(cudaFreeHost(gpu.pinned), "freed while work is queued");
  cudaStreamSynchronize(gpu.stream);
  EXPECT_EQ(cudaFree(gpu.memory), cudaSuccess);
}

TEST_F(EmulatedCuda, RefusesTheWrongCurrentGpu) {
  EXPECT_DEATH(other.copy(other.memory, other.pinned), "another GPU than the current one");
  EXPECT_DEATH(cudaEventRecord(gpu.event, other.stream), "different GPUs");
  EXPECT_DEATH(std::thread([&] { gpu.copy(gpu.memory, gpu.pinned); }).join(), "no current GPU");
}

TEST_F(EmulatedCuda, ChecksEachAccessOfAKernel) {
  launch(15, 4);
  EXPECT_DEATH(launch(16, 4), "out of bounds");
  EXPECT_DEATH(launch(1, 6), "misaligned");
}

TEST_F(EmulatedCuda, FailsWhenAsked) {
  void* memory = nullptr;
  shardwright_emulation_fail(Event::allocation, 1);
  for (const cudaError_t expected : {cudaSuccess, cudaErrorMemoryAllocation, cudaSuccess}) {
    EXPECT_EQ(cudaMalloc(&memory, 1), expected);
  }
  gpu.first_pinned() = 5;
  shardwright_emulation_fail(Event::copy, 0);
  gpu.copy(gpu.pinned, gpu.memory);
  EXPECT_EQ(cudaStreamSynchronize(gpu.stream), cudaErrorECCUncorrectable);
  EXPECT_EQ(gpu.first_pinned(), 5);
  // The error lasts, on that GPU alone.
  EXPECT_EQ(cudaStreamSynchronize(gpu.stream), cudaErrorECCUncorrectable);
  EXPECT_EQ(cudaMalloc(&memory, 1), cudaErrorECCUncorrectable);
  EXPECT_EQ(cudaStreamSynchronize(other.stream), cudaSuccess);
  shardwright_emulation_recover();
  EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
}

TEST_F(EmulatedCuda, EachThreadHasAPerThreadStreamOfItsOwn) {
  gpu.first_pinned() = 0;
  std::thread([&] {
    cudaSetDevice(gpu.index);
    cudaMemsetAsync(gpu.memory, 1, kSize, cudaStreamPerThread);
    cudaMemcpyAsync(gpu.pinned, gpu.memory, kSize, cudaMemcpyDefault, cudaStreamPerThread);
  }).join();
  cudaStreamSynchronize(cudaStreamPerThread);
  EXPECT_EQ(gpu.first_pinned(), 0);
  cudaDeviceSynchronize();
  EXPECT_EQ(gpu.first_pinned(), 1);
}

TEST_F(EmulatedCuda, AnOldNcclKeepsAJobInItsThreadUntilAnotherCall) {
  setenv("SHARDWRIGHT_EMULATED_NCCL", "22501", 1);
  const auto start = [] {
    ncclUniqueId id;
    ncclGetUniqueId(&id);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t made = nullptr;
    ncclResult_t state = ncclCommInitRankConfig(&made, 1, id, 0, &config);
    while (state == ncclInProgress) ncclCommGetAsyncError(made, &state);
    return made;
  };
  ncclComm_t first = start();
  int ranks = 0;
  EXPECT_DEATH(start(), "before its job on another communicator is completed");
  EXPECT_DEATH(std::thread([&] { ncclCommCount(first, &ranks); }).join(), "by another thread");
  ncclCommCount(first, &ranks);
  ncclCommCount(start(), &ranks);
}

class EmulatedNccl : public ::testing::Test {
 protected:
  void start(int second_gpu) {
    ncclUniqueId id;
    ncclGetUniqueId(&id);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    for (int rank = 0; rank < 2; ++rank) {
      cudaSetDevice(rank * second_gpu);
      ASSERT_EQ(ncclCommInitRankConfig(&ranks[rank].communicator, 2, id, rank, &config),
                ncclInProgress);
    }
  }
  void SetUp() override {
    setenv("SHARDWRIGHT_EMULATED_NCCL", "22602", 1);  // One thread could not play two ranks before.
    start(1);
    ASSERT_EQ(poll(), ncclSuccess);
  }

  /// Gives both ranks every chance to finish, and returns the state of the first.
  ncclResult_t poll() {
    ncclResult_t state = ncclSuccess;
    for (int turn = 0; turn < 21; ++turn) {
      const EmulatedGpu& rank = ranks[turn % 2];
      cudaEventRecord(rank.event, rank.stream);
      is_idle = cudaEventQuery(rank.event) == cudaSuccess;
      ncclCommGetAsyncError(rank.communicator, &state);
    }
    return state;
  }
  void send(std::size_t count = 8, ncclDataType_t type = ncclInt32) {
    ncclSend(ranks[0].memory, count, type, 1, ranks[0].communicator, ranks[0].stream);
  }
  void receive(std::size_t count = 8, ncclDataType_t type = ncclInt32) {
    ncclRecv(ranks[1].memory, count, type, 0, ranks[1].communicator, ranks[1].stream);
  }
  static void broadcast(const EmulatedGpu& rank, int root) {
    ncclBroadcast(rank.memory, rank.memory, 8, ncclInt32, root, rank.communicator, rank.stream);
  }

  std::array<EmulatedGpu, 2> ranks{EmulatedGpu(0), EmulatedGpu(1)};
  bool is_idle = false;
};

TEST_F(EmulatedNccl, RefusesUnmatchedCounts) {
  send(8);
  receive(7);
  EXPECT_DEATH(poll(), "unmatched");
}

TEST_F(EmulatedNccl, RefusesUnmatchedTypes) {
  send(8, ncclInt32);
  receive(8, ncclFloat32);
  EXPECT_DEATH(poll(), "unmatched");
}

TEST_F(EmulatedNccl, RefusesAnotherOrderOfCalls) {
  send();
  broadcast(ranks[1], 0);
  EXPECT_DEATH(poll(), "unmatched");
}

TEST_F(EmulatedNccl, RefusesAnotherRoot) {
  for (const EmulatedGpu& rank : ranks) broadcast(rank, rank.index);
  EXPECT_DEATH(poll(), "unmatched");
}

TEST_F(EmulatedNccl, RefusesTwoRanksOnOneGpu) {
  start(0);
  EXPECT_EQ(poll(), ncclInvalidUsage);
}

TEST_F(EmulatedNccl, RefusesMemoryAndStreamsOfOthers) {
  EXPECT_DEATH(send(kSize), "out of bounds");
  ranks[0].memory = ranks[0].pinned;
  EXPECT_DEATH(send(), "not of GPU 0");
  ranks[1].stream = ranks[0].stream;
  EXPECT_DEATH(receive(), "another GPU");
}

TEST_F(EmulatedNccl, ACallWaitsForItsPeerAndHoldsTheCommunicator) {
  send();
  EXPECT_EQ(poll(), ncclInProgress);
  EXPECT_DEATH(send(), "while its state is ncclInProgress");
  EXPECT_DEATH(cudaFree(ranks[0].memory), "freed while work is queued");
  receive();
  EXPECT_EQ(poll(), ncclSuccess);
  EXPECT_TRUE(is_idle);
  send();
  EXPECT_EQ(poll(), ncclSuccess);
  EXPECT_FALSE(is_idle);
  EXPECT_DEATH(ncclCommDestroy(ranks[0].communicator), "destroyed while work is queued");
  ncclCommAbort(ranks[0].communicator);
  cudaStreamSynchronize(ranks[0].stream);
}

TEST_F(EmulatedNccl, AFailedOperationEndsOnlyByAnAbort) {
  shardwright_emulation_fail(Event::nccl_operation, 0);
  send();
  receive();
  EXPECT_EQ(poll(), ncclRemoteError);
  EXPECT_FALSE(is_idle);
  for (const EmulatedGpu& rank : ranks) {
    ncclCommAbort(rank.communicator);
    EXPECT_EQ(cudaEventQuery(rank.event), cudaSuccess);
  }
  EXPECT_DEATH(send(), "after it was aborted");
}

}  // namespace
}  // namespace shardwright::emulation
