#include "shard/crc.h"

#include <zlib.h>

#include <vector>

#include <gtest/gtest.h>

#include "tests/support/dice.h"

namespace shardwright::test {
namespace {

std::vector<std::byte> noise(std::size_t size, Dice& dice) {
  std::vector<std::byte> bytes(size);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(dice.between(0, 255));
  return bytes;
}

std::uint32_t by_zlib(std::span<const std::byte> bytes, std::uint32_t before = 0) {
  return crc32_z(before, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

TEST(Crc, IsZlibsAtEveryLengthAndAlignment) {
  Dice dice(1);
  const std::vector<std::byte> bytes = noise(3000, dice);
  for (std::size_t size = 0; size < 2900; ++size) {
    const auto part = std::span(bytes).subspan(dice.between(0, 99), size);
    const std::uint32_t before = dice.one_in(3) ? 0 : by_zlib(std::span(bytes).first(size));
    ASSERT_EQ(crc32_of(part, before), by_zlib(part, before)) << size;
  }
}

TEST(Crc, OfAMatrixFollowsFromThoseOfItsColumns) {
  for (int seed = 0; seed < 50; ++seed) {
    Dice dice(seed);
    const std::int64_t rows = dice.between(1, 9);
    const std::int64_t pitch = dice.between(1, 3000);
    const std::vector<std::byte> matrix = noise(rows * pitch, dice);
    std::uint32_t sum = crc32_of_zeros(rows * pitch);
    for (std::int64_t first = 0, width = 0; first < pitch; first += width) {
      width = dice.one_in(9) ? 0 : dice.between(1, static_cast<int>(pitch - first));
      ColumnCrc columns(width, pitch);
      for (std::int64_t row = 0; row < rows; ++row) columns.add_row(&matrix[row * pitch + first]);
      sum ^= columns.term(pitch - first - width);
    }
    EXPECT_EQ(sum, by_zlib(matrix)) << "seed " << seed;
  }
}

}  // namespace
}  // namespace shardwright::test
