#pragma once

#include <cstddef>

namespace shardwright {

/// On x86-64, and on Arm with pages of 4 KiB.
inline constexpr std::size_t kHugePage = std::size_t{2} << 20;

/// For memory that is about to be written for the first time: asks the kernel to hand it over in
/// huge pages, where whole ones fit. That costs a tenth of a fault for every small page. Returns
/// whether any fits. The memory's contents do not change, and the kernel may decline.
bool advise_huge_pages(const void* begin, std::size_t size);

/// reserve() for a vector or string that may become large, and will be filled from its start.
template <class Table>
void reserve_large(Table& table, std::size_t count) {
  table.reserve(count);
  advise_huge_pages(table.data(), count * sizeof *table.data());
}

}  // namespace shardwright
