#pragma once

#include <chrono>
#include <cstring>
#include <fstream>

#include <nlohmann/json.hpp>

#include <shardwright/shardwright.h>

#include "shard/crc.h"
#include "shard/huge_pages.h"

namespace shardwright::bench {

using Json = nlohmann::json;

inline std::int64_t memory_status(const std::string& field) {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(field + ":")) return std::stoll(line.substr(field.size() + 1)) * 1024;
  }
  throw IoError("/proc/self/status has no " + field);
}

inline std::uint32_t crc(std::uint32_t before, const std::byte* data, std::int64_t size) {
  return crc32_of({data, static_cast<std::size_t>(size)}, before);
}

/// Makes the kernel hand over the pages now, outside the timed part.
inline void touch(const Tensor& tensor) { std::memset(tensor.data(), 1, tensor.nbytes()); }

/// A virtual machine is slow to back pages that it has not used lately. So a contender that will
/// take this much new memory, or page cache, first touches and frees half as much again.
inline void warm_free_memory(std::int64_t bytes) {
  const Tensor used = Tensor::empty({bytes * 3 / 2}, DType::uint8);
  advise_huge_pages(used.data(), used.nbytes());
  touch(used);
}

/// The same for the page cache that a request says this rank will fill.
inline void warm_page_cache(const Json& request) {
  if (request.contains("cached")) warm_free_memory(request.at("cached"));
}

template <class Action>
Json measure(const Group& group, const Action& action) {
  const std::int64_t resident = memory_status("VmRSS");
  group.barrier();
  const auto start = std::chrono::steady_clock::now();
  action();
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  const std::int64_t peak = memory_status("VmHWM");
  group.barrier();
  return {{"rank", group.rank()}, {"seconds", time.count()}, {"before", resident}, {"peak", peak}};
}

// Each is one rank of an operation that bench_rank's argument names.
Json time_bare_read(const Json& request, const Group& group);
Json time_bare_copy(const Json& request, const Group& group);
Json time_bare_write(const std::string& folder, const std::vector<Tensor>& slices,
                     const Group& group);
Json simulate_plan(const Json& request);

}  // namespace shardwright::bench
