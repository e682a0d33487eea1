#include <gmock/gmock.h>

#include <shardwright/shardwright.h>
#include <shardwright/testing.h>

#include "tests/ranks/states.h"
#include "tests/support/scratch.h"

namespace shardwright::test {
namespace {

using ::testing::HasSubstr;
using ::testing::SizeIs;

Pattern weight_on(int rank) { return {"weight", {7, 5}, DType::bfloat16, 10U + rank}; }
Pattern count_on(int rank) { return {"count", {}, DType::int64, 20U + rank}; }

std::shared_ptr<Module> replica_of(int rank) {
  auto module = std::make_shared<Module>();
  module->register_parameter("weight", tensor_of(weight_on(rank)));
  module->register_buffer("count", tensor_of(count_on(rank)));
  return module;
}

template <class T>
Tensor three_times(T value) {
  const Tensor tensor = Tensor::empty({3}, dtype_of<T>());
  std::ranges::fill(tensor.values<T>(), value);
  return tensor.to(test_device());
}

TEST(DataParallel, StartsFromRankZeroAndLeavesShardsAlone) {
  const auto module = replica_of(rank());
  const TestState table = TestState::filled().add({"table", {12, 2}}, cut(0));
  module->register_sharded("table", table.dict.at("table").as<ShardedTensor>());
  const DataParallel wrapped(module, Group::world());
  EXPECT_EQ(bytes_in(module->tensor("weight")), bytes_in(tensor_of(weight_on(0))));
  EXPECT_EQ(bytes_in(module->tensor("count")), bytes_in(tensor_of(count_on(0))));
  EXPECT_EQ(table.faults(), "");
}

TEST(DataParallel, SyncsBuffersButNotParameters) {
  const DataParallel wrapped(replica_of(0), Group::world());
  wrapped.tensor("module.weight").copy_from(tensor_of(weight_on(rank())));
  wrapped.tensor("module.count").copy_from(tensor_of(count_on(rank())));
  wrapped.sync_buffers();
  EXPECT_EQ(bytes_in(wrapped.tensor("module.weight")), bytes_in(tensor_of(weight_on(rank()))));
  EXPECT_EQ(bytes_in(wrapped.tensor("module.count")), bytes_in(tensor_of(count_on(0))));
}

TEST(DataParallel, AveragesGradients) {
  const DataParallel wrapped(replica_of(0), Group::world());
  const Tensor single = three_times(2.0F * static_cast<float>(rank()));
  const Tensor twice = three_times(-4.0 * rank());
  wrapped.average_gradients({{"a", single}, {"nested", Dict{{"b", twice}}}});
  EXPECT_EQ(bytes_in(single), bytes_in(three_times(static_cast<float>(ranks() - 1))));
  EXPECT_EQ(bytes_in(twice), bytes_in(three_times(-2.0 * (ranks() - 1))));
}

TEST(DataParallel, RefusesRanksWithOtherNamesOrShapes) {
  const DataParallel wrapped(replica_of(0), Group::world());
  const Dict gradients{{rank() == 1 ? "b" : "a", three_times(1.0F)}};
  EXPECT_THAT(error_of<MismatchError>([&] { wrapped.average_gradients(gradients); }),
              HasSubstr("ranks 0 and 1"));
  const auto module = std::make_shared<Module>();
  module->register_parameter("weight", tensor_of({"", {rank() == 1 ? 3 : 4}}));
  EXPECT_THAT(error_of([&] { const DataParallel other(module, Group::world()); }),
              HasSubstr("[3]"));
}

TEST(DataParallel, ItsCheckpointLoadsIntoAShardedUnwrappedModuleAndBack) {
  const std::string path = shared_path();
  DataParallel wrapped(replica_of(rank()), Group::world());
  save(wrapped, path, saving());

  const TestState target = TestState::blank().add(weight_on(0), cut(1)).add(count_on(0), whole());
  Module bare;
  bare.register_sharded("weight", target.dict.at("weight").as<ShardedTensor>());
  bare.register_buffer("count", target.dict.at("count").as<Tensor>());
  EXPECT_THAT(load(bare, path, loading()).through_wrappers, SizeIs(2));
  EXPECT_EQ(target.faults(), "");

  save(bare, path + "2", saving());
  DataParallel other(replica_of(5), Group::world());
  load(other, path + "2", loading());
  EXPECT_EQ(bytes_in(other.tensor("module.weight")), bytes_in(tensor_of(weight_on(0))));
}

}  // namespace
}  // namespace shardwright::test
