#include "runtime/profile/record/stacks.h"

#define UNW_LOCAL_ONLY
#include <libunwind.h>

#include <algorithm>

namespace shardwright::profile {
namespace {

constexpr std::array<std::string_view, 7> kMemoryNames{"",
                                                       "small blocks",
                                                       "Python objects",
                                                       "anonymous map",
                                                       "shared memory",
                                                       "pinned pool",
                                                       "device memory"};

std::uint64_t mix(std::uint64_t hash, std::uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15;
  return hash ^ (hash >> 32);
}

std::uint64_t mix(std::uint64_t hash, const void* address) {
  return mix(hash, reinterpret_cast<std::uintptr_t>(address));
}

std::uint64_t hash_of(const ScriptFrame& frame) {
  return mix(mix(mix(1, frame.code), frame.offset), frame.identity);
}

}  // namespace

Stack::Stack(Memory memory, const void* caller, const LoadedInterpreter* interpreter)
    : memory_(memory), interpreter_(interpreter) {
  if (interpreter != nullptr)
    script_ = std::span(script_room_).first(interpreter->walk(script_room_));
  // Native frames stop at the interpreter: from there outwards, the script's frames say more.
  const auto is_interpreter = [&](const void* address) {
    return !script_.empty() && interpreter->binary.contains(address);
  };
  if (caller != nullptr && !is_interpreter(caller)) {
    const auto end = native_room_.begin() + unw_backtrace(native_room_.data(), kDeepest);
    const auto first = std::find(native_room_.begin(), end, caller);
    native_ = {first, std::find_if(first, end, is_interpreter)};
  }
  hash_ = static_cast<std::uint64_t>(memory) + 1;
  for (const std::string_view label : {labels_.phase, labels_.tensor})
    hash_ = mix(hash_, label.empty() ? 0 : std::hash<std::string_view>()(label));
  for (const void* address : native_) hash_ = mix(hash_, address);
  for (const ScriptFrame& frame : script_) hash_ = mix(hash_, hash_of(frame));
}

std::uint32_t StackTable::keep(const Stack& stack) {
  std::uint32_t node = 0;
  for (auto frame = stack.script_.rbegin(); frame != stack.script_.rend(); ++frame) {
    FrameId& id = script_ids_[hash_of(*frame)];
    if (id == 0) id = add(stack.interpreter_->describe(*frame));
    node = extend(node, id);
  }
  for (auto address = stack.native_.rbegin(); address != stack.native_.rend(); ++address)
    node = extend(node, reinterpret_cast<FrameId>(*address));
  const auto append = [&](StackFrame::Kind kind, std::string_view text) {
    if (!text.empty()) node = extend(node, add({kind, std::string(text)}));
  };
  append(StackFrame::Kind::phase, stack.labels_.phase);
  append(StackFrame::Kind::tensor, stack.labels_.tensor);
  append(StackFrame::Kind::memory, kMemoryNames[static_cast<std::size_t>(stack.memory_)]);
  return node;
}

std::vector<FrameId> StackTable::frames_of(std::uint32_t number) const {
  std::vector<FrameId> ids;
  for (; number != 0; number = nodes_[number].parent) ids.push_back(nodes_[number].frame);
  std::ranges::reverse(ids);
  return ids;
}

std::uint32_t StackTable::extend(std::uint32_t parent, FrameId frame) {
  const auto [found, is_new] = node_by_hash_.try_emplace(mix(mix(1, parent), frame), nodes_.size());
  if (is_new) nodes_.push_back({frame, parent});
  return found->second;
}

FrameId StackTable::add(StackFrame frame) {
  const auto [found, is_new] = ids_.try_emplace(frame, ~static_cast<FrameId>(frames_.size()));
  if (is_new) frames_.push_back(std::move(frame));
  return found->second;
}

}  // namespace shardwright::profile
