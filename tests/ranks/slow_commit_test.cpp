#include <gmock/gmock.h>

#include <thread>

#include "formats/store/forwarding_store.h"
#include "runtime/checkpointer/run.h"
#include "runtime/group/communicator.h"
#include "tests/ranks/world.h"

namespace shardwright::test {
namespace {

struct SlowToRemove final : ForwardingStore {
  void remove(const std::string& path) override {
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    ForwardingStore::remove(path);
  }
};

TEST(SlowCommit, PruningMayTakeLongerThanTheTimeout) {
  const Group group(Group::world().communicator().duplicate_for_thread());
  const std::string folder = shared_path();
  const Dict state{{"w", Tensor::zeros({4})}};
  // Each step has two files and a directory to remove, which adds up to over twice the timeout.
  constexpr int kSteps = 16;
  Checkpointer earlier(folder, {.group = group});
  for (int step = 0; step < kSteps; ++step) earlier.save(step, state);
  group.set_timeout(std::chrono::seconds(2));
  SlowToRemove files;
  shardwright::Run run(files, folder, {.group = group, .keep = 1});
  run.save(kSteps, state);
  EXPECT_THAT(run.steps(), testing::ElementsAre(kSteps));
}

}  // namespace
}  // namespace shardwright::test
