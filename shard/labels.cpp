#include "shard/labels.h"

namespace shardwright::profile {

constinit thread_local Labels thread_labels;
constinit std::atomic<decltype(&allocate_in)> pool_hook = nullptr;

std::shared_ptr<std::byte> allocate_in(Pool pool, std::int64_t size,
                                       const PoolAllocator& allocate) {
  const auto hook = pool_hook.load();
  return hook != nullptr ? hook(pool, size, allocate) : allocate();
}

}  // namespace shardwright::profile
