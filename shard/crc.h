#pragma once

#include <array>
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
std::uint32_t crc32_of_zeros(std::int64_t size);

/// What some columns of a matrix of bytes add to its CRC-32. That sum is the exclusive or of
/// crc32_of_zeros() and of these terms for all its columns. So ranks that each take some columns
/// can verify the matrix together, and none need look at another's bytes.
class ColumnCrc {
 public:
  /// For `width` bytes of each row, where rows start `pitch` bytes apart.
  ColumnCrc(std::int64_t width, std::int64_t pitch);
  /// Takes the columns of the next row.
  void add_row(const std::byte* first);
  /// For a matrix that ends `rest` bytes after the last ones that were added.
  std::uint32_t term(std::int64_t rest) const;

 private:
  std::int64_t width_;
  std::array<std::array<std::uint32_t, 256>, 4> past_gap_{};
  std::uint32_t sum_ = 0;
};

}  // namespace shardwright
