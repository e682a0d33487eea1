// Uses memory in known ways inside a profile, for test_memory_profile.py, which finds the lines by
// their marks. Usage: planted_memory SCENE FOLDER [CHECKPOINT]. It prints what the profile
// returned.
#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <random>
#include <thread>

#include <shardwright/checkpoint.h>
#include <shardwright/error.h>
#include <shardwright/memory_profile.h>

namespace {

namespace sw = shardwright;
using Bytes = std::vector<char>;
constexpr std::size_t kMiB = 1 << 20;

const char* checkpoint = nullptr;
void* from_before = nullptr;

// Keeps the compiler from dropping an allocation.
void* touch(void* block, std::size_t size) {
  std::memset(block, 1, size);
  asm volatile("" : : "r"(block) : "memory");
  return block;
}

char* map_pages(std::size_t size) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS;
  return static_cast<char*>(mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0));  // mapping
}

void planted(sw::MemoryProfile& profile) {
  char* untouched = map_pages(1024 * kMiB);
  for (int step = 0; step < 12; ++step) {
    touch(std::malloc(4 * kMiB), 4 * kMiB);  // leak
    if (step == 1) {
      Bytes spike(200 * kMiB);  // spike
      touch(spike.data(), 1);
    }
    profile.step();
  }
  munmap(untouched, 1024 * kMiB);
}

// A cache that fills, batches of changing sizes, and a buffer that the first save makes late.
void steady(sw::MemoryProfile& profile) {
  std::mt19937 random(1);
  std::vector<Bytes> cache;
  Bytes batch;
  Bytes staging;
  for (int step = 0; step < 40; ++step) {
    if (step < 6) cache.emplace_back(2 * kMiB);  // cache
    if (step == 25) staging.resize(kMiB / 2);
    batch = Bytes(random() % (kMiB / 4));
    profile.step();
  }
}

void every_kind(sw::MemoryProfile&) {
  struct alignas(256) Wide {
    char bytes[5 * kMiB];
  };
  void* aligned = nullptr;
  touch(std::calloc(kMiB / 8, 8), kMiB);                                       // 1 MiB
  touch(std::realloc(touch(std::malloc(9), 9), 2 * kMiB), 2 * kMiB);           // 2 MiB
  if (posix_memalign(&aligned, 64, 3 * kMiB) == 0) touch(aligned, 3 * kMiB);   // 3 MiB
  touch(std::aligned_alloc(4096, 4 * kMiB), 4 * kMiB);                         // 4 MiB
  touch(new Wide, sizeof(Wide));                                               // 5 MiB
  std::thread([] { touch(new char[6 * kMiB], 6 * kMiB); }).join();             // 6 MiB
  for (int i = 0; i < 7 * 1024; ++i) touch(new (std::nothrow) char[1024], 1);  // 7 MiB
  from_before = touch(std::realloc(from_before, 508 * kMiB), 508 * kMiB);      // 8 MiB
  char* pages = map_pages(12 * kMiB);
  munmap(pages + 4 * kMiB, 3 * kMiB);
  touch(pages, 4 * kMiB);
  touch(pages + 7 * kMiB, 5 * kMiB);
}

void forks_among_threads(sw::MemoryProfile& profile) {
  std::atomic<bool> is_over = false;
  const auto churn = [&] {
    while (!is_over) std::free(touch(std::malloc(100), 100));
  };
  const std::jthread first(churn);
  const std::jthread second(churn);
  for (int step = 0; step < 30; ++step) {
    if (fork() == 0) {
      std::free(touch(std::malloc(kMiB), kMiB));
      profile.step();
      _exit(dlopen("libresolv.so.2", RTLD_NOW) == nullptr);
    }
    int status = 0;
    if (wait(&status) < 0 || status != 0) std::abort();
    profile.step();
  }
  is_over = true;
}

void throws(sw::MemoryProfile&) {
  Bytes held(8 * kMiB);  // held
  touch(held.data(), 1);
  throw std::runtime_error("planted");
}

void is_killed(sw::MemoryProfile&) {
  for (int i = 0; i < 64; ++i) {
    touch(std::malloc(2 * kMiB), 2 * kMiB);  // runaway
    // The last ones wait until a sample has surely been taken.
    usleep(i < 60 ? 1000 : 100'000);
  }
  raise(SIGKILL);
}

void reads(sw::MemoryProfile&) { sw::read(checkpoint); }

}  // namespace

int main(int argc, char** argv) try {
  const std::map<std::string, void (*)(sw::MemoryProfile&)> scenes{
      {"planted", planted}, {"steady", steady},       {"every_kind", every_kind},
      {"throws", throws},   {"is_killed", is_killed}, {"forks_among_threads", forks_among_threads},
      {"reads", reads}};
  const auto scene = scenes.at(argc > 2 ? argv[1] : "");
  checkpoint = argv[3];
  if (scene == planted || scene == every_kind)
    from_before = touch(std::malloc(500 * kMiB), 500 * kMiB);  // before

  sw::MemoryProfile profile(argv[2], {.limit = scene == is_killed ? 48 << 20 : 0});
  scene(profile);
  const sw::MemoryUse use = profile.finish();
  std::printf(R"({"peak": %ld, "peak_allocated": %ld, "peak_resident": %ld, )"
              R"("growth_per_step": %ld, "steps": %ld})",
              use.peak, use.peak_allocated, use.peak_resident, use.growth_per_step, use.steps);
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 2;
}
