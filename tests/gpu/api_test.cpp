// The product declares CUDA's and NCCL's functions itself. These tests hold that against the real
// headers and libraries. SHARDWRIGHT_REAL_DRIVER and SHARDWRIGHT_REAL_NCCL name other libraries
// than the build has found, such as the oldest ones.
#include <cuda.h>
#include <gtest/gtest.h>
#include <nccl.h>

#include <bit>

#include "runtime/device/cuda/api.h"
#include "runtime/group/nccl/api.h"

namespace shardwright {
namespace {

// All that a call's machine code depends on.
template <class T>
constexpr std::size_t passing_of() {
  return std::is_pointer_v<T> ? 1000 : std::is_class_v<T> ? 2000 + sizeof(T) : sizeof(T);
}

template <class Result, class... Parameters>
std::vector<std::size_t> shape_of(Result (*)(Parameters...)) {
  return {passing_of<Result>(), passing_of<Parameters>()...};
}

SharedLibrary real_library(const char* variable, const char* built_with) {
  const char* named = std::getenv(variable);
  return SharedLibrary::load(named != nullptr ? named : built_with);
}

#define EXPECT_AS_DECLARED(name, type)                                                \
  EXPECT_EQ(shape_of(decltype(Api::name){}), shape_of(decltype(&::name){})) << #name; \
  EXPECT_TRUE(real.has(#name)) << #name;

TEST(RealInterfaces, TheDriverHasEveryFunctionAsDeclared) {
  using namespace cuda;
  const SharedLibrary real = real_library("SHARDWRIGHT_REAL_DRIVER", REAL_DRIVER);
  ASSERT_FALSE(real.has("shardwright_emulation_count"));
  SHARDWRIGHT_CUDA_FUNCTIONS(EXPECT_AS_DECLARED)
}

TEST(RealInterfaces, NcclHasEveryFunctionAsDeclared) {
  using namespace nccl;
  const SharedLibrary real = real_library("SHARDWRIGHT_REAL_NCCL", REAL_NCCL);
  ASSERT_FALSE(real.has("shardwright_emulation_count"));
  SHARDWRIGHT_NCCL_FUNCTIONS(EXPECT_AS_DECLARED)
}

TEST(RealInterfaces, CudasConstantsAndStructures) {
  using namespace cuda;
  EXPECT_EQ(kSuccess, CUDA_SUCCESS);
  EXPECT_EQ(kOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT_EQ(kNotReady, CUDA_ERROR_NOT_READY);
  EXPECT_EQ(kPortableMemory, CU_MEMHOSTALLOC_PORTABLE);
  EXPECT_EQ(kNonBlockingStream, CU_STREAM_NON_BLOCKING);
  EXPECT_EQ(kBlockingEvent, CU_EVENT_BLOCKING_SYNC);
  EXPECT_EQ(kUntimedEvent, CU_EVENT_DISABLE_TIMING);
  EXPECT_EQ(kPerThreadStream, reinterpret_cast<std::uintptr_t>(CU_STREAM_PER_THREAD));
  const auto rows = std::bit_cast<CUDA_MEMCPY2D>(
      RowsCopy{RowsEnd{.address = 1, .pitch = 2}, RowsEnd{.address = 3, .pitch = 4}, 5, 6});
  EXPECT_EQ(std::tuple(rows.srcDevice, rows.srcPitch, rows.dstDevice, rows.dstPitch,
                       rows.WidthInBytes, rows.Height),
            std::tuple(1U, 2U, 3U, 4U, 5U, 6U));
  EXPECT_EQ(rows.srcMemoryType, CU_MEMORYTYPE_UNIFIED);
  EXPECT_EQ(rows.dstMemoryType, CU_MEMORYTYPE_UNIFIED);
}

TEST(RealInterfaces, NcclsConstantsAndStructures) {
  using namespace nccl;
  EXPECT_EQ(kSuccess, ncclSuccess);
  EXPECT_EQ(kInProgress, ncclInProgress);
  for (const auto& [ours, theirs] : {std::pair(Type::uint8, ncclUint8),
                                     {Type::int32, ncclInt32},
                                     {Type::int64, ncclInt64},
                                     {Type::float32, ncclFloat32},
                                     {Type::float64, ncclFloat64}}) {
    EXPECT_EQ(static_cast<int>(ours), theirs);
  }
  EXPECT_EQ(static_cast<int>(Reduction::sum), ncclSum);
  EXPECT_EQ(static_cast<int>(Reduction::average), ncclAvg);
  const ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  EXPECT_EQ(Config().magic, config.magic);
  EXPECT_EQ(offsetof(Config, version), offsetof(ncclConfig_t, version));
  EXPECT_EQ(offsetof(Config, blocking), offsetof(ncclConfig_t, blocking));
}

}  // namespace
}  // namespace shardwright
