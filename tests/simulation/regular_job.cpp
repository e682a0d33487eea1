#include "tests/simulation/regular_job.h"

#include <algorithm>

#include "formats/store/forwarding_store.h"
#include "runtime/jobs/load/load.h"
#include "runtime/jobs/save/save.h"
#include "shard/fail.h"

namespace shardwright::test {
namespace {

constexpr int kRanksOnAHost = 8;

// A file system that hosts share, but on which their writes to one file need not add up.
class NetworkStore final : public ForwardingStore {
 public:
  explicit NetworkStore(int host) : host_(host) {}

  std::unique_ptr<File> open(const std::string& path) override {
    return std::make_unique<RemoteFile>(*ForwardingStore::open(path));
  }
  Mount mount_of(const std::string&) override { return {std::to_string(host_), false}; }

 private:
  // It keeps no descriptor, since all ranks together would have too many.
  class RemoteFile final : public File {
   public:
    explicit RemoteFile(const File& file)
        : path_(file.path()), size_(file.size()), version_(file.version()) {}
    const std::string& path() const override { return path_; }
    std::int64_t size() const override { return size_; }
    std::uint64_t version() const override { return version_; }
    RequestLimits request_limits() const override { return {}; }
    void read(std::int64_t offset, std::span<std::byte> out) const override {
      posix_store().open(path_)->read(offset, out);
    }

   private:
    std::string path_;
    std::int64_t size_;
    std::uint64_t version_;
  };

  int host_;
};

// A tensor cut by rows, one cut unevenly, one cut both ways, one that all ranks hold, and a value.
class RegularState {
 public:
  RegularState(int savers, int ranks, int replicas = 1)
      : savers_(savers),
        has_norm_(replicas == 1),
        rows_(Mesh({replicas, ranks / replicas}), {Replicate{}, Shard{0}}),
        grid_(Mesh({replicas, ranks / replicas / 2, 2}), {Replicate{}, Shard{0}, Shard{1}}) {}

  Dict make(int rank, bool is_filled) const {
    const auto sharded = [&](Shape shape, const Sharding& sharding, int seed) {
      const ShardedTensor tensor = ShardedTensor::zeros(shape, DType::int32, sharding, rank);
      const auto& [box, local] = tensor.local_shards().at(0);
      for (std::int64_t i = 0; is_filled && i < local.numel(); ++i) {
        const std::int64_t row = box.offset[0] + i / box.shape[1];
        const std::int64_t column = box.offset[1] + i % box.shape[1];
        local.values<std::int32_t>()[i] = static_cast<int>((row * shape[1] + column) * 4 + seed);
      }
      return tensor;
    };
    const Tensor norm = Tensor::zeros({16}, DType::int32);
    std::ranges::fill(norm.values<std::int32_t>(), is_filled ? 7 : 0);
    Dict state{{"rows", sharded({3 * savers_, 4}, rows_, 1)},
               {"uneven", sharded({5 * savers_ / 2 + 1, 4}, rows_, 2)},
               {"grid", sharded({3 * savers_ / 2, 5}, grid_, 3)},
               {"step", is_filled ? 1000 : 0}};
    if (has_norm_) state["norm"] = norm;
    return state;
  }

 private:
  int savers_;
  bool has_norm_;
  Sharding rows_;
  Sharding grid_;
};

bool holds_same(const Value& found, const Value& expected) {
  const auto elements = [](const Value& tensor) {
    const auto* sharded = tensor.get_if<ShardedTensor>();
    return (sharded != nullptr ? sharded->local() : tensor.as<Tensor>()).values<std::int32_t>();
  };
  return found.is<std::int64_t>() ? found == expected
                                  : std::ranges::equal(elements(found), elements(expected));
}

Traffic run_on_hosts(int ranks, bool interleaves_hosts,
                     const std::function<void(const Group&, Store&)>& body) {
  const auto host_of = [&](int rank) {
    return interleaves_hosts ? rank % (ranks / kRanksOnAHost) : rank / kRanksOnAHost;
  };
  const SimulationResult result =
      simulate({.ranks = ranks, .host_of = host_of, .takes_turns = true}, [&](const Group& group) {
        NetworkStore files(host_of(group.rank()));
        body(group, files);
      });
  if (!result.ending.empty()) throw Error(result.ending);
  for (const std::string& error : result.errors) {
    if (!error.empty()) throw Error(error);
  }
  return result.busiest;
}

}  // namespace

JobTraffic simulate_regular_job(int ranks, const std::string& path, bool interleaves_hosts) {
  const RegularState saved(ranks, ranks);
  const auto save = [&](const Group& group, Store& files) {
    const auto state = [&] { return saved.make(group.rank(), true); };
    save_now({files, state, path, SaveOptions{.group = group, .sync = false}});
  };
  const int loaders = ranks / 4 * 3;
  const auto load_on = [&](int replicas, ReadMode mode) {
    const RegularState loaded(ranks, loaders, replicas);
    const Policy policy =
        replicas > 1 ? Policy::parse("rules: [{drop: norm}]", "policy") : Policy();
    return run_on_hosts(loaders, interleaves_hosts, [&](const Group& group, Store& files) {
      Dict target = loaded.make(group.rank(), false);
      load_target(files, {&target}, path, {.group = group, .policy = policy, .read = mode});
      for (const auto& [name, expected] : loaded.make(group.rank(), true)) {
        if (!holds_same(target.at(name), expected))
          fail<Error>("rank {} has loaded {} wrongly", group.rank(), repr(name));
      }
    });
  };
  return {run_on_hosts(ranks, interleaves_hosts, save), load_on(1, ReadMode::automatic),
          load_on(4, ReadMode::shared)};
}

}  // namespace shardwright::test
