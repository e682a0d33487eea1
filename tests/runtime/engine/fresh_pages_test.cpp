#include "runtime/engine/local/fresh_pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include <gtest/gtest.h>

#include "shard/huge_pages.h"

namespace shardwright {
namespace {

class FreshTargets : public ::testing::Test {
 protected:
  static constexpr std::int64_t kSize = 16 * kHugePage;

  void SetUp() override {
    // Where the system gives huge pages unasked, they would hide which pages were asked for.
    if (madvise(memory, kSize, MADV_NOHUGEPAGE) != 0 || madvise(memory, 0, 23) != 0)
      GTEST_SKIP() << "this kernel takes no such advice";
  }
  void TearDown() override { munmap(memory, kSize); }

  void fill(std::int64_t offset, std::int64_t size) {
    pages.fault_in(
        Piece{.source = Source{}, .target = memory + offset, .axes = {Axis{size, 1, 1}}});
  }
  std::int64_t resident_bytes() const {
    std::vector<unsigned char> flags(kSize / page);
    mincore(memory, kSize, flags.data());
    return page * std::ranges::count_if(flags, [](unsigned char flag) { return (flag & 1) != 0; });
  }

  const std::int64_t page = sysconf(_SC_PAGESIZE);
  std::byte* memory = static_cast<std::byte*>(
      mmap(nullptr, kSize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  FreshPages pages;
};

TEST_F(FreshTargets, GetTheirOwnPagesAndNoOthers) {
  constexpr std::int64_t kEach = 5 << 20;
  const std::array<std::int64_t, 2> offsets{3 * page, 3 * page + kEach + 9 * page};
  memory[offsets[0] + 100] = std::byte{7};
  for (const std::int64_t offset : offsets)
    pages.add(Tensor::from_blob(memory + offset, {kEach}, DType::uint8));
  pages.survey(1);
  EXPECT_EQ(resident_bytes(), page);
  fill(0, kSize);
  EXPECT_EQ(resident_bytes(), 2 * kEach);
  EXPECT_EQ(memory[offsets[0] + 100], std::byte{7});
}

TEST_F(FreshTargets, SmallOnesKeepTheBytesBetweenThem) {
  constexpr std::int64_t kPitch = (16 << 10) + 64;
  constexpr std::int64_t kCount = 600;
  for (std::int64_t i = 0; i < kCount; ++i) {
    memory[i * kPitch] = static_cast<std::byte>(i | 1);  // As an allocator's header.
    pages.add(Tensor::from_blob(memory + i * kPitch + 64, {kPitch - 64}, DType::uint8));
  }
  pages.survey(1);
  fill(0, kSize);
  EXPECT_EQ(resident_bytes(), (kCount * kPitch + page - 1) / page * page);
  for (std::int64_t i = 0; i < kCount; ++i)
    EXPECT_EQ(memory[i * kPitch], static_cast<std::byte>(i | 1));
}

TEST_F(FreshTargets, AViewWithGapsIsLeftAlone) {
  pages.add(Tensor::from_blob(memory, {16, 1 << 17}, DType::uint8, {kSize / 16, 1}));
  pages.survey(1);
  fill(0, kSize);
  EXPECT_EQ(resident_bytes(), 0);
}

}  // namespace
}  // namespace shardwright
