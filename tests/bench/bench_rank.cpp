// One rank of one timed run, for bench.py. Its argument is a JSON object that names the operation,
// and it prints what it measured as a line of JSON.

#include <fcntl.h>
#include <isa-l/crc.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <fstream>
#include <iostream>

#include <nlohmann/json.hpp>

#include <shardwright/shardwright.h>

namespace shardwright {
namespace {

using Json = nlohmann::json;

// Small enough that the checksum finds the bytes in the processor's cache.
constexpr std::int64_t kReadSize = 256 << 10;
constexpr std::int64_t kWriteSize = 4 << 20;

std::int64_t memory_status(const std::string& field) {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(field + ":")) return std::stoll(line.substr(field.size() + 1)) * 1024;
  }
  throw IoError("/proc/self/status has no " + field);
}

std::uint32_t crc(std::uint32_t before, const std::byte* data, std::int64_t size) {
  return crc32_gzip_refl(before, reinterpret_cast<const unsigned char*>(data), size);
}

/// Makes the kernel hand over the pages now, outside the timed part.
void touch(const Tensor& tensor) { std::memset(tensor.data(), 1, tensor.nbytes()); }

template <class Action>
Json measure(const Group& group, const Action& action) {
  const std::int64_t resident = memory_status("VmRSS");
  group.barrier();
  const auto start = std::chrono::steady_clock::now();
  action();
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  const std::int64_t peak = memory_status("VmHWM");
  group.barrier();
  return {{"rank", group.rank()}, {"seconds", time.count()}, {"before", resident}, {"peak", peak}};
}

/// The manifest's tensors, sharded as the request says. `slices` gets this rank's part of each.
Dict allocate(const Json& request, const Group& group, std::vector<Tensor>& slices) {
  const Json manifest = Json::parse(std::ifstream(request.at("manifest").get<std::string>()));
  Dict state;
  for (const Json& tensor : manifest.at("tensors")) {
    const Shape shape = tensor.at(1);
    const int dim = request.at("by") == "columns" && shape.size() > 1 ? 1 : 0;
    const Placement placement =
        request.at("by") == "replicated" ? Placement(Replicate{}) : Shard{dim};
    const auto target = ShardedTensor::empty(shape, DType::bfloat16,
                                             {Mesh::line(group.size()), {placement}}, group.rank());
    state[tensor.at(0).get<std::string>()] = target;
    touch(slices.emplace_back(target.local()));
  }
  return state;
}

Json time_load(const Json& request, const Group& group) {
  std::vector<Tensor> slices;
  Dict state = allocate(request, group, slices);
  const std::map<std::string, ReadMode> modes{
      {"auto", ReadMode::automatic}, {"direct", ReadMode::direct}, {"shared", ReadMode::shared}};
  const LoadOptions options{.group = group, .read = modes.at(request.at("read"))};
  LoadReport report;
  Json result = measure(group, [&] {
    std::optional<MemoryProfile> profile;
    if (request.contains("profile")) profile.emplace(request.at("profile").get<std::string>());
    report = load(state, request.at("path"), options);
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
                 {"load_seconds", cost.seconds},
                 {"shared", report.read == ReadMode::shared},
                 {"read", cost.bytes_read},
                 {"unverified", cost.bytes_unverified}});
  return result;
}

/// Reads this rank's ranges, each [path, offset, size], round and round a buffer of `target` bytes.
Json time_bare_read(const Json& request, const Group& group) {
  const Tensor buffer = Tensor::empty({request.at("target").get<std::int64_t>()}, DType::uint8);
  touch(buffer);
  const std::int64_t capacity = buffer.nbytes();
  const bool checksum = request.at("checksum");
  std::int64_t total = 0;
  std::uint32_t sum = 0;
  Json result = measure(group, [&] {
    for (const Json& range : request.at("ranges").at(group.rank())) {
      const std::string path = range.at(0);
      std::int64_t offset = range.at(1);
      const std::int64_t end = offset + range.at(2).get<std::int64_t>();
      const int file = ::open(path.c_str(), O_RDONLY);
      while (offset < end) {
        const std::int64_t at = total % capacity;
        const std::int64_t size = std::min({kReadSize, end - offset, capacity - at});
        const std::int64_t got = ::pread(file, buffer.data() + at, size, offset);
        if (got <= 0) throw IoError("cannot read " + path);
        if (checksum) sum = crc(sum, buffer.data() + at, got);
        offset += got;
        total += got;
      }
      ::close(file);
    }
  });
  result.update({{"read", total}, {"crc", sum}});
  return result;
}

Json time_convert(const Json& request, const Group& group) {
  const ConvertOptions options{.output = {.group = group, .sync = request.at("sync")}};
  return measure(group, [&] { convert(request.at("path"), request.at("out"), options); });
}

/// Writes one file through the page cache, from an offset on, and syncs it.
class BareWriter {
 public:
  BareWriter(const std::string& path, std::int64_t offset)
      : file_(::open(path.c_str(), O_WRONLY | O_CREAT, 0666)), offset_(offset) {}
  void write(const std::byte* data, std::int64_t size) {
    if (::pwrite(file_, data, size, offset_) != size) throw IoError("cannot write");
    offset_ += size;
  }
  void finish() const {
    if (::fsync(file_) != 0 || ::close(file_) != 0) throw IoError("cannot sync");
  }

 private:
  int file_;
  std::int64_t offset_;
};

/// Copies this rank's ranges, which add up to `share` bytes, into its part of one file.
Json time_bare_copy(const Json& request, const Group& group) {
  std::vector<std::byte> buffer(kWriteSize);
  return measure(group, [&] {
    BareWriter out(request.at("out"), group.rank() * request.at("share").get<std::int64_t>());
    for (const Json& range : request.at("ranges").at(group.rank())) {
      const std::string path = range.at(0);
      const int file = ::open(path.c_str(), O_RDONLY);
      std::int64_t offset = range.at(1);
      for (const std::int64_t end = offset + range.at(2).get<std::int64_t>(); offset < end;) {
        const std::int64_t got =
            ::pread(file, buffer.data(), std::min(kWriteSize, end - offset), offset);
        if (got <= 0) throw IoError("cannot read " + path);
        out.write(buffer.data(), got);
        offset += got;
      }
      ::close(file);
    }
    out.finish();
  });
}

/// Loads the workload, untimed, and saves it in the way that "how" names.
Json time_save(const Json& request, const Group& group) {
  std::vector<Tensor> slices;
  Dict state = allocate(request, group, slices);
  load(state, request.at("path"), {.group = group});
  const std::string out = request.at("out");
  const std::string how = request.at("how");
  if (how == "save") return measure(group, [&] { save(state, out, {.group = group}); });
  if (how == "bare_write") {
    return measure(group, [&] {
      BareWriter file(out + "/" + std::to_string(group.rank()), 0);
      for (const Tensor& slice : slices) {
        for (std::int64_t at = 0; at < slice.nbytes(); at += kWriteSize)
          file.write(slice.data() + at, std::min(kWriteSize, slice.nbytes() - at));
      }
      file.finish();
    });
  }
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

Json time_operation(const Json& request) {
  const Group group = Group::world();
  const std::string operation = request.at("operation");
  if (operation == "load") return time_load(request, group);
  if (operation == "bare_read") return time_bare_read(request, group);
  if (operation == "save") return time_save(request, group);
  if (operation == "convert") return time_convert(request, group);
  if (operation == "bare_copy") return time_bare_copy(request, group);
  throw UsageError("unknown operation " + operation);
}

}  // namespace
}  // namespace shardwright

int main(int argc, char** argv) {
  try {
    if (argc != 2) throw std::invalid_argument("expected one argument, a JSON object");
    std::cout << shardwright::time_operation(nlohmann::json::parse(argv[1])).dump() + "\n";
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "bench_rank: " + std::string(error.what()) + "\n";
    return 2;
  }
}
