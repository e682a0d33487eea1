// One rank of one timed run, for bench.py. Its argument is a JSON object that names the operation,
// and it prints what it measured as a line of JSON.

#include <iostream>

#include "runtime/checkpointer/run.h"
#include "runtime/jobs/convert/convert.h"
#include "runtime/jobs/load/load.h"
#include "runtime/jobs/verify/verify.h"
#include "tests/bench/measure.h"
#include "tests/bench/slow_files.h"

namespace shardwright::bench {
namespace {

/// The manifest's tensors, sharded as the request says. `slices` gets this rank's part of each.
Dict allocate(const Json& request, const Group& group, std::vector<Tensor>& slices) {
  const Json manifest = Json::parse(std::ifstream(request.at("manifest").get<std::string>()));
  Dict state;
  for (const Json& tensor : manifest.at("tensors")) {
    const Shape shape = tensor.at(1);
    const int dim = request.at("by") == "columns" && shape.size() > 1 ? 1 : 0;
    const Placement placement =
        request.at("by") == "replicated" ? Placement(Replicate{}) : Shard{dim};
    const auto target =
        ShardedTensor::empty(shape, parse_dtype(manifest.at("dtype").get<std::string>()).value(),
                             {Mesh::line(group.size()), {placement}}, group.rank());
    state[tensor.at(0).get<std::string>()] = target;
    slices.push_back(target.local());
    if (!request.value("fresh", false)) touch(slices.back());
  }
  return state;
}

Json time_load(const Json& request, const Group& group) {
  std::vector<Tensor> slices;
  Dict state = allocate(request, group, slices);
  // Of two equal tensors, the second may be "tied" to the first, or "ignored".
  const std::string second = request.value("second", "apart");
  if (second != "apart") {
    slices.at(1) = slices.at(0);
    std::next(state.begin())->value = state.begin()->value;
    if (second == "ignored") state.erase(Value(std::next(state.begin())->key));
    std::ofstream("/proc/self/clear_refs") << "5";  // The second tensor's memory was no peak.
  }
  const std::string policy =
      second == "ignored" ? "unexpected: ignore" : request.value("policy", "");
  const std::map<std::string, ReadMode> modes{
      {"auto", ReadMode::automatic}, {"direct", ReadMode::direct}, {"shared", ReadMode::shared}};
  const LoadOptions options{
      .group = group, .policy = Policy::parse(policy), .read = modes.at(request.at("read"))};
  SlowFiles slow(std::chrono::microseconds(request.value("latency_us", 0)));
  Store& files = request.contains("latency_us") ? slow : posix_store();
  LoadReport report;
  Json result = measure(group, [&] {
    std::optional<MemoryProfile> profile;
    if (request.contains("profile")) profile.emplace(request.at("profile").get<std::string>());
    report = load_target(files, {&state}, request.at("path"), options);
  });

  std::uint32_t sum = 0;
  std::int64_t needed = 0;
  for (const Tensor& slice : slices) {
    sum = crc(sum, slice.data(), slice.nbytes());
    needed += slice.nbytes();
  }
  const RankCost& cost = report.ranks.at(group.rank());
  result.update({{"crc", sum},
                 {"needed", needed},
                 {"stored", cost.bytes_needed},
                 {"calls", slow.calls.load()},
                 {"opens", slow.opens.load()},
                 {"reads", slow.reads.load()},
                 {"load_seconds", cost.seconds},
                 {"shared", report.read == ReadMode::shared},
                 {"read", cost.bytes_read},
                 {"unverified", cost.bytes_unverified}});
  return result;
}

Json time_convert(const Json& request, const Group& group) {
  const ConvertOptions options{.output = {.group = group, .sync = request.at("sync")}};
  SlowFiles slow(std::chrono::microseconds(request.value("latency_us", 0)));
  Store& files = request.contains("latency_us") ? slow : posix_store();
  Json result = measure(
      group, [&] { convert_checkpoint(files, request.at("path"), request.at("out"), options); });
  result["calls"] = slow.calls.load();
  return result;
}

/// A conversion with a policy or an adapter, or with several "paths" their average.
Json time_compute(const Json& request, const Group& group) {
  const ConvertOptions options{
      .output = SaveOptions{.group = group, .format = "safetensors", .sync = false},
      .policy = Policy::parse(request.value("policy", "")),
      .adapter = request.value("adapter", "")};
  const std::vector<std::string> paths = request.at("paths");
  const std::string out = request.at("out");
  return measure(group, [&] {
    paths.size() > 1 ? average(paths, out, {options}) : convert(paths.at(0), out, options);
  });
}

Json time_verify(const Json& request, const Group& group) {
  SlowFiles slow(std::chrono::microseconds(request.value("latency_us", 0)));
  Store& files = request.contains("latency_us") ? slow : posix_store();
  VerifyReport report;
  Json result =
      measure(group, [&] { report = verify_checkpoint(files, request.at("path"), {group}); });
  if (!report.problems.empty()) throw FormatError(report.problems[0]);
  result["calls"] = slow.calls.load();
  return result;
}

/// Loads the workload, untimed, and saves it in the way that "how" names.
Json time_save(const Json& request, const Group& group) {
  std::vector<Tensor> slices;
  Dict state = allocate(request, group, slices);
  load(state, request.at("path"), {.group = group});
  const std::string out = request.at("out");
  const std::string how = request.at("how");
  warm_page_cache(request);
  if (how == "save") return measure(group, [&] { save(state, out, {.group = group}); });
  if (how == "bare_write") return time_bare_write(out, slices, group);
  if (how == "memcpy") {
    std::vector<Tensor> copies;
    for (const Tensor& slice : slices) copies.push_back(slice.clone());
    return measure(group, [&] {
      for (std::size_t i = 0; i < slices.size(); ++i)
        std::memcpy(copies[i].data(), slices[i].data(), slices[i].nbytes());
    });
  }
  const SaveOptions options{.group = group, .overwrite = true};
  async_save(state, out, options).wait();
  std::optional<PendingSave> pending;
  Json result = measure(group, [&] { pending = async_save(state, out, options); });
  pending->wait();
  return result;
}

/// A run folder and a host's disk, each of which can be held to a speed.
class TwoTiers final : public ForwardingStore {
 public:
  explicit TwoTiers(std::string folder) : folder_(std::move(folder)) {}
  SlowFiles durable{{}};
  SlowFiles disk{{}};

 private:
  Store& behind(const std::string& path) override {
    if (path.starts_with(folder_)) return durable;
    return disk.read_rate > 0 ? disk : posix_store();
  }

  std::string folder_;
};

/// A Checkpointer's "resume", or else its second asynchronous save. The run folder's rates are
/// those of all ranks together.
Json time_run(const Json& request, const Group& group) {
  std::vector<Tensor> slices;
  Dict state = allocate(request, group, slices);
  TwoTiers files(request.at("run"));
  files.disk.read_rate = request.value("disk_read_rate", 0.0);
  files.disk.write_rate = request.value("disk_write_rate", 0.0);
  CheckpointerOptions options{.group = group, .keep = 1, .local = request.value("local", "")};
  const bool is_draining = request.value("draining", false);
  if (!options.local.empty()) options.durable_every = is_draining ? 10 : 0;
  Run run(files, request.at("run"), options);
  if (request.at("how") == "resume") {
    warm_page_cache(request);
    files.durable.read_rate = request.at("read_rate").get<double>() / group.size();
    Resumption resumed;
    Json result = measure(group, [&] { resumed = run.resume(state, {}); });
    if (resumed.step != 11) throw FormatError("the newest step was not resumed");
    Dict expected = allocate(request, group, slices);
    load(expected, request.at("path"), {.group = group});
    for (std::size_t i = 0, count = slices.size() / 2; i < count; ++i) {
      if (std::memcmp(slices[i].data(), slices[count + i].data(), slices[i].nbytes()) != 0)
        throw FormatError("the resume loaded the wrong bytes");
    }
    result["from_other_hosts"] = resumed.report.origins.other_hosts;
    return result;
  }
  const double write_rate = request.at("write_rate").get<double>() / group.size();
  if (is_draining) files.durable.write_rate = write_rate;
  run.async_save(10, state).wait();  // Of other values, so a stale copy would be found.
  load(state, request.at("path"), {.group = group});
  files.durable.write_rate = write_rate;
  warm_page_cache(request);
  std::optional<PendingSave> pending;
  Json result = measure(group, [&] { pending = run.async_save(11, state); });
  result["safe_seconds"] = pending->wait().seconds;
  files.durable.write_rate = 0;
  run.wait();
  return result;
}

Json time_operation(const Json& request) {
  const Group group = Group::world();
  const std::string operation = request.at("operation");
  if (operation == "load") return time_load(request, group);
  if (operation == "bare_read") return time_bare_read(request, group);
  if (operation == "save") return time_save(request, group);
  if (operation == "run") return time_run(request, group);
  if (operation == "convert") return time_convert(request, group);
  if (operation == "compute") return time_compute(request, group);
  if (operation == "verify") return time_verify(request, group);
  if (operation == "bare_copy") return time_bare_copy(request, group);
  if (operation == "simulate_plan") return simulate_plan(request);
  if (operation == "nothing") return measure(group, [] {});
  throw UsageError("unknown operation " + operation);
}

}  // namespace
}  // namespace shardwright::bench

int main(int argc, char** argv) {
  try {
    if (argc != 2) throw std::invalid_argument("expected one argument, a JSON object");
    std::cout << shardwright::bench::time_operation(nlohmann::json::parse(argv[1])).dump() + "\n";
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "bench_rank: " + std::string(error.what()) + "\n";
    return 2;
  }
}
