#include "tests/gpu/emulation/machine.h"

#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <set>
#include <thread>

namespace shardwright::emulation {
namespace {

// All that cuMemAlloc() promises.
constexpr std::size_t kAlignment = 256;
// No device address is used twice, so a stale pointer never finds a newer allocation.
constexpr std::size_t kAddressSpace = std::size_t{1} << 40;
// Fresh memory is not zero on a GPU. Filling more than this would only slow the tests.
constexpr std::size_t kMostFilled = 1 << 20;

struct Tally {
  std::int64_t count = 0;
  std::int64_t failing = -1;
};

std::byte* map_memory(std::size_t size, int protection) {
  void* start = mmap(nullptr, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) violation("the host has no memory left for the emulation");
  return static_cast<std::byte*>(start);
}

struct Machine {
  std::mutex mutex;
  std::map<Event, Tally> tallies;
  std::byte* addresses = map_memory(kAddressSpace, PROT_NONE);
  std::size_t used = 0;
  std::map<const void*, Held> memory;
  std::vector<std::shared_ptr<Queue>> queues;
  std::map<CUstream, std::shared_ptr<Queue>> streams;
  std::map<int, std::shared_ptr<Queue>> default_streams;
  std::set<int> failed_gpus;
  std::uintptr_t last_handle = 0x1000;
};

// Never destroyed, since static objects of the program may hold GPU memory.
Machine& machine() {
  static Machine& only = *new Machine;
  return only;
}

std::shared_ptr<Queue> make_queue() {
  std::erase_if(machine().queues,
                [](const auto& queue) { return queue.use_count() == 1 && queue->waiting.empty(); });
  return machine().queues.emplace_back(std::make_shared<Queue>(current_gpu()));
}

}  // namespace

Lock enter() { return Lock(machine().mutex); }

void wait_until(Lock& lock, const std::function<bool()>& is_over) {
  while (!is_over()) {
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(50));
    lock.lock();
  }
}

void violation(const std::string& what) {
  std::fprintf(stderr, "GPU emulation: %s\n", what.c_str());
  std::abort();
}

bool is_to_fail(Event event) {
  Tally& tally = machine().tallies[event];
  return tally.count++ == tally.failing;
}

void shardwright_emulation_fail(Event event, int successes) {
  const Lock lock = enter();
  Tally& tally = machine().tallies[event];
  tally.failing = successes < 0 ? -1 : tally.count + successes;
}

void shardwright_emulation_recover() {
  const Lock lock = enter();
  for (const auto& queue : machine().queues) {
    if (has_failed(queue->gpu)) queue->advance(queue->end());
  }
  machine().failed_gpus.clear();
}

void fail_gpu(int gpu) { machine().failed_gpus.insert(gpu); }
bool has_failed(int gpu) { return machine().failed_gpus.contains(gpu); }

std::int64_t shardwright_emulation_count(Event event) {
  const Lock lock = enter();
  return machine().tallies[event].count;
}

int gpu_count() {
  const char* setting = std::getenv("SHARDWRIGHT_EMULATED_GPUS");
  return setting != nullptr ? std::atoi(setting) : 4;
}

std::vector<int>& gpu_stack() {
  // A pointer, since the main thread's objects are destroyed before the static ones.
  thread_local auto* const stack = new std::vector<int>;
  return *stack;
}

int current_gpu() {
  if (gpu_stack().empty()) violation("a call from a thread that has no current GPU");
  return gpu_stack().back();
}

std::byte* Allocation::at(const void* start, std::size_t length) const {
  const std::size_t offset = static_cast<const std::byte*>(start) - address;
  if (offset > size || length > size - offset) {
    violation("out of bounds: " + std::to_string(length) + " bytes at offset " +
              std::to_string(static_cast<std::int64_t>(offset)) + " of " + std::to_string(size));
  }
  return contents + offset;
}

void* allocate(std::size_t size, int gpu) {
  Machine& all = machine();
  std::byte* contents = map_memory(size, PROT_READ | PROT_WRITE);
  std::memset(contents, 0xcd, std::min(size, kMostFilled));
  std::byte* address = contents;
  if (gpu != kPinned) {
    address = all.addresses + all.used;
    all.used += (size / kAlignment + 2) * kAlignment;
    if (all.used > kAddressSpace) violation("the emulation has no device addresses left");
  }
  all.memory[address] = std::make_shared<Allocation>(Allocation{address, size, gpu, contents});
  return address;
}

void release(void* address, bool is_pinned) {
  const auto found = machine().memory.find(address);
  if (found == machine().memory.end() || (found->second->gpu == kPinned) != is_pinned) {
    violation("freeing what is not an allocation of that kind");
  }
  if (found->second.use_count() > 1) violation("memory is freed while work is queued on it");
  munmap(found->second->contents, found->second->size);
  machine().memory.erase(found);
}

Held find_memory(const void* address, int gpu, bool may_be_pinned) {
  const Machine& all = machine();
  const auto* byte = static_cast<const std::byte*>(address);
  auto after = all.memory.upper_bound(address);
  const Held found = after != all.memory.begin() ? (--after)->second : nullptr;
  if (found == nullptr || byte >= found->address + found->size) {
    const bool is_device_address = byte >= all.addresses && byte < all.addresses + kAddressSpace;
    violation(is_device_address ? "device memory that is freed or out of bounds"
                                : "queued work on host memory that is not pinned");
  }
  if (found->gpu == kPinned ? !may_be_pinned : found->gpu != gpu) {
    violation("memory that is not of GPU " + std::to_string(gpu));
  }
  return found;
}

bool Queue::advance(std::uint64_t position) {
  for (; finished < position; ++finished) {
    if (!has_failed(gpu) && !waiting.front().step()) return false;
    waiting.pop_front();
  }
  return true;
}

CUstream create_stream() {
  auto* const stream = reinterpret_cast<CUstream>(++machine().last_handle);
  machine().streams[stream] = make_queue();
  return stream;
}

void destroy_stream(CUstream stream) {
  if (machine().streams.erase(stream) == 0) violation("destroying a stream that does not exist");
}

std::shared_ptr<Queue> queue_of(CUstream stream) {
  if (stream == nullptr || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD) {
    thread_local auto* const of_thread = new std::map<int, std::shared_ptr<Queue>>;
    std::shared_ptr<Queue>& queue =
        (stream == CU_STREAM_PER_THREAD ? *of_thread : machine().default_streams)[current_gpu()];
    return queue ? queue : queue = make_queue();
  }
  const auto found = machine().streams.find(stream);
  if (found == machine().streams.end()) violation("a stream that does not exist");
  return found->second;
}

std::vector<std::shared_ptr<Queue>> queues_on(int gpu) {
  std::vector<std::shared_ptr<Queue>> queues = machine().queues;
  std::erase_if(queues, [gpu](const auto& queue) { return queue->gpu != gpu; });
  return queues;
}

}  // namespace shardwright::emulation
