#pragma once

#include <gmock/gmock.h>

#include <filesystem>

#include "formats/store/forwarding_store.h"
#include "runtime/checkpointer/run.h"
#include "tests/simulation/simulated_ranks.h"
#include "tests/support/scratch.h"

// Simulated hosts that each have a disk of their own. They are all folders under one root.
namespace shardwright::test {

/// Where a host finds the run folder, and its own disk.
inline const std::string kRunFolder = "/shared/run";
inline const std::string kLocal = "/scratch/steps";

/// One host's view of the root. It sees /shared as all hosts do, and has the rest to itself.
class HostView final : public ForwardingStore {
 public:
  HostView(Store& disk, std::string root, int host)
      : ForwardingStore(disk), disk_(disk), root_(std::move(root)), host_(host) {}

  /// Runs before each operation that only looks, on any thread, and may throw.
  std::function<void(std::string_view path)> before_look;

  std::string looked_at(const std::string& path) const {
    if (before_look) before_look(path);
    return real(path);
  }
  std::string real(const std::string& path) const {
    const std::string top = path.starts_with("/shared") ? "" : "/host" + std::to_string(host_);
    return root_ + top + (path == "/" ? "" : path);
  }

  PathKind kind(const std::string& path) override { return disk_.kind(looked_at(path)); }
  PathStatus examine(const std::string& path) override { return disk_.examine(looked_at(path)); }
  std::string stamp(const std::string& path) override { return disk_.stamp(real(path)); }
  std::vector<std::string> list(const std::string& path) override {
    return disk_.list(looked_at(path));
  }
  std::unique_ptr<File> open(const std::string& path) override {
    return disk_.open(looked_at(path));
  }
  Abilities abilities(const std::string& path) override { return disk_.abilities(real(path)); }
  std::unique_ptr<OutputFile> create(const std::string& path, std::int64_t size) override {
    return disk_.create(real(path), size);
  }
  std::unique_ptr<OutputFile> reopen(const std::string& path) override {
    return disk_.reopen(real(path));
  }
  void make_directories(const std::string& path) override { disk_.make_directories(real(path)); }
  void rename(const std::string& from, const std::string& to, bool replace) override {
    disk_.rename(real(from), real(to), replace);
  }
  Permissions permissions(const std::string& path) override {
    return disk_.permissions(real(path));
  }
  void set_permissions(const std::string& path, const Permissions& permissions) override {
    disk_.set_permissions(real(path), permissions);
  }
  Mount mount_of(const std::string& path) override { return disk_.mount_of(real(path)); }
  Lock lock(const std::string& path, bool creates) override {
    return disk_.lock(real(path), creates);
  }
  void remove(const std::string& path) override { disk_.remove(real(path)); }
  void sync_directory(const std::string& path) override { disk_.sync_directory(real(path)); }

 private:
  Store& disk_;
  std::string root_;
  int host_;
};

/// A state in which every element tells its place and `mark`. A shard has several checksum blocks.
inline Dict state_of_mark(int mark, const Group& group, int dim = 0) {
  constexpr std::int64_t kRows = 250;
  constexpr std::int64_t kColumns = 200;
  const auto matrix =
      ShardedTensor::zeros({kRows, kColumns}, DType::int32,
                           Sharding(Mesh::line(group.size()), {Shard{dim}}), group.rank());
  for (const auto& [box, tensor] : matrix.local_shards()) {
    std::int32_t* next = tensor.values<std::int32_t>().data();
    for (std::int64_t row = box.offset[0]; row < box.offset[0] + box.shape[0]; ++row) {
      for (std::int64_t column = 0; column < box.shape[1]; ++column)
        *next++ =
            static_cast<std::int32_t>((mark * kRows + row) * kColumns + box.offset[1] + column);
    }
  }
  const Tensor replica = Tensor::empty({64}, DType::int64);
  std::ranges::fill(replica.values<std::int64_t>(), mark);
  return {{"matrix", matrix}, {"replica", replica}, {"mark", mark}};
}

/// One rank of a job on those hosts.
struct Member {
  const Group& group;
  shardwright::Run& run;

  /// The mark is the step, unless it is given.
  SaveReport save(int step, int mark = -1) const {
    return run.save(step, state_of_mark(mark < 0 ? step : mark, group));
  }

  /// Gives the mark of what was loaded, which must be no mixture; 0 on a first start.
  int resume(Resumption& resumption, const ResumeOptions& options = {}, int dim = 0) const {
    Dict state = state_of_mark(0, group, dim);
    resumption = run.resume(state, options);
    const auto mark = static_cast<int>(state.at("mark").as<std::int64_t>());
    const Dict expected = state_of_mark(mark, group, dim);
    const auto part = [](const Dict& of) {
      return of.at("matrix").as<ShardedTensor>().local_shards()[0].tensor.values<std::int32_t>();
    };
    EXPECT_TRUE(std::ranges::equal(part(state), part(expected))) << "mark " << mark;
    EXPECT_EQ(state.at("replica").as<Tensor>().values<std::int64_t>()[63], mark);
    return mark;
  }
  int resume(const ResumeOptions& options = {}) const {
    Resumption unused;
    return resume(unused, options);
  }
};

/// What a restart found, as rank 0 has it.
struct Restart : Resumption {
  int mark = -1;
  std::string error;
};

struct Cluster {
  /// By rank, the number of its host.
  using Placement = std::vector<int>;
  static constexpr int kMostHosts = 9;

  explicit Cluster(std::string at) : root(std::move(at)) {
    std::filesystem::create_directories(root + "/shared");
    for (int host = 0; host < kMostHosts; ++host) std::filesystem::create_directory(disk_of(host));
  }

  std::string disk_of(int host) const { return root + "/host" + std::to_string(host); }
  void wipe(int host) const { std::filesystem::remove_all(disk_of(host) + "/scratch"); }

  /// The paths under `top` whose names start with `prefix`, sorted.
  static std::vector<std::string> find(const std::string& top, std::string_view prefix) {
    std::vector<std::string> paths;
    for (const auto& entry : std::filesystem::recursive_directory_iterator(top)) {
      if (entry.path().filename().native().starts_with(prefix)) paths.push_back(entry.path());
    }
    std::ranges::sort(paths);
    return paths;
  }
  static std::vector<std::int64_t> steps_under(const std::string& top) {
    std::vector<std::int64_t> steps;
    for (const std::string& path : find(top, "step_")) {
      if (!is_set_aside(path.substr(path.rfind('/') + 1)))
        steps.push_back(std::stoll(path.substr(path.rfind("/step_") + 6)));
    }
    std::ranges::sort(steps);
    return steps;
  }
  std::vector<std::int64_t> steps_on(int host) const { return steps_under(disk_of(host)); }
  std::vector<std::int64_t> durable_steps() const { return steps_under(root + "/shared"); }

  /// Runs a job, and waits for its drains. Returns its error, which all ranks must have alike.
  std::string try_job(const Placement& hosts,
                      const std::function<void(const Member&)>& body) const {
    const auto on_rank = [&](const Group& group) {
      HostView view(*disk, root, hosts[group.rank()]);
      view.before_look = before_look;
      CheckpointerOptions own = options;
      own.group = group;
      shardwright::Run run(view, folder, own);
      std::exception_ptr failure;
      try {
        body({group, run});
      } catch (const Error&) {
        failure = std::current_exception();
      }
      run.wait();
      BackgroundSave::warn_at_exit(folder, "");
      if (failure) std::rethrow_exception(failure);
    };
    const std::vector<std::string> errors =
        simulate({.ranks = static_cast<int>(hosts.size()),
                  .host_of = [&](int rank) { return hosts[rank]; }},
                 on_rank)
            .errors;
    EXPECT_THAT(errors, testing::Each(errors[0]));
    return errors[0];
  }
  void job(const Placement& hosts, const std::function<void(const Member&)>& body) const {
    EXPECT_EQ(try_job(hosts, body), "");
  }
  /// Resumes, and saves each of these.
  void train(const Placement& hosts, const std::vector<int>& steps) const {
    job(hosts, [&](const Member& member) {
      member.resume();
      for (const int step : steps) member.save(step);
    });
  }

  Restart restart(const Placement& hosts, const ResumeOptions& how = {}, int dim = 0) const {
    Restart found;
    found.error = try_job(hosts, [&](const Member& member) {
      Resumption resumption;
      const int mark = member.resume(resumption, how, dim);
      if (member.group.rank() == 0) found = {resumption, mark};
    });
    return found;
  }

  std::string root;
  Store* disk = &posix_store();
  std::function<void(std::string_view)> before_look;
  std::string folder = kRunFolder;
  CheckpointerOptions options{.local = kLocal, .durable_every = 10};
};

}  // namespace shardwright::test
