#include "runtime/jobs/write/file_parts.h"

#include <gtest/gtest.h>

#include "shard/binary.h"
#include "shard/crc.h"
#include "tests/support/dice.h"

namespace shardwright::test {
namespace {

// A layout with every kind of content, at no alignment, and the bytes that it stands for.
class RandomFile {
 public:
  explicit RandomFile(unsigned seed) : dice_(seed) {
    std::vector<std::pair<std::size_t, std::uint32_t>> sums_for_the_end;
    for (std::int64_t left = up_to(6); left > 0; --left) {
      add_literal();
      const std::int64_t header = layout.size;
      add_bytes(noise(4));
      const Region& region = add_region();
      const std::uint32_t crc = crc32_of(bytes_of(expected).subspan(region.offset));
      if (up_to(2) == 1) {
        add_block_sums();
      } else {
        put_sum(layout.regions.back(), header, crc);
        sums_for_the_end.emplace_back(layout.regions.size() - 1, crc);
      }
    }
    for (const auto& [region, crc] : sums_for_the_end) {
      add_bytes(noise(4));
      put_sum(layout.regions[region], layout.size - 4, crc);
    }
  }

  std::int64_t up_to(std::int64_t most) { return dice_.between(1, static_cast<int>(most)); }

  FileLayout layout;
  std::string expected;

 private:
  std::string noise(std::int64_t size) {
    std::string bytes(size, '\0');
    for (char& byte : bytes) byte = static_cast<char>(up_to(255));
    return bytes;
  }

  void add_bytes(const std::string& bytes) {
    layout.append(bytes);
    expected += bytes;
  }

  void add_literal() {
    expected.append(up_to(20), '\0');
    layout.size = std::ssize(expected);
    const std::string bytes = noise(up_to(300));
    if (up_to(2) == 1) return add_bytes(bytes);
    ByteChain chain;
    chain.append(std::ssize(bytes), [bytes](const ByteSink& sink) { sink(bytes); });
    layout.append(chain);
    expected += bytes;
  }

  const Region& add_region() {
    const DType dtype = std::array{DType::uint8, DType::float32, DType::complex128}[up_to(3) - 1];
    Region& region = layout.regions.emplace_back(Region{layout.size});
    for (std::int64_t left = up_to(3); left > 0; --left) {
      const Tensor tensor = Tensor::empty({up_to(9), up_to(9)}, dtype);
      const std::string bytes = noise(tensor.nbytes());
      std::ranges::copy(bytes_of(bytes), tensor.data());
      region.slots.push_back({make_memory_entry(tensor), Box::whole(tensor.shape())});
      layout.skip(tensor.nbytes());
      expected += bytes;
    }
    return region;
  }

  void add_block_sums() {
    constexpr std::int64_t kBlock = 64;
    Checksum& sums = layout.regions.back().checksum;
    sums = {Checksum::Kind::blocks,
            0,
            layout.regions.back().offset,
            layout.size,
            kBlock,
            layout.size,
            7};
    for (std::int64_t at = sums.begin; at < sums.end; at += kBlock) {
      const auto block = bytes_of(expected).subspan(at, std::min(kBlock, sums.end - at));
      expected += encode_fixed(block_crc(sums.salt, at, block));
    }
    layout.size = std::ssize(expected);
  }

  void put_sum(Region& region, std::int64_t at, std::uint32_t crc) {
    region.crc_offsets.push_back(at);
    expected.replace(at, sizeof crc, encode_fixed(crc));
  }

  Dice dice_;
};

class GatheredParts final : public PartSink {
 public:
  // Stale bytes, as in a buffer that is used again.
  Buffer take_buffer() override {
    Buffer buffer;
    std::ranges::fill(buffer.take(1024), std::byte{0xa5});
    return buffer;
  }
  void put(std::int64_t number, Buffer buffer, std::int64_t size) override {
    const std::string bytes(reinterpret_cast<const char*>(buffer.take(size).data()), size);
    EXPECT_TRUE(parts.emplace(number, bytes).second);
  }

  std::map<std::int64_t, std::string> parts;
};

class AppendOnlyFile final : public OutputFile {
 public:
  void write(std::int64_t offset, std::span<const std::byte> some) override {
    EXPECT_EQ(offset, std::ssize(bytes));
    bytes.append(reinterpret_cast<const char*>(some.data()), some.size());
  }
  void finish(bool /*sync*/) override {}

  std::string bytes;
};

void stream_alone(const BatchSource& next) { Engine({}, {}).stream(next); }

TEST(FileParts, OfAnySizeAndOwnersMakeTheFile) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    RandomFile file(seed);
    const std::int64_t part_size = file.up_to(700);
    const std::int64_t count = (file.layout.size + part_size - 1) / part_size;
    GatheredParts sink;
    std::vector<std::unique_ptr<FileParts>> owners;
    Patches patches;
    for (std::int64_t first = 0, end = 0; first < count; first = end) {
      end = first + file.up_to(count - first);
      owners.push_back(std::make_unique<FileParts>(part_size, first, end, sink));
      merge_patches(patches, owners.back()->fill(file.layout, stream_alone, 1 << 20));
    }
    for (const auto& owner : owners) owner->complete(patches);
    std::string found;
    for (const auto& [number, bytes] : sink.parts) found += bytes;
    ASSERT_EQ(found, file.expected) << "seed " << seed;
  }
}

// Deals the parts out to owners at random. Returns the sums that they note.
FileParts::Sums fill_resuming(RandomFile& file, std::int64_t part_size, const FileParts::Sums& kept,
                              PartSink& sink) {
  const std::int64_t count = (file.layout.size + part_size - 1) / part_size;
  std::vector<std::unique_ptr<FileParts>> owners;
  Patches patches;
  FileParts::Sums noted;
  for (std::int64_t first = 0, end = 0; first < count; first = end) {
    end = first + file.up_to(count - first);
    FileParts& owner =
        *owners.emplace_back(std::make_unique<FileParts>(part_size, first, end, sink));
    owner.resume({kept.lower_bound(first), kept.lower_bound(end)});
    merge_patches(patches, owner.fill(file.layout, stream_alone, 1 << 20));
    noted.merge(owner.take_sums());
  }
  for (const auto& owner : owners) owner->complete(patches);
  return noted;
}

TEST(FileParts, GoOnFromAnyThatWereKept) {
  std::size_t all_kept = 0;
  for (unsigned seed = 0; seed < 300; ++seed) {
    RandomFile file(seed);
    const std::int64_t part_size = file.up_to(700);
    GatheredParts sink;
    FileParts::Sums kept = fill_resuming(file, part_size, {}, sink);
    std::erase_if(kept, [&](const auto&) { return file.up_to(3) == 1; });
    std::erase_if(sink.parts, [&](const auto& part) { return !kept.contains(part.first); });
    all_kept += kept.size();
    fill_resuming(file, part_size, kept, sink);
    std::string found;
    for (const auto& [number, bytes] : sink.parts) found += bytes;
    ASSERT_EQ(found, file.expected) << "seed " << seed;
  }
  EXPECT_GT(all_kept, 1000U);
}

TEST(FileParts, WriteAFileInOrderThoughItsSumsComeFirst) {
  for (unsigned seed = 0; seed < 100; ++seed) {
    const RandomFile file(seed);
    AppendOnlyFile output;
    write_in_order(file.layout, output, stream_alone);
    ASSERT_EQ(output.bytes, file.expected) << "seed " << seed;
  }
}

}  // namespace
}  // namespace shardwright::test
