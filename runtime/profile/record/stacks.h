#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "runtime/plugin/profiler.h"
#include "runtime/profile/record/imports.h"
#include "shard/labels.h"

namespace shardwright::profile {

/// The interpreter, and where its binary is loaded.
struct LoadedInterpreter : Interpreter {
  AddressRange binary;
};

/// Where a block comes from. `own_small_block` is a small block that Shardwright itself allocated,
/// and `objects` is one sample of an interpreter's small objects (object_sampler.h).
enum class Memory { heap, own_small_block, objects, map, shared, pinned, device };

/// The calling thread's stack at an allocation. Making one allocates nothing.
class Stack {
 public:
  /// Its native frames run from the return address `caller` outwards. Without one it has none.
  Stack(Memory memory, const void* caller, const LoadedInterpreter* interpreter);

  std::uint64_t hash() const { return hash_; }
  Memory memory() const { return memory_; }

 private:
  friend class StackTable;
  static constexpr std::size_t kDeepest = 128;

  Memory memory_;
  const LoadedInterpreter* interpreter_;
  Labels labels_ = thread_labels;
  // The frames, innermost first. The spans cover the parts of the arrays that are in use.
  std::array<void*, kDeepest> native_room_;
  std::array<ScriptFrame, kDeepest> script_room_;
  std::span<void*> native_;
  std::span<ScriptFrame> script_;
  std::uint64_t hash_ = 0;
};

/// A return address or, below 0, the complement of an index into StackTable::frames().
using FrameId = std::intptr_t;

/// Keeps stacks beyond the call that they were taken in, as a tree that shares their outer frames.
class StackTable {
 public:
  /// Stacks with the same lines and labels get the same number. 0 is the empty one.
  std::uint32_t keep(const Stack& stack);
  /// Outermost first, and then the labels.
  std::vector<FrameId> frames_of(std::uint32_t number) const;
  const std::vector<StackFrame>& frames() const { return frames_; }

 private:
  struct Node {
    FrameId frame = 0;
    std::uint32_t parent = 0;
  };

  FrameId add(StackFrame frame);
  std::uint32_t extend(std::uint32_t parent, FrameId frame);

  std::vector<StackFrame> frames_;
  std::map<StackFrame, FrameId> ids_;
  // By the hash of a ScriptFrame, so that the interpreter describes each only once.
  std::unordered_map<std::uint64_t, FrameId> script_ids_;
  std::vector<Node> nodes_{1};
  std::unordered_map<std::uint64_t, std::uint32_t> node_by_hash_;
};

}  // namespace shardwright::profile
