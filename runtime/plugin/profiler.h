#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <shardwright/memory_profile.h>

// The interface of the profiler's module (runtime/profile), for MemoryProfile and for Python.
namespace shardwright::profile {

/// One level of a stack, as a report shows it. The last three kinds are labels, not code.
struct StackFrame {
  enum class Kind { native, script, phase, tensor, memory };
  Kind kind = Kind::native;
  std::string name;
  /// Empty and 0 where the source is not known.
  std::string file;
  int line = 0;
  std::string binary;

  auto operator<=>(const StackFrame&) const = default;  // NOLINT(modernize-use-nullptr)
};

/// A place in a running script. It is valid while its thread is in the allocator.
struct ScriptFrame {
  void* code;
  int offset;
  /// Tells this code from other code that had the same address before.
  std::uint64_t identity;
};

/// Shows the stacks of the interpreter that runs in this process, of which there is at most one.
/// The functions are called inside allocations, on any thread, and must take no lock.
struct Interpreter {
  /// Any address in the interpreter's binary, by which its native frames are recognised.
  const void* address;
  /// Fills in this thread's frames, the innermost first, and returns how many.
  std::size_t (*walk)(std::span<ScriptFrame>);
  StackFrame (*describe)(const ScriptFrame&);
};

/// An interpreter's allocator of objects. It serves small ones from pools of its own, and may find
/// room there that was freed before the scope, so no call of malloc or mmap shows them.
struct ObjectAllocator {
  void* context;
  void* (*allocate)(void* context, std::size_t size);
  void* (*allocate_zeros)(void* context, std::size_t count, std::size_t size);
  void* (*resize)(void* context, void* address, std::size_t size);
  void (*free)(void* context, void* address);
};

/// A process's place in its job.
struct JobRank {
  int rank = 0;
  int ranks = 1;
};

struct ScopeOptions {
  /// As MemoryProfileOptions::limit.
  std::int64_t limit = 0;
  /// By default, what the launcher says.
  std::optional<JobRank> place;
  std::optional<Interpreter> interpreter;
  /// Code under these folders is not the user's own, and is not blamed.
  std::vector<std::string> library_folders;
};

/// What PyTorch's CUDA allocator says of the whole process.
struct TorchCuda {
  std::int64_t allocated = 0;
  std::int64_t reserved = 0;
};

/// Why a report is written.
enum class Ending { finished, exception, limit };

/// An open profile. In a forked child, which is outside its parent's scope, every call does
/// nothing and finish() returns nothing.
class Scope {
 public:
  virtual ~Scope() = default;
  virtual void step(std::optional<TorchCuda> torch_cuda) = 0;
  /// While paused, frees count but allocations do not.
  virtual void set_paused(bool is_paused) = 0;
  /// An allocator to use in place of `inner`, which records objects in any scope that is open.
  /// It stays valid as long as the process.
  virtual ObjectAllocator watch(const ObjectAllocator& inner) = 0;
  /// Only the first call writes the report.
  virtual std::optional<MemoryUse> finish(Ending ending) = 0;
};

/// Loads the module if need be, and starts to profile. Throws as MemoryProfile's constructor does.
std::shared_ptr<Scope> open_scope(const std::string& folder, const ScopeOptions& options);

/// The module's one entry point.
extern "C" void shardwright_open_scope(const std::string& folder, const ScopeOptions& options,
                                       std::shared_ptr<Scope>& scope);

}  // namespace shardwright::profile
