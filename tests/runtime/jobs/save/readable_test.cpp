// Whatever the C++ writers accept can be read back.
#include "tests/runtime/states.h"

namespace shardwright::test {
namespace {

class Readable : public WithCheckpoints {};

Value nested_in_lists(Value value, int levels) {
  for (int level = 0; level < levels; ++level) {
    List around;
    around.push_back(std::move(value));
    value = std::move(around);
  }
  return value;
}

TEST_F(Readable, TorchWriterRepeatsTextOnlyAsOftenAsTheReaderAllows) {
  const std::string path = new_path(".pt");
  const Value prompts = List(720, Value(std::string(100'000, 'x')));
  TorchWriter writer(path, {.sync = false});
  writer.add("prompts", prompts);
  writer.finish();
  EXPECT_TRUE(read(path).as<Dict>().at("prompts") == prompts);
}

TEST_F(Readable, EachDepthIsReadBackOrRefused) {
  for (const char* format :
       {"hdf5", "h5", "torch", "torch-legacy", "torch-sharded", "dcp", "safetensors"}) {
    int refused = 0;
    for (int levels = 195; levels <= 200; ++levels) {
      // The long list is packed, and its levels count all the same.
      for (const Value& innermost : {Value(Dict{{"n", 1}}), Value(List(200, Value(1)))}) {
        const Dict state{{"deep", nested_in_lists(innermost, levels)}};
        const std::string path = new_path("");
        try {
          save(state, path, {.format = format, .sync = false});
        } catch (const Error& error) {
          EXPECT_NE(std::string(error.what()).find("levels deep"), std::string::npos) << format;
          ++refused;
          continue;
        }
        EXPECT_TRUE(read(path) == Value(state)) << format << " " << levels;
      }
    }
    EXPECT_GE(refused, 4) << format;
    EXPECT_LE(refused, 8) << format;
  }
}

TEST_F(Readable, ATensorAsAKeyIsRefused) {
  const Dict state{{"by_tensor", Dict{{floats({1}), 2}}}};
  EXPECT_THROW(save(state, new_path(".pt")), UsageError);
}

}  // namespace
}  // namespace shardwright::test
