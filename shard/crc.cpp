#include "shard/crc.h"

#include <isa-l/crc.h>
#include <zlib.h>

#include <array>

namespace shardwright {

std::uint32_t crc32_of(std::span<const std::byte> bytes, std::uint32_t before) {
  return crc32_gzip_refl(before, reinterpret_cast<const unsigned char*>(bytes.data()),
                         bytes.size());
}

std::uint32_t crc32_join(std::uint32_t first, std::uint32_t second, std::int64_t second_size) {
  return static_cast<std::uint32_t>(crc32_combine(first, second, second_size));
}

std::uint32_t block_crc(std::uint64_t salt, std::int64_t file_offset,
                        std::span<const std::byte> block) {
  const std::array<std::uint64_t, 2> place{salt, static_cast<std::uint64_t>(file_offset)};
  return crc32_of(block, crc32_of(std::as_bytes(std::span(place))));
}

}  // namespace shardwright
