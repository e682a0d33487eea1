#include "shard/huge_pages.h"

#include <sys/mman.h>

#include <cstdint>

namespace shardwright {

bool advise_huge_pages(const void* begin, std::size_t size) {
  const std::size_t lead = (0 - reinterpret_cast<std::uintptr_t>(begin)) % kHugePage;
  if (size < lead + kHugePage) return false;
  madvise(static_cast<std::byte*>(const_cast<void*>(begin)) + lead,
          (size - lead) / kHugePage * kHugePage, MADV_HUGEPAGE);
  return true;
}

}  // namespace shardwright
