// A tensor that the target ties, and that the file holds twice.
#include <gmock/gmock.h>

#include <shardwright/shardwright.h>

#include "tests/ranks/states.h"
#include "tests/support/scratch.h"

namespace shardwright::test {
namespace {

TEST(LargeTies, LoadIfEqualAndAreRefusedForOneBitBeforeAnythingIsWritten) {
  const Pattern pattern{"embed", {600, 500}};
  for (const char* format : {"hdf5", "safetensors", "torch", "dcp"}) {
    for (const int changed : {-1, 0, 600 * 500 - 1}) {
      const std::string path = shared_path();
      const Tensor head = tensor_of(pattern, Device());
      if (changed >= 0) head.data()[std::int64_t{4} * changed] ^= std::byte{1};
      save({{"embed", tensor_of(pattern, Device())}, {"head", head}}, path, saving(format));
      for (const int dim : {0, 1}) {
        SCOPED_TRACE(::testing::Message() << format << ", element " << changed << ", dim " << dim);
        TestState state = TestState::blank().add(pattern, cut(dim));
        state.dict["head"] = state.dict.at("embed");
        const std::string error =
            error_of<MismatchError>([&] { load(state.dict, path, loading()); });
        if (changed < 0) {
          EXPECT_EQ(state.faults(), "") << error;
        } else {
          EXPECT_THAT(error, ::testing::HasSubstr("differ in the checkpoint"));
          EXPECT_TRUE(state.is_blank());
        }
      }
    }
  }
}

}  // namespace
}  // namespace shardwright::test
