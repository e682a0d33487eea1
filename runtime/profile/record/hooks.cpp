#include "runtime/profile/record/hooks.h"

#include <malloc.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <linux/magic.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <deque>
#include <thread>
#include <utility>

#include "runtime/profile/record/object_sampler.h"
#include "runtime/profile/record/process_memory.h"
#include "shard/fail.h"

namespace shardwright::profile {
namespace {

using namespace std::chrono_literals;

// The state that all hooks share. It is never destroyed: after its scope has ended, a hook may
// still be running, or be called through a pointer that the program took while the scope was open.
struct Shared {
  std::atomic<bool> is_claimed = false;
  // Guards the tracker. Only the allocator is called under it, so it cannot deadlock.
  std::mutex mutex;
  // The tracker's peak when the resident memory was last read.
  std::int64_t measured_peak = 0;
  std::atomic<Tracker*> tracker = nullptr;
  std::atomic<const LoadedInterpreter*> interpreter = nullptr;
  std::atomic<bool> is_paused = false;
  std::atomic<std::chrono::steady_clock::rep> blocked_until = 0;
  std::atomic<std::int64_t> resident_high = 0;
  std::atomic<int> forks = 0;
  std::atomic<int> loader_visits = 0;
  ObjectSampler objects;
};
constinit Shared shared;
constinit thread_local bool is_untracked = false;
// The pools that a small object needs are not counted, since the object itself is.
constinit thread_local bool is_making_small_object = false;
constinit thread_local bool was_untracked_before_fork = false;

bool is_tracking() {
  return shared.tracker.load(std::memory_order_relaxed) != nullptr && !is_untracked;
}

// Marks a thread that is inside the unwinder or the dynamic loader. Both take locks, which a forked
// child would inherit held for ever. So a fork waits for all visits to end, and while a fork is
// under way no new visit is allowed.
class LoaderVisit {
 public:
  LoaderVisit() { ++shared.loader_visits; }
  LoaderVisit(const LoaderVisit&) = delete;
  LoaderVisit& operator=(const LoaderVisit&) = delete;
  ~LoaderVisit() { --shared.loader_visits; }
  bool is_allowed() const { return shared.forks == 0; }
};

void before_fork() {
  // Other libraries' handlers may allocate in the child before after_fork_in_child() has run.
  was_untracked_before_fork = std::exchange(is_untracked, true);
  ++shared.forks;
  const auto deadline = std::chrono::steady_clock::now() + 5s;
  while (shared.loader_visits > 0 && std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(20us);
}

void after_fork_in_parent() {
  --shared.forks;
  is_untracked = was_untracked_before_fork;
}

void after_fork_in_child() {
  new (&shared) Shared;
  is_untracked = was_untracked_before_fork;
}

std::uintptr_t number_of(const void* address) { return reinterpret_cast<std::uintptr_t>(address); }

void set_tracker(Tracker* tracker) {
  const std::lock_guard lock(shared.mutex);
  shared.tracker = tracker;
}

template <class Change>
void change_tracker(const Change& change) noexcept try {
  const std::lock_guard lock(shared.mutex);
  if (Tracker* tracker = shared.tracker) change(*tracker);
} catch (const std::bad_alloc&) {
  // The program's own call has succeeded, and must not fail for the profile's sake.
}

void record_allocation(Memory memory, const void* address, std::size_t size, const void* caller,
                       std::int64_t preexisting = 0) {
  constexpr std::size_t kSmall = 4096;
  if (address == nullptr || shared.is_paused || is_making_small_object) return;
  const int error = errno;
  const Stack stack = [&] {
    // Unwinding for each of these would be most of what profiling a load costs.
    if (memory == Memory::heap && size < kSmall && !thread_labels.phase.empty())
      return Stack(Memory::own_small_block, nullptr, shared.interpreter);
    const LoaderVisit visit;
    return Stack(memory, visit.is_allowed() ? caller : nullptr, shared.interpreter);
  }();
  change_tracker([&](Tracker& tracker) {
    tracker.add(number_of(address), static_cast<std::int64_t>(size), preexisting, stack);
  });
  while (size >= kSmall && shared.blocked_until != 0 &&
         std::chrono::steady_clock::now().time_since_epoch().count() < shared.blocked_until)
    std::this_thread::sleep_for(1ms);
  errno = error;
}

template <class Remove>
Tracker::Removed record_removal(const Remove& remove) {
  // A new peak, or a spike of this size, may come and go between two samples. So the resident
  // memory is read here too, just before such a block is freed.
  constexpr std::int64_t kSpike = 16 << 20;
  const int error = errno;
  Tracker::Removed removed;
  bool is_high = false;
  change_tracker([&](Tracker& tracker) {
    removed = remove(tracker);
    is_high = removed.size >= kSpike || tracker.peak() >= shared.measured_peak + Tracker::kLarge;
    if (is_high) shared.measured_peak = tracker.peak();
  });
  if (is_high) shared.resident_high = std::max(shared.resident_high.load(), own_memory().resident);
  errno = error;
  return removed;
}

// Called before the free, since another thread may be given the same address right after it.
Tracker::Removed record_free(const void* address) {
  if (address == nullptr) return {};
  return record_removal([&](Tracker& tracker) { return tracker.remove(number_of(address)); });
}

std::size_t whole_pages(std::size_t size) {
  const std::size_t page = getpagesize();
  return (size + page - 1) / page * page;
}

Tracker::Removed record_unmap(const void* address, std::size_t size) {
  const AddressRange range{number_of(address), number_of(address) + whole_pages(size)};
  return record_removal([&](Tracker& tracker) { return tracker.remove_range(range); });
}

// A name as a template argument, so that each hooked function gets its own hook and `original`.
template <std::size_t kSize>
struct SymbolName {
  constexpr SymbolName(const char (&literal)[kSize]) { std::copy_n(literal, kSize, text); }
  char text[kSize];
};

template <SymbolName kName>
std::atomic<void*> original = nullptr;

template <SymbolName kName, class Result, class... Arguments>
Result call_original(Arguments... arguments) {
  return reinterpret_cast<Result (*)(Arguments...)>(original<kName>.load())(arguments...);
}

// Each hook is Untracked while it calls the original, so that `new` and the malloc beneath it
// count once.

template <SymbolName kName, class... Rest>
void* hook_allocate(std::size_t size, Rest... rest) {
  if (!is_tracking()) return call_original<kName, void*>(size, rest...);
  const Untracked untracked;
  void* address = call_original<kName, void*>(size, rest...);
  record_allocation(Memory::heap, address, size, __builtin_return_address(0));
  return address;
}

template <SymbolName kName, class... Rest>
void hook_free(void* address, Rest... rest) {
  if (!is_tracking()) return call_original<kName, void>(address, rest...);
  const Untracked untracked;
  record_free(address);
  call_original<kName, void>(address, rest...);
}

template <SymbolName kName, bool kFirstIsCount>
void* hook_allocate_by_two(std::size_t first, std::size_t size) {
  if (!is_tracking()) return call_original<kName, void*>(first, size);
  const Untracked untracked;
  void* address = call_original<kName, void*>(first, size);
  record_allocation(Memory::heap, address, kFirstIsCount ? first * size : size,
                    __builtin_return_address(0));
  return address;
}

int hook_posix_memalign(void** address, std::size_t alignment, std::size_t size) {
  if (!is_tracking()) return call_original<"posix_memalign", int>(address, alignment, size);
  const Untracked untracked;
  const int error = call_original<"posix_memalign", int>(address, alignment, size);
  if (error == 0) record_allocation(Memory::heap, *address, size, __builtin_return_address(0));
  return error;
}

void* hook_realloc(void* old, std::size_t size) {
  if (!is_tracking()) return call_original<"realloc", void*>(old, size);
  const Untracked untracked;
  Tracker::Removed before = record_free(old);
  if (before.size == 0) before.preexisting = static_cast<std::int64_t>(malloc_usable_size(old));
  void* address = call_original<"realloc", void*>(old, size);
  const bool has_failed = address == nullptr && size > 0;
  record_allocation(Memory::heap, has_failed ? old : address, has_failed ? before.size : size,
                    __builtin_return_address(0), before.preexisting);
  return address;
}

// Whether a mapping is of a file in memory, in which a DataLoader's workers deliver their batches.
bool is_shared_memory(int protection, int flags, int file) {
  struct statfs system {};
  return (flags & MAP_SHARED) != 0 && (protection & PROT_WRITE) != 0 &&
         fstatfs(file, &system) == 0 && system.f_type == TMPFS_MAGIC;
}

template <SymbolName kName>
void* hook_mmap(void* wish, std::size_t size, int protection, int flags, int file, off_t offset) {
  const auto map = [&] {
    return call_original<kName, void*>(wish, size, protection, flags, file, offset);
  };
  if (!is_tracking()) return map();
  const Untracked untracked;
  if ((flags & MAP_FIXED) != 0) record_unmap(wish, size);
  void* address = map();
  if (address == MAP_FAILED || protection == PROT_NONE) return address;
  const bool is_anonymous = (flags & MAP_ANONYMOUS) != 0;
  if (is_anonymous || is_shared_memory(protection, flags, file)) {
    record_allocation(is_anonymous ? Memory::map : Memory::shared, address, whole_pages(size),
                      __builtin_return_address(0));
  }
  return address;
}

int hook_munmap(void* address, std::size_t size) {
  if (!is_tracking()) return call_original<"munmap", int>(address, size);
  const Untracked untracked;
  record_unmap(address, size);
  return call_original<"munmap", int>(address, size);
}

void* hook_mremap(void* old, std::size_t old_size, std::size_t size, int flags, void* wish) {
  const auto remap = [&] {
    return reinterpret_cast<decltype(&mremap)>(original<"mremap">.load())(old, old_size, size,
                                                                          flags, wish);
  };
  if (!is_tracking()) return remap();
  const Untracked untracked;
  const bool is_known = record_unmap(old, old_size).size > 0;
  void* address = remap();
  const bool has_failed = address == MAP_FAILED;
  if (is_known) {
    record_allocation(Memory::map, has_failed ? old : address,
                      whole_pages(has_failed ? old_size : size), __builtin_return_address(0));
  }
  return address;
}

std::shared_ptr<std::byte> hook_pool(Pool pool, std::int64_t size, const PoolAllocator& allocate) {
  if (!is_tracking()) return allocate();
  const Untracked untracked;
  const std::shared_ptr<std::byte> memory = allocate();
  record_allocation(pool == Pool::pinned ? Memory::pinned : Memory::device, memory.get(), size,
                    __builtin_return_address(0));
  return {memory.get(), [memory](std::byte* address) {
            if (!is_tracking()) return;
            const Untracked freeing;
            record_free(address);
          }};
}

// A sample is kept under an odd address, so that it is never taken for a block of malloc's.
const void* sample_of(const void* object) { return static_cast<const std::byte*>(object) + 1; }

template <class Make>
void* make_object(std::size_t size, const Make& make) {
  if (size > ObjectSampler::kLargestObject || !is_tracking() || is_making_small_object)
    return make();
  is_making_small_object = true;
  void* object = make();
  is_making_small_object = false;
  if (object != nullptr && shared.objects.takes(size)) {
    const Untracked untracked;
    record_allocation(Memory::objects, sample_of(object), ObjectSampler::kBytesPerSample, nullptr);
  }
  return object;
}

void forget_object(const void* object) {
  if (object == nullptr || !is_tracking()) return;
  const Untracked untracked;
  record_free(sample_of(object));
}

const ObjectAllocator& inner_allocator(void* context) {
  return *static_cast<const ObjectAllocator*>(context);
}

void* hook_allocate_object(void* context, std::size_t size) {
  const ObjectAllocator& inner = inner_allocator(context);
  return make_object(size, [&] { return inner.allocate(inner.context, size); });
}

void* hook_allocate_zeroed_object(void* context, std::size_t count, std::size_t size) {
  const ObjectAllocator& inner = inner_allocator(context);
  return make_object(count * size,
                     [&] { return inner.allocate_zeros(inner.context, count, size); });
}

void* hook_resize_object(void* context, void* object, std::size_t size) {
  const ObjectAllocator& inner = inner_allocator(context);
  forget_object(object);
  return make_object(size, [&] { return inner.resize(inner.context, object, size); });
}

void hook_free_object(void* context, void* object) {
  const ObjectAllocator& inner = inner_allocator(context);
  forget_object(object);
  inner.free(inner.context, object);
}

template <SymbolName kName, class Hook>
Redirection redirect(Hook* hook, const void* except_in = nullptr) {
  original<kName> = definition_of(kName.text);
  return {kName.text, reinterpret_cast<void*>(hook), original<kName>, except_in};
}

template <SymbolName kName, class... Rest>
Redirection allocating() {
  return redirect<kName>(hook_allocate<kName, Rest...>);
}

template <SymbolName kName, class... Rest>
Redirection freeing() {
  return redirect<kName>(hook_free<kName, Rest...>);
}

std::vector<Redirection> all_redirections() {
  using Size = std::size_t;
  using Nothrow = const std::nothrow_t*;
  // An allocator maps memory with its locks held, and its blocks are counted already.
  const void* allocator = definition_of("malloc");
  return {allocating<"malloc">(), allocating<"valloc">(), freeing<"free">(),
          redirect<"calloc">(hook_allocate_by_two<"calloc", true>),
          redirect<"aligned_alloc">(hook_allocate_by_two<"aligned_alloc", false>),
          redirect<"memalign">(hook_allocate_by_two<"memalign", false>),
          redirect<"posix_memalign">(hook_posix_memalign), redirect<"realloc">(hook_realloc),
          redirect<"mmap">(hook_mmap<"mmap">, allocator),
          redirect<"mmap64">(hook_mmap<"mmap64">, allocator),
          redirect<"munmap">(hook_munmap, allocator), redirect<"mremap">(hook_mremap, allocator),
          // The forms of new and delete, which jemalloc and tcmalloc serve without malloc.
          allocating<"_Znwm">(), allocating<"_Znam">(),
          allocating<"_ZnwmRKSt9nothrow_t", Nothrow>(),
          allocating<"_ZnamRKSt9nothrow_t", Nothrow>(), allocating<"_ZnwmSt11align_val_t", Size>(),
          allocating<"_ZnamSt11align_val_t", Size>(), freeing<"_ZdlPv">(), freeing<"_ZdaPv">(),
          freeing<"_ZdlPvm", Size>(), freeing<"_ZdaPvm", Size>(),
          freeing<"_ZdlPvSt11align_val_t", Size>(), freeing<"_ZdaPvSt11align_val_t", Size>(),
          freeing<"_ZdlPvmSt11align_val_t", Size, Size>(),
          freeing<"_ZdaPvmSt11align_val_t", Size, Size>()};
}

// The result lasts as long as the process, like all that the hooks use.
const LoadedInterpreter* locate(const Interpreter& interpreter) {
  static const LoadedInterpreter kLoaded{interpreter, object_holding(interpreter.address)};
  return &kLoaded;
}

bool hooks_see_malloc() {
  Tracker probe;
  set_tracker(&probe);
  const bool was_untracked = std::exchange(is_untracked, false);
  // Without the fences, the compiler may assume that malloc reads no variable of ours.
  std::atomic_signal_fence(std::memory_order_seq_cst);
  void* volatile block = std::malloc(1);
  std::atomic_signal_fence(std::memory_order_seq_cst);
  is_untracked = was_untracked;
  set_tracker(nullptr);
  const bool is_seen = probe.remove(number_of(block)).size > 0;
  std::free(block);
  return is_seen;
}

}  // namespace

// The fences keep the flag's changes on their side of the allocator's calls.
Untracked::Untracked() : was_(std::exchange(is_untracked, true)) {
  std::atomic_signal_fence(std::memory_order_seq_cst);
}

Untracked::~Untracked() {
  std::atomic_signal_fence(std::memory_order_seq_cst);
  is_untracked = was_;
}

ObjectAllocator hooked_object_allocator(const ObjectAllocator& inner) {
  // Never freed: a tool such as tracemalloc may have put its own allocator on top of this one.
  static auto* const kInners = new std::deque<ObjectAllocator>;
  return {&kInners->emplace_back(inner), hook_allocate_object, hook_allocate_zeroed_object,
          hook_resize_object, hook_free_object};
}

Hooks::Hooks(const std::optional<Interpreter>& interpreter) {
  if (shared.is_claimed.exchange(true))
    fail<UsageError>("a memory profile is open already; a process may have one at a time");
  try {
    [[maybe_unused]] static const int kRegistered =
        pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
    pool_hook = hook_pool;
    shared.is_paused = false;
    shared.resident_high = 0;
    shared.measured_peak = 0;
    {
      const LoaderVisit visit;
      static const std::vector<Redirection> kRedirections = all_redirections();
      shared.interpreter = interpreter ? locate(*interpreter) : nullptr;
      imports_.emplace(kRedirections);
    }
    if (!hooks_see_malloc()) {
      fail<Error>(
          "cannot profile memory: calls of malloc cannot be seen. The program must be linked "
          "dynamically, for x86-64 or AArch64");
    }
  } catch (...) {
    release();
    throw;
  }
  shared.tracker = &tracker_;
}

void Hooks::release() {
  stop();
  {
    const LoaderVisit visit;
    imports_.reset();
  }
  shared.is_claimed = false;
}

void Hooks::stop() { set_tracker(nullptr); }

void Hooks::with_tracker(const std::function<void(Tracker&)>& use) {
  const std::lock_guard lock(shared.mutex);
  use(tracker_);
}

void Hooks::catch_up() {
  const std::unique_lock lock(imports_mutex_, std::try_to_lock);
  const LoaderVisit visit;
  if (lock && visit.is_allowed()) imports_->catch_up();
}

void Hooks::set_paused(bool is_paused) { shared.is_paused = is_paused; }

void Hooks::block_allocations(bool is_blocked) {
  // The wait is bounded, since a blocked thread may hold a lock that the report needs.
  const auto deadline = std::chrono::steady_clock::now() + 10s;
  shared.blocked_until = is_blocked ? deadline.time_since_epoch().count() : 0;
}

std::int64_t Hooks::take_resident_high() { return shared.resident_high.exchange(0); }

}  // namespace shardwright::profile
