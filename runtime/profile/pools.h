#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

namespace shardwright::profile {

enum class Pool { pinned, device };

/// Calls `allocate`, and shows its memory to an open profile, which cannot see a GPU's allocator.
std::shared_ptr<std::byte> allocate_in(Pool pool, std::int64_t size,
                                       const std::function<std::shared_ptr<std::byte>()>& allocate);

}  // namespace shardwright::profile
