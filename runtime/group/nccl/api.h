#pragma once

#include <array>
#include <cstdlib>

#include "runtime/device/cuda/api.h"

struct ncclComm;  // NOLINT(readability-identifier-naming): NCCL's own name.

// What nccl.h would say, as of NCCL 2.14, which brought non-blocking communicators. Every later
// version takes these. tests/gpu/api_test.cpp compares them with the real header.
namespace shardwright::nccl {

constexpr int kOldestVersion = 21400;

using Result = int;
constexpr Result kSuccess = 0;
constexpr Result kInProgress = 7;

enum class Type { uint8 = 1, int32 = 2, int64 = 4, float32 = 7, float64 = 8 };
enum class Reduction { sum = 0, average = 4 };

struct UniqueId {
  std::array<char, 128> bytes;
};

/// Later versions have more fields, and give them their defaults if they are told this version.
struct Config {
  std::size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = kOldestVersion;
  int blocking = 0;
  int padding = 0;
};

// Each function's name and type.
#define SHARDWRIGHT_NCCL_FUNCTIONS(X)                                                           \
  X(ncclGetVersion, Result(int*))                                                               \
  X(ncclGetErrorString, const char*(Result))                                                    \
  X(ncclGetLastError, const char*(ncclComm*))                                                   \
  X(ncclGetUniqueId, Result(UniqueId*))                                                         \
  X(ncclCommInitRankConfig, Result(ncclComm**, int, UniqueId, int, Config*))                    \
  X(ncclCommGetAsyncError, Result(ncclComm*, Result*))                                          \
  X(ncclCommAbort, Result(ncclComm*))                                                           \
  X(ncclCommDestroy, Result(ncclComm*))                                                         \
  X(ncclCommCount, Result(ncclComm*, int*))                                                     \
  X(ncclCommUserRank, Result(ncclComm*, int*))                                                  \
  X(ncclCommCuDevice, Result(ncclComm*, int*))                                                  \
  X(ncclGroupStart, Result())                                                                   \
  X(ncclGroupEnd, Result())                                                                     \
  X(ncclSend, Result(const void*, std::size_t, Type, int, ncclComm*, CUstream_st*))             \
  X(ncclRecv, Result(void*, std::size_t, Type, int, ncclComm*, CUstream_st*))                   \
  X(ncclBroadcast, Result(const void*, void*, std::size_t, Type, int, ncclComm*, CUstream_st*)) \
  X(ncclAllReduce,                                                                              \
    Result(const void*, void*, std::size_t, Type, Reduction, ncclComm*, CUstream_st*))

struct Api {
  SharedLibrary library;
  SHARDWRIGHT_NCCL_FUNCTIONS(SHARDWRIGHT_IMPORT)  // NOLINT(readability-identifier-naming)
};

/// A process must have only one NCCL, so one that it has already, such as PyTorch's, comes first.
inline SharedLibrary load_library() {
  constexpr const char* kFile = "libnccl.so.2";
  if (const auto loaded = SharedLibrary::if_loaded(kFile)) return *loaded;
  const char* named = std::getenv("SHARDWRIGHT_NCCL_LIBRARY");
  return SharedLibrary::load(named != nullptr && *named != '\0' ? named : kFile);
}

/// Throws Error if there is no NCCL, or one that is too old.
inline const Api& api() try {
  static const Api kLoaded{load_library()};
  return kLoaded;
} catch (const Error& error) {
  throw Error(std::string("found no NCCL 2.14 or later (") + error.what() + ")");
}

}  // namespace shardwright::nccl
