#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "runtime/profile/imports.h"
#include "shard/labels.h"

namespace shardwright::profile {

/// One level of a stack, as a report shows it.
struct Frame {
  enum class Kind { native, script, phase, tensor, memory };
  Kind kind = Kind::native;
  std::string name;
  /// Empty and 0 where the source is not known.
  std::string file;
  int line = 0;
  std::string binary;

  auto operator<=>(const Frame&) const = default;  // NOLINT(modernize-use-nullptr)
};

/// A place in a running script. It is valid while its thread is in the allocator.
struct ScriptFrame {
  void* code;
  int offset;
  /// Tells it from other code that had the same address before.
  std::uint64_t identity;
};

/// Shows the stacks of an interpreter that runs in this process. It lasts as long as the process.
/// The functions are called inside allocations, on any thread, and must take no lock.
struct Interpreter {
  AddressRange binary;
  /// Fills in this thread's frames, the innermost first, and returns how many.
  std::size_t (*walk)(std::span<ScriptFrame>);
  Frame (*describe)(const ScriptFrame&);
};

enum class Memory { heap, own_small_block, map, shared, pinned, device };

/// The calling thread's stack at an allocation. Making one allocates nothing.
class Stack {
 public:
  /// From `caller` outwards; without one it has no native frames.
  Stack(Memory memory, const void* caller, const Interpreter* interpreter);

  std::uint64_t hash() const { return hash_; }
  Memory memory() const { return memory_; }

 private:
  friend class StackTable;
  static constexpr std::size_t kDeepest = 128;

  Memory memory_;
  const Interpreter* interpreter_;
  Labels labels_ = thread_labels;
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
  const std::vector<Frame>& frames() const { return frames_; }

 private:
  struct Node {
    FrameId frame = 0;
    std::uint32_t parent = 0;
  };

  FrameId add(Frame frame);
  std::uint32_t extend(std::uint32_t parent, FrameId frame);

  std::vector<Frame> frames_;
  std::map<Frame, FrameId> ids_;
  std::unordered_map<std::uint64_t, FrameId> places_;
  std::vector<Node> nodes_{1};
  std::unordered_map<std::uint64_t, std::uint32_t> node_by_hash_;
};

}  // namespace shardwright::profile
