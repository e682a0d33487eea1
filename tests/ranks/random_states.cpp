#include "tests/ranks/random_states.h"

#include <numeric>

namespace shardwright::test {
namespace {

std::vector<int> shuffled_ranks(Dice& dice) {
  std::vector<int> order(ranks());
  std::iota(order.begin(), order.end(), 0);
  if (dice.one_in(3)) return order;
  for (int i = 1; i < ranks(); ++i) std::swap(order[i], order[dice.between(0, i)]);
  return order;
}

Sharding random_mesh(Dice& dice, int dims) {
  std::vector<int> members = shuffled_ranks(dice);
  if (dice.one_in(4)) members.resize(dice.between(1, ranks()));
  Shape grid(dice.between(1, 3), 1);
  for (int left = static_cast<int>(members.size()), factor = 2; left > 1;) {
    if (left % factor != 0) {
      ++factor;
      continue;
    }
    grid[dice.between(0, static_cast<int>(grid.size()) - 1)] *= factor;
    left /= factor;
  }
  std::vector<Placement> placements(grid.size(), Replicate{});
  for (Placement& placement : placements) {
    if (dims > 0 && !dice.one_in(4)) placement = Shard{dice.between(-dims, dims - 1)};
  }
  return {Mesh(grid, members), placements};
}

Sharding random_list(Dice& dice, const Shape& shape) {
  std::vector<Box> boxes{Box::whole(shape)};
  for (int cuts = shape.empty() ? 0 : dice.between(0, 6); cuts > 0; --cuts) {
    Box& box = boxes[dice.between(0, static_cast<int>(boxes.size()) - 1)];
    const int dim = dice.between(0, static_cast<int>(shape.size()) - 1);
    Box rest = box;
    box.shape[dim] = dice.between(0, static_cast<int>(box.shape[dim]));
    rest.offset[dim] += box.shape[dim];
    rest.shape[dim] -= box.shape[dim];
    boxes.push_back(rest);
  }
  std::vector<RankBox> shards;
  for (const Box& box : boxes) {
    const int holder = dice.between(0, ranks() - 1);
    shards.push_back({holder, box});
    if (ranks() > 1 && dice.one_in(4)) shards.push_back({(holder + 1) % ranks(), box});
  }
  return Sharding(shards);
}

Sharding arbitrary_boxes(Dice& dice, const Shape& shape) {
  std::vector<RankBox> shards(dice.between(1, 2 * ranks()));
  for (RankBox& shard : shards) {
    shard = {dice.between(0, ranks() - 1), Box::whole(shape)};
    for (std::size_t d = 0; d < shape.size(); ++d) {
      const auto size = static_cast<int>(shape[d]);
      const int offset = dice.between(0, size / 2);
      shard.box.offset[d] = offset;
      shard.box.shape[d] = dice.between((size - offset) / 2, size - offset);
    }
  }
  return Sharding(shards);
}

Holding random_holding(Dice& dice, const Shape& shape) {
  Holding holding;
  holding.memory = dice.one_of({Memory::dense, Memory::dense, Memory::padded, Memory::transposed});
  if (dice.one_in(5)) {
    holding.absent_from = shuffled_ranks(dice);
    holding.absent_from.resize(dice.between(0, ranks() - 1));
    return holding;
  }
  holding.sharding = random_sharding(dice, shape);
  if (!holding.sharding->is_regular() && dice.one_in(2)) {
    std::vector<RankBox> own = holding.sharding->shards();
    std::erase_if(own, [](const RankBox& shard) { return shard.rank != rank(); });
    holding.sharding = Sharding(own);
  }
  return holding;
}

}  // namespace

Pattern random_pattern(Dice& dice, std::string name, bool large) {
  Shape shape(large ? dice.between(1, 3) : dice.between(0, 4));
  for (std::int64_t& size : shape) size = dice.one_in(20) && !large ? 0 : dice.between(1, 9);
  const DType dtype = dice.one_of({DType::float32, DType::float32, DType::bfloat16, DType::float64,
                                   DType::float16, DType::int64, DType::int16, DType::uint8,
                                   DType::boolean, DType::complex64, DType::float8_e4m3fn});
  if (large) {
    const int least = dice.between(200'000, 2'000'000);
    while (numel(shape) * size_of(dtype) < least) {
      std::int64_t& size = shape[dice.between(0, static_cast<int>(shape.size()) - 1)];
      size = 2 * size - dice.between(0, 1);
    }
  }
  return {std::move(name), shape, dtype, static_cast<std::uint64_t>(dice.between(1, 1 << 30))};
}

Sharding random_sharding(Dice& dice, const Shape& shape) {
  return dice.one_in(3) ? random_list(dice, shape)
                        : random_mesh(dice, static_cast<int>(shape.size()));
}

RandomCase::RandomCase(Dice& dice, Device source_device, Device target_device)
    : source(TestState::filled(source_device)), target(TestState::blank(target_device)) {
  constexpr int kTensors = 10;
  for (int i = 0; i < kTensors; ++i) {
    const Pattern pattern = random_pattern(dice, "t" + std::to_string(i), i == kTensors / 2);
    source.add(pattern, random_holding(dice, pattern.shape));
    Holding wanted = random_holding(dice, pattern.shape);
    if (dice.one_in(6)) wanted.sharding = arbitrary_boxes(dice, pattern.shape);
    const DType dtype = pattern.dtype;
    if (dtype == DType::float32 || dtype == DType::bfloat16 || dtype == DType::float64) {
      wanted.dtype = dice.one_of({dtype, DType::float32, DType::bfloat16, DType::float64});
    }
    target.add(pattern, wanted);
  }
}

}  // namespace shardwright::test
