// A small chunk of DCP is not parsed if it is wrapped like one that was.
#include <algorithm>
#include <cstring>
#include <thread>

#include <gtest/gtest.h>

#include <shardwright/checkpoint.h>

#include "formats/dcp/chunk_frame.h"
#include "tests/support/scratch.h"

namespace shardwright::test {
namespace {

struct BytesInMemory final : ByteSource {
  void read(std::int64_t offset, std::span<std::byte> out) const override {
    ++reads;
    std::memcpy(out.data(), &bytes.at(offset), out.size());
  }
  bool is_in_memory() const override { return true; }

  std::string bytes;
  mutable int reads = 0;
};

std::string outcome_of(const Frame& frame, const ByteSource& bytes) try {
  const StoredView view = frame.resolve(bytes, {"data"});
  const Checksum& sum = view.source.checksum;
  return fmt::format("{} {} {} {} {} {}", view.offset, view.strides.at(0),
                     static_cast<int>(sum.kind), sum.begin, sum.end, sum.expected);
} catch (const FormatError& error) {
  return error.what();
}

TEST(SmallChunks, DamageToTheirWrappingIsJudgedAsByTheParser) {
  const Scratch scratch;
  const Tensor ones = Tensor::zeros({16}, DType::uint8);
  std::ranges::fill(ones.values<std::uint8_t>(), 1);
  save({{"a", Tensor::zeros({16}, DType::uint8)}, {"b", ones}}, scratch.path("two"),
       {.format = "dcp", .sync = false});
  BytesInMemory file;
  file.bytes = read_file(scratch.path("two/__0_0.distcp"));
  const std::int64_t size = std::ssize(file.bytes) / 2;
  const dcp::ChunkFrame first(0, size, DType::uint8, {16});
  const dcp::ChunkFrame second(size, size, DType::uint8, {16});
  ASSERT_NE(first.resolve(file, {}).source.checksum.expected,
            second.resolve(file, {}).source.checksum.expected);
  file.reads = 0;
  second.resolve(file, {});
  ASSERT_EQ(file.reads, 2) << "it should look once on each side of the elements";

  for (std::int64_t at = size; at < 2 * size; ++at) {
    file.bytes[at] ^= 0x10;
    std::string parsed;  // By a thread that has seen no other chunk.
    std::thread([&] { parsed = outcome_of(second, file); }).join();
    first.resolve(file, {});
    EXPECT_EQ(outcome_of(second, file), parsed) << "byte " << at - size;
    file.bytes[at] ^= 0x10;
  }
}

}  // namespace
}  // namespace shardwright::test
