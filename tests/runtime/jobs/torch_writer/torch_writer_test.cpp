#include <filesystem>

#include "tests/runtime/states.h"

namespace shardwright::test {
namespace {

class Streaming : public WithCheckpoints {
 protected:
  auto file_count() const {
    const std::filesystem::directory_iterator all(std::filesystem::path(path).parent_path());
    return std::distance(begin(all), end(all));
  }
  const std::string path = new_path(".pt");
};

TEST_F(Streaming, AnUnfinishedWriterLeavesNoFileAndSparesTheOldOne) {
  TorchWriter(path).add("w", floats({1}));
  EXPECT_EQ(file_count(), 0);
  save({{"w", floats({2})}}, path, {.sync = false});
  EXPECT_THROW(TorchWriter{path}, UsageError);
  TorchWriter(path, {.overwrite = true}).add("w", floats({3}));
  EXPECT_EQ(floats_of(read(path).as<Dict>().at("w")), Floats{2});
  EXPECT_EQ(file_count(), 1);
}

TEST_F(Streaming, EachNameGetsTheValuesThatItsTensorHadWhenAdded) {
  TorchWriter writer(path, {.sync = false});
  const Tensor reused = floats({1, 2});
  writer.add(0, reused);
  reused.values<float>()[1] = 3;
  writer.add(1, reused.slice({{1}, {1}}));
  writer.add(2, reused);
  // These may well have one address.
  for (int key = 3; key < 6; ++key) writer.add(key, floats({static_cast<float>(key)}));
  writer.finish();
  std::vector<Floats> found;
  const Value back = read(path);
  for (const DictItem& item : back.as<Dict>()) found.push_back(floats_of(item.value));
  EXPECT_EQ(found, (std::vector<Floats>{{1, 2}, {3}, {1, 3}, {3}, {4}, {5}}));
}

TEST_F(Streaming, MisuseIsRefusedAndLeavesTheWriterSound) {
  TorchWriter writer(path, {.sync = false});
  writer.add("a", 1);
  EXPECT_THROW(writer.add("a", 2), UsageError);
  EXPECT_THROW(writer.add("sharded", rows({2})), UsageError);
  EXPECT_THROW(writer.close_dict(), UsageError);
  writer.finish();
  EXPECT_THROW(writer.add("late", 1), UsageError);
  EXPECT_EQ(read(path), Value(Dict{{"a", 1}}));
}

}  // namespace
}  // namespace shardwright::test
