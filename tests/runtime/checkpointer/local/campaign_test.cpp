// Cuts the power before each operation of a save and its drain, and makes each fail in turn.
#include <atomic>
#include <random>

#include "tests/runtime/checkpointer/fragile_disk.h"
#include "tests/runtime/checkpointer/local/cluster.h"

namespace shardwright::test {
namespace {

// Before the save, the run has no step, or else the durable steps 10 and 20 and the local step 21.
struct TieredSave {
  std::string name;
  std::optional<int> from;
  int step = 0;
};

class BothTiers : public testing::TestWithParam<TieredSave> {
 protected:
  static constexpr int kNewMark = 99;

  // What a restart must find, at some moment.
  struct Promise {
    bool is_saved = false;
    bool is_drained = false;
  };

  static Cluster cluster_at(const std::string& root) {
    Cluster cluster(root);
    cluster.options = {.keep = 2, .local = kLocal, .durable_every = 5, .keep_local = 1};
    return cluster;
  }

  BothTiers() {
    Cluster cluster = cluster_at(prepared_.path("root"));
    if (GetParam().from) cluster.train(all_hosts, {10, 20, 21});
  }

  Cluster fresh_cluster(const Scratch& scratch) const {
    std::filesystem::copy(prepared_.path("root"), scratch.path("root"),
                          std::filesystem::copy_options::recursive);
    return cluster_at(scratch.path("root"));
  }

  std::string save(const Cluster& cluster, std::atomic<bool>& is_saved) const {
    return cluster.try_job(all_hosts, [&](const Member& member) {
      member.resume({.step = GetParam().from});
      member.save(GetParam().step, kNewMark);
      is_saved = true;
      member.run.drain();
    });
  }

  // On all hosts, without one of them, and on new ones.
  void expect_restarts(const std::string& root, Promise promise) {
    const Cluster cluster = cluster_at(root);
    const bool had_steps = GetParam().from.has_value();
    const int old = had_steps ? 21 : 0;
    Cluster::Placement rest = all_hosts;
    rest.erase(rest.begin() + static_cast<int>(random_() % rest.size()));
    for (const Cluster::Placement& hosts : {all_hosts, rest}) {
      const Restart found = cluster.restart(hosts);
      EXPECT_TRUE(found.mark == kNewMark || (!promise.is_saved && found.mark == old))
          << found.mark << found.error;
      EXPECT_THAT(found.passed_over, testing::IsEmpty());
    }
    const Restart found = cluster.restart({4, 5});
    if (!had_steps && !promise.is_drained && found.error.find("no step") != found.error.npos)
      return;
    const int base = std::min(GetParam().from.value_or(0), 20);
    EXPECT_TRUE(found.mark == kNewMark ||
                (!promise.is_drained &&
                 (found.mark == base || (!promise.is_saved && had_steps && found.mark == 20))))
        << found.mark << found.error;
    EXPECT_THAT(found.passed_over, testing::IsEmpty());
  }

  // With none of the unsynced changes of names, or with some.
  std::string cut(const FragileDisk& disk, const Scratch& into, bool keeps_some) {
    std::string root = into.path("cut" + std::to_string(cuts_++));
    disk.cut_power(root, [&] { return keeps_some && random_() % 2 == 0; });
    return root;
  }

  // Returns false if the job ends before it comes to the failing operation.
  bool fail_once(int failing, bool is_write) {
    SCOPED_TRACE(testing::Message() << "operation " << failing << " fails");
    const Scratch scratch;
    Cluster cluster = fresh_cluster(scratch);
    FragileDisk disk(cluster.root);
    cluster.disk = &disk;
    std::atomic<int> operations = 0;
    (is_write ? disk.before : cluster.before_look) = [&](std::string_view) {
      if (operations++ == failing) throw IoError("injected");
    };
    std::atomic<bool> is_saved = false;
    const std::string error = save(cluster, is_saved);
    if (operations <= failing) return false;
    EXPECT_THAT(error, testing::AnyOf("", testing::HasSubstr("injected")));
    expect_restarts(cut(disk, scratch, failing % 2 == 0), {is_saved, error.empty()});

    // Nor does it stand in the way of the next job, which leaves no rubbish once it has made up
    // the drain.
    cluster.job(all_hosts, [](const Member& member) {
      member.resume();
      member.save(41);
      member.run.wait();
      member.save(42);
    });
    EXPECT_THAT(cluster.steps_on(1), testing::ElementsAre(42));
    EXPECT_EQ(cluster.restart(all_hosts).mark, 42);
    EXPECT_THAT(Cluster::find(cluster.disk_of(1), ".writing"), testing::IsEmpty());
    return true;
  }

  const Cluster::Placement all_hosts{0, 1, 2};

 private:
  Scratch prepared_;
  std::mt19937 random_{7};
  int cuts_ = 0;
};

TEST_P(BothTiers, APowerCutAtAnyMomentLeavesTheOldStepOrTheNew) {
  const Scratch scratch;
  Cluster cluster = fresh_cluster(scratch);
  FragileDisk disk(cluster.root);
  cluster.disk = &disk;
  std::atomic<bool> is_saved = false;
  // A restart would wait for the very drain that is being held up, so they come afterwards.
  std::vector<std::pair<std::string, Promise>> cuts;
  disk.before = [&](std::string_view) {
    for (const bool keeps_some : {false, true})
      cuts.emplace_back(cut(disk, scratch, keeps_some), Promise{is_saved});
  };
  EXPECT_EQ(save(cluster, is_saved), "");
  EXPECT_GT(cuts.size(), 200);
  cuts.emplace_back(cut(disk, scratch, false), Promise{true, true});
  for (const auto& [root, promise] : cuts) {
    SCOPED_TRACE(root);
    expect_restarts(root, promise);
  }
}

TEST_P(BothTiers, AFailureOfAnyWriteDoesToo) {
  int failing = 0;
  while (fail_once(failing, /*is_write=*/true)) ++failing;
  EXPECT_GT(failing, 100);
}

TEST_P(BothTiers, AFailureOfAnyLookDoesToo) {
  const char* campaign = std::getenv("SHARDWRIGHT_CAMPAIGN");
  const int stride = campaign != nullptr && std::string_view(campaign) == "all" ? 1 : 13;
  int failing = 0;
  while (fail_once(failing, /*is_write=*/false)) failing += stride;
  EXPECT_GT(failing, 100);
}

INSTANTIATE_TEST_SUITE_P(, BothTiers,
                         testing::Values(TieredSave{"first_step", std::nullopt, 5},
                                         TieredSave{"next_step", 21, 30},
                                         TieredSave{"same_step", 20, 20},
                                         TieredSave{"rollback", 10, 15}),
                         [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace shardwright::test
