// many_ranks save|resume RUN [MEETING_FOLDER RANK SIZE]
//
// One rank of a job that saves a step of a run, or resumes it and checks every element. With a
// meeting folder, the ranks leave their addresses there and talk over TCP; otherwise they use MPI.
// Rank 0 prints the slowest rank's seconds and the most sockets of any rank, as JSON.
#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <iterator>
#include <thread>

#include <shardwright/shardwright.h>
#include <nlohmann/json.hpp>

#include "runtime/engine/job.h"
#include "runtime/group/tcp/socket_channel.h"

namespace shardwright {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kStep = 500;
constexpr std::int64_t kRows = 1000;
constexpr std::int64_t kColumns = 768;
constexpr int kLayers = 4;

Group join_by_sockets(const fs::path& folder, int rank, int size) {
  // The second is for the thread that writes.
  std::array channels{SocketChannel::listen(/*is_local=*/true),
                      SocketChannel::listen(/*is_local=*/true)};
  using Addresses = std::array<SocketAddress, 2>;
  const auto address_of = [](const SocketChannel& channel) {
    return SocketAddress{"127.0.0.1", channel.port(), channel.secret()};
  };
  const fs::path own = folder / std::to_string(rank);
  std::ofstream(own.string() + ".new")
      << encode(Addresses{address_of(*channels[0]), address_of(*channels[1])});
  fs::rename(own.string() + ".new", own);
  std::array<std::vector<SocketAddress>, 2> all;
  for (int other = 0; other < size; ++other) {
    const fs::path path = folder / std::to_string(other);
    while (!fs::exists(path)) std::this_thread::sleep_for(std::chrono::milliseconds(50));
    std::ifstream file(path);
    const auto both = decode<Addresses>(std::string(std::istreambuf_iterator<char>(file), {}));
    for (const std::size_t i : {0, 1}) all[i].push_back(both[i]);
  }
  channels[1]->join(rank, all[1], nullptr);
  channels[0]->join(rank, all[0], std::move(channels[1]));
  return Group(std::make_shared<Communicator>(std::move(channels[0])));
}

// Calls `visit(element, value_that_it_should_have)` for this rank's part of each tensor.
void for_each_element(const Dict& state,
                      const std::function<void(std::int32_t&, std::int32_t)>& visit) {
  std::int64_t first = 1;
  for (const auto& [name, tensor] : state.at("model").as<Dict>()) {
    const auto& [box, local] = tensor.as<ShardedTensor>().local_shards().at(0);
    const std::span<std::int32_t> elements = local.values<std::int32_t>();
    for (std::int64_t i = 0; i < std::ssize(elements); ++i) {
      const std::int64_t row = box.offset[0] + i / box.shape[1];
      const std::int64_t column = box.offset[1] + i % box.shape[1];
      visit(elements[i], static_cast<std::int32_t>(first + row * kColumns + column));
    }
    first += kRows * kColumns;
  }
}

Dict blank_state(const Group& group, int dimension) {
  const Sharding sharding(Mesh::line(group.size()), {Shard{dimension}});
  Dict model;
  for (int layer = 0; layer < kLayers; ++layer) {
    model["layer" + std::to_string(layer)] =
        ShardedTensor::zeros({kRows, kColumns}, DType::int32, sharding, group.rank());
  }
  return {{"model", model}, {"tokens", 0}};
}

void require(bool condition, const char* fault) {
  if (!condition) throw Error(fault);
}

void require_exact(const Dict& state) {
  require(state.at("tokens") == Value(7 * kStep), "a plain value is wrong");
  for_each_element(state, [](std::int32_t& element, std::int32_t expected) {
    require(element == expected, "an element is wrong");
  });
}

double own_sockets() {
  return static_cast<double>(std::ranges::count_if(
      fs::directory_iterator("/proc/self/fd"), [](const auto& file) { return file.is_socket(); }));
}

nlohmann::json run_job(const Group& group, bool saves, const std::string& run) {
  std::map<std::string, double> figures;
  const auto timed = [&](const char* name, const std::function<void()>& call) {
    group.barrier();
    const Stopwatch stopwatch;
    call();
    figures[name] = stopwatch.seconds();
  };
  Checkpointer checkpointer(run, {.group = group});
  Dict state = blank_state(group, 0);
  if (saves) {
    state["tokens"] = 7 * kStep;
    for_each_element(state, [](std::int32_t& element, std::int32_t value) { element = value; });
    timed("save", [&] { checkpointer.async_save(kStep, state).wait(); });
    figures["sockets"] = own_sockets();
  } else {
    timed("resume",
          [&] { require(checkpointer.resume(state).step == kStep, "the step is wrong"); });
    require_exact(state);
    figures["sockets"] = own_sockets();

    // Every rank has bytes for every other.
    Dict columns = blank_state(group, 1);
    LoadReport report;
    timed("shared",
          [&] { report = load(columns, run, {.group = group, .read = ReadMode::shared}); });
    require_exact(columns);
    require(report.total.bytes_needed == kLayers * kRows * kColumns * 4, "the total is wrong");
    require(report.own.bytes_received > 0, "no bytes were shared");
    figures["sockets"] = std::max(figures["sockets"], own_sockets());
  }
  const auto keep_largest = [](auto& all, const auto& later) {
    for (const auto& [name, figure] : later) all[name] = std::max(all[name], figure);
  };
  return group.communicator().reduce(
      "reporting", [&] { return figures; }, keep_largest);
}

}  // namespace
}  // namespace shardwright

int main(int argc, char** argv) try {
  if (argc != 3 && argc != 6) throw std::invalid_argument("expected 2 or 5 arguments");
  const shardwright::Group group =
      argc == 3 ? shardwright::Group::world()
                : shardwright::join_by_sockets(argv[3], std::stoi(argv[4]), std::stoi(argv[5]));
  const nlohmann::json figures =
      shardwright::run_job(group, std::string_view(argv[1]) == "save", argv[2]);
  if (group.rank() == 0) std::cout << figures.dump() << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << "many_ranks: " + std::string(error.what()) + "\n";
  return 2;
}
