#include "runtime/engine/local/engine.h"
#include "runtime/engine/job.h"

#include <gmock/gmock.h>

#include <atomic>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <thread>

#include "shard/crc.h"
#include "shard/geometry.h"
#include "tests/support/dice.h"
#include "tests/support/scratch.h"
#include "tests/support/watched_files.h"

namespace shardwright::test {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using Sum = Checksum::Kind;

constexpr std::int64_t kRows = 600;
constexpr std::int64_t kColumns = 1001;
constexpr std::int64_t kHeader = 100;
constexpr std::int64_t kEnd = kHeader + kRows * kColumns * 4;
constexpr std::int64_t kBlock = 16384;
constexpr std::uint64_t kSalt = 5;

std::span<const std::byte> view_of_text(std::string_view text) {
  return std::as_bytes(std::span(text));
}

/// An int32 matrix whose elements count up from 0, between a header and a table of block sums.
std::string matrix_file() {
  std::string bytes(kHeader, 'h');
  for (std::int32_t i = 0; i < kRows * kColumns; ++i) bytes.append(reinterpret_cast<char*>(&i), 4);
  for (std::int64_t at = kHeader; at < kEnd; at += kBlock) {
    const std::uint32_t sum =
        block_crc(kSalt, at, view_of_text(bytes).subspan(at, std::min(kBlock, kEnd - at)));
    bytes.append(reinterpret_cast<const char*>(&sum), 4);
  }
  return bytes;
}

/// By whether files are mapped, and by the kind of checksum.
class EngineReads : public ::testing::TestWithParam<std::tuple<bool, Sum>> {
 protected:
  EngineReads() { files.maps = std::get<0>(GetParam()); }

  /// Loads a box and returns the cost, and how many of its elements are wrong in `wrong`.
  RankCost read_box(const Box& box, const Tensor& target) {
    Engine engine(files, options);
    engine.set_name(*entry, "matrix");
    std::vector<Piece> pieces;
    engine.collect(*entry, box, target, pieces);
    const Plan plan = engine.prepare(std::move(pieces));
    engine.run(plan);
    ReadAccount account{.total = engine.finish(), .sums = engine.ledger().unsettled(0)};
    account.count_unverified();
    const RankCost cost = account.total;
    const auto* values = reinterpret_cast<const std::int32_t*>(target.data());
    const std::int64_t step = target.strides()[1];
    wrong = 0;
    for (std::int64_t row = 0; row < box.shape[0]; ++row) {
      const std::int32_t* value = values + row * target.strides()[0];
      const std::int64_t first = (box.offset[0] + row) * kColumns + box.offset[1];
      for (std::int64_t i = 0, n = box.shape[1]; i < n; ++i) wrong += value[i * step] != first + i;
    }
    return cost;
  }
  RankCost read_box(const Box& box) {
    return read_box(box, Tensor::zeros(box.shape, DType::int32));
  }

  void flip_bit_at(std::int64_t offset) const {
    std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
    const int byte = file.seekg(offset).get();
    file.seekp(offset).put(static_cast<char>(byte ^ 4));
  }

  /// Runs `action` once, when the second stretch of payload is fetched.
  void in_mid_read(std::function<void()> action) {
    const auto count = std::make_shared<std::atomic<int>>(0);
    files.on_access = [action = std::move(action), count](const auto& access) {
      if (access.fetches() && access.size > kBlock && ++*count == 2) action();
    };
  }

  static inline const std::string contents = matrix_file();
  const Sum sum = std::get<1>(GetParam());
  const Scratch scratch;
  const std::string path = scratch.write("matrix.bin", contents);
  const Checksum checksum{sum,
                          crc32_of(view_of_text(contents).subspan(kHeader, kEnd - kHeader)),
                          kHeader,
                          kEnd,
                          sum == Sum::blocks ? kBlock : 0,
                          kEnd,
                          kSalt};
  const EntryPtr entry =
      make_entry(DType::int32, {kRows, kColumns},
                 {Source{std::make_shared<SourceFile>(SourceFile{path}), nullptr, checksum},
                  kHeader,
                  {kColumns * 4, 4}});
  const Box all = Box::whole(entry->shape);
  const Box columns{{0, 500}, {kRows, 300}};
  WatchedFiles files;
  EngineOptions options{.memory = 1 << 20};
  std::int64_t wrong = 0;
};

INSTANTIATE_TEST_SUITE_P(, EngineReads,
                         ::testing::Combine(::testing::Bool(),
                                            ::testing::Values(Sum::none, Sum::whole, Sum::blocks)),
                         [](const auto& info) {
                           const Sum sum = std::get<1>(info.param);
                           return std::string(std::get<0>(info.param) ? "mapped_" : "unmapped_") +
                                  (sum == Sum::none    ? "none"
                                   : sum == Sum::whole ? "whole"
                                                       : "blocks");
                         });

TEST_P(EngineReads, AnyBoxWithAnyThreadsAndBudget) {
  for (int seed = 0; seed < 25; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Dice dice(seed);
    Box box = all;
    for (std::size_t d = 0; d < 2; ++d) {
      if (dice.one_in(3)) continue;
      box.offset[d] = dice.between(0, static_cast<int>(all.shape[d]) - 1);
      box.shape[d] = dice.between(0, static_cast<int>(all.shape[d] - box.offset[d]));
    }
    options.threads = dice.between(1, 4);
    options.memory = dice.one_of({1 << 20, 4 << 20, 32 << 20});
    const Tensor target =
        dice.one_in(3) ? Tensor::zeros({box.shape[1], box.shape[0]}, DType::int32).transpose(0, 1)
                       : Tensor::zeros(box.shape, DType::int32);
    files.bytes_fetched = 0;
    const RankCost cost = read_box(box, target);
    EXPECT_EQ(wrong, 0);
    EXPECT_EQ(cost.bytes_needed, target.nbytes());
    EXPECT_EQ(cost.bytes_read, files.bytes_fetched);
  }
}

TEST_P(EngineReads, FetchesWithinTheBudgetAndMapsOnlyWhereAllowed) {
  const bool can_map = posix_store().open(path)->map(0, 1) != nullptr;
  options.memory = 2 << 20;  // With less, reads are too small to be worth mapping.
  std::int64_t largest = 0;
  bool mapped = false;
  std::mutex mutex;
  files.on_access = [&](const auto& access) {
    const std::lock_guard lock(mutex);
    largest = std::max(largest, access.size);
    mapped = mapped || access.action == "map";
  };
  read_box(columns);
  EXPECT_LE(largest, options.memory / 2);
  EXPECT_EQ(mapped, files.maps && can_map);
}

TEST_P(EngineReads, CountsWhatNoChecksumCovered) {
  EXPECT_EQ(read_box(all).bytes_unverified, sum == Sum::none ? kEnd - kHeader : 0);
  EXPECT_EQ(read_box(columns).bytes_unverified == 0, sum != Sum::none);
  EXPECT_EQ(read_box({{10, 0}, {100, kColumns}}).bytes_unverified,
            sum == Sum::blocks ? 0 : 100 * kColumns * 4);
  options.verify = false;
  EXPECT_EQ(read_box(all).bytes_unverified, kEnd - kHeader);
}

TEST_P(EngineReads, AFlippedBitIsCaughtIfThereIsAChecksumAndItIsWanted) {
  for (const std::int64_t row : {std::int64_t{0}, kRows / 2, kRows - 1}) {
    const std::int64_t offset = kHeader + (row * kColumns + 799) * 4;
    flip_bit_at(offset);
    for (const Box& box : {all, columns}) {
      options.verify = true;
      if (sum != Sum::none) {
        EXPECT_THAT(error_of<FormatError>([&] { read_box(box); }),
                    AllOf(HasSubstr("matrix.bin: corrupt"), HasSubstr("\"matrix\"")));
        options.verify = false;
      }
      read_box(box);
      EXPECT_EQ(wrong, 1);
    }
    flip_bit_at(offset);
  }
}

TEST_P(EngineReads, AShortFileIsRefusedBeforeTheTargetChanges) {
  std::filesystem::resize_file(path, kEnd - 1);
  const Tensor target = Tensor::zeros(all.shape, DType::int32);
  EXPECT_THAT(error_of<FormatError>([&] { read_box(all, target); }),
              HasSubstr("matrix.bin: truncated"));
  EXPECT_EQ(std::ranges::count(target.values<std::int32_t>(), 0), target.numel());
}

TEST_P(EngineReads, AFileThatShrinksDuringTheReadIsAnError) {
  // The last size cuts inside the last page, which a mapping then shows as zeros with no fault.
  for (const std::int64_t size : {std::int64_t{0}, std::int64_t{700'000}, kEnd - 8}) {
    for (const Box& box : {all, columns}) {
      scratch.write("matrix.bin", contents);
      in_mid_read([&] { std::filesystem::resize_file(path, size); });
      EXPECT_THAT(error_of<FormatError>([&] { read_box(box); }),
                  HasSubstr("matrix.bin: truncated"));
    }
  }
}

TEST_P(EngineReads, AFileThatIsRewrittenDuringTheReadIsAnError) {
  std::filesystem::last_write_time(path,
                                   std::filesystem::last_write_time(path) - std::chrono::hours(1));
  in_mid_read([&] { flip_bit_at(0); });
  EXPECT_THAT(error_of<IoError>([&] { read_box(all); }), HasSubstr("changed while"));
}

TEST_P(EngineReads, AnErrorOnAnotherThreadReachesTheCaller) {
  options = {.memory = 3 << 20, .threads = 3};
  std::atomic<bool> thrown = false;
  files.on_access = [&, caller = std::this_thread::get_id()](const auto& access) {
    if (!access.fetches()) return;
    if (std::this_thread::get_id() == caller) {
      for (int i = 0; i < 10'000 && !thrown; ++i)
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      return;
    }
    thrown = true;
    throw IoError("bad sector");
  };
  EXPECT_EQ(error_of<IoError>([&] { read_box(all); }), "bad sector");
}

TEST_P(EngineReads, WhatThePulseThrowsStopsTheReading) {
  options.pulse = [] { throw Error("stop"); };
  EXPECT_EQ(error_of([&] { read_box(all); }), "stop");
  EXPECT_LE(files.bytes_fetched, options.memory);
}

TEST_P(EngineReads, DigestsAreTheSumsOfTheRowMajorBytes) {
  options.threads = 2;
  std::string column;
  for (std::int64_t row = 0; row < kRows; ++row)
    column += contents.substr(kHeader + (row * kColumns + 7) * 4, 4);
  EXPECT_THAT(Engine(files, options).digests({{entry, all}, {entry, {{0, 7}, {kRows, 1}}}}),
              ::testing::ElementsAre(checksum.expected, crc32_of(view_of_text(column))));
}

TEST(EngineFiles, MoreFilesThanItKeepsOpen) {
  constexpr int kFiles = 300;
  const Scratch scratch;
  std::vector<Chunk> chunks;
  std::string expected;
  for (int i = 0; i < kFiles; ++i) {
    expected += static_cast<char>(i);
    const SourceFile file{scratch.write(std::to_string(i), expected.substr(i))};
    chunks.push_back({Box{{i}, {1}}, {Source{std::make_shared<SourceFile>(file)}, 0, {1}}});
  }
  const EntryPtr entry = make_chunked_entry(DType::uint8, {kFiles}, chunks, "index");
  Engine engine(posix_store(), {.threads = 3});
  const Tensor target = Tensor::zeros({kFiles}, DType::uint8);
  std::vector<Piece> pieces;
  engine.collect(*entry, Box::whole({kFiles}), target, pieces);
  engine.run(engine.prepare(std::move(pieces)));
  EXPECT_EQ(engine.finish().files_opened, kFiles);
  EXPECT_EQ(std::string(reinterpret_cast<char*>(target.data()), kFiles), expected);
}

}  // namespace
}  // namespace shardwright::test
