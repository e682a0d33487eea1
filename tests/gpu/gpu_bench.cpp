// Shardwright's part of the GPU benchmark, for benchmark.py. Its argument is a JSON object that
// names the operation, and rank 0 prints what was measured as JSON.
#include <isa-l/crc.h>

#include <chrono>
#include <cstring>
#include <iostream>
#include <random>

#include <nlohmann/json.hpp>

#include <shardwright/shardwright.h>

#include "runtime/device/gpu.h"

namespace shardwright {
namespace {

using Json = nlohmann::json;

template <class Action>
double seconds_of(const Action& action) {
  const auto start = std::chrono::steady_clock::now();
  action();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

Dict make_state(const Json& request, Device device) {
  Dict state;
  for (const Json& tensor : request.at("tensors")) {
    state[tensor.at(0).get<std::string>()] =
        Tensor::zeros(tensor.at(1).get<Shape>(), DType::bfloat16, device);
  }
  return state;
}

std::vector<Tensor> tensors_of(Dict& state, const Json& request) {
  std::vector<Tensor> tensors;
  for (const Json& tensor : request.at("tensors")) {
    tensors.push_back(state[tensor.at(0).get<std::string>()].as<Tensor>());
  }
  return tensors;
}

std::uint32_t crc_of(const std::vector<Tensor>& tensors) {
  std::uint32_t sum = 0;
  for (const Tensor& tensor : tensors) {
    const Tensor copy = tensor.to({});
    sum = crc32_gzip_refl(sum, reinterpret_cast<const unsigned char*>(copy.data()), copy.nbytes());
  }
  return sum;
}

Json describe_gpus() {
  const GpuList gpus = Gpu::list();
  return {{"count", gpus.names.size()}, {"name", gpus.names[0]}};
}

Json write_checkpoints(const Json& request) {
  Dict state = make_state(request, {});
  const std::vector<Tensor> tensors = tensors_of(state, request);
  // Runs from random places in a block of noise are quick to make, and still all differ.
  constexpr std::int64_t kRun = 4096;
  std::mt19937_64 random(0);
  std::vector<unsigned char> noise(4 << 20);
  std::generate(noise.begin(), noise.end(), std::ref(random));
  for (const Tensor& tensor : tensors) {
    std::byte* const data = tensor.data();
    for (std::int64_t at = 0, size = tensor.nbytes(); at < size; at += kRun) {
      std::memcpy(data + at, noise.data() + random() % (noise.size() - kRun),
                  std::min(kRun, size - at));
    }
  }
  for (const Json& path : request.at("paths")) save(state, path.get<std::string>());
  return {{"crc", crc_of(tensors)}};
}

/// Each run fills new tensors, so that none can pass on the bytes of the last.
Json time_loads(const Json& request, const Group& group) {
  const Device device = cuda_device(group);
  LoadOptions options{.group = group};
  options.read = request.at("read") == "shared" ? ReadMode::shared : ReadMode::direct;
  Json result;
  for (int run = 0; run < request.at("runs"); ++run) {
    Dict state = make_state(request, device);
    group.barrier();
    result["seconds"].push_back(seconds_of([&] { load(state, request.at("path"), options); }));
    if (crc_of(tensors_of(state, request)) != request.at("crc")) throw Error("wrong bytes");
  }
  return result;
}

/// The bus's limit: as many bytes, from memory that is pinned already, in large copies.
Json time_pinned_copies(const Json& request) {
  const std::int64_t total = request.at("bytes");
  const std::int64_t size = std::min<std::int64_t>(total, 256 << 20);
  Driver& driver = Gpu::open(0).driver();
  const auto pinned = driver.allocate_pinned(size);
  const auto target = driver.allocate(size);
  const auto stream = driver.make_stream();
  std::memset(pinned.get(), 1, size);
  Json result;
  for (int run = 0; run < request.at("runs"); ++run) {
    result["seconds"].push_back(seconds_of([&] {
      for (std::int64_t done = 0; done < total; done += size)
        stream->copy(pinned.get(), target.get(), std::min(size, total - done));
      stream->wait();
    }));
  }
  return result;
}

Json perform(const Json& request, const Group& group) {
  const std::string operation = request.at("operation");
  if (operation == "describe") return describe_gpus();
  if (operation == "write") return write_checkpoints(request);
  if (operation == "load") return time_loads(request, group);
  if (operation == "pinned") return time_pinned_copies(request);
  throw UsageError("unknown operation " + operation);
}

}  // namespace
}  // namespace shardwright

int main(int argc, char** argv) try {
  if (argc != 2) throw std::invalid_argument("expected one argument, a JSON object");
  const shardwright::Group group = shardwright::Group::world();
  const nlohmann::json result = shardwright::perform(nlohmann::json::parse(argv[1]), group);
  if (group.rank() == 0) std::cout << "\n" + result.dump() + "\n";
} catch (const std::exception& error) {
  std::cerr << "gpu_bench: " + std::string(error.what()) + "\n";
  return 2;
}
