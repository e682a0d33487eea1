#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace shardwright {

/// zlib's CRC-32 of `bytes`, continuing from the sum of what came before them.
std::uint32_t crc32_of(std::span<const std::byte> bytes, std::uint32_t before = 0);
/// The CRC-32 of two ranges in a row, from the sum of each.
std::uint32_t crc32_join(std::uint32_t first, std::uint32_t second, std::int64_t second_size);
/// The sum of a block under Checksum::Kind::blocks: the CRC-32 of `salt` and `file_offset`, each as
/// 8 little-endian bytes, and then the block. So a block in the wrong file or place does not pass.
std::uint32_t block_crc(std::uint64_t salt, std::int64_t file_offset,
                        std::span<const std::byte> block);

}  // namespace shardwright
