#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

namespace shardwright {

/// A hash table of handles, such as positions or iterators, to things that are kept elsewhere. It
/// is one array. std::unordered_map allocates a node for each key, and with tens of thousands of
/// tensors those nodes would take more of a load's time than its bytes do.
///
/// `is_it(handle)` says whether a handle is of the thing that is sought.
template <class Handle>
class HashIndex {
 public:
  explicit HashIndex(std::size_t expected = 0) : slots_(std::bit_ceil(expected * 3 / 2 + 2)) {}

  template <class IsIt>
  const Handle* find(std::size_t hash, const IsIt& is_it) const {
    const Slot& slot = slots_[probe(tag_of(hash), is_it)];
    return slot.tag != 0 ? &slot.handle : nullptr;
  }

  /// The handle that is there already. If there is none, adds `handle` and returns null.
  template <class IsIt>
  const Handle* find_or_add(std::size_t hash, const IsIt& is_it, Handle handle) {
    if (4 * (size_ + 1) > 3 * slots_.size()) grow();
    Slot& slot = slots_[probe(tag_of(hash), is_it)];
    if (slot.tag != 0) return &slot.handle;
    slot = {tag_of(hash), handle};
    ++size_;
    return nullptr;
  }

  template <class IsIt>
  void erase(std::size_t hash, const IsIt& is_it) {
    std::size_t hole = probe(tag_of(hash), is_it);
    if (slots_[hole].tag == 0) return;
    // A search stops at an empty slot, so whatever had to step over this one moves back into it.
    for (std::size_t at = wrap(hole + 1); slots_[at].tag != 0; at = wrap(at + 1)) {
      if (wrap(at - slots_[at].tag) >= wrap(at - hole))
        slots_[std::exchange(hole, at)] = slots_[at];
    }
    slots_[hole] = {};
    --size_;
  }

 private:
  struct Slot {
    std::uint32_t tag = 0;  // Zero where the slot is empty.
    Handle handle{};
  };

  // The hash of an integer or a pointer is that number itself, so its bits are mixed first.
  static std::uint32_t tag_of(std::size_t hash) {
    return static_cast<std::uint32_t>((hash * 0x9e3779b97f4a7c15ULL) >> 32) | 1U << 31;
  }
  std::size_t wrap(std::size_t position) const { return position & (slots_.size() - 1); }

  template <class IsIt>
  std::size_t probe(std::uint32_t tag, const IsIt& is_it) const {
    std::size_t at = wrap(tag);
    while (slots_[at].tag != 0 && (slots_[at].tag != tag || !is_it(slots_[at].handle)))
      at = wrap(at + 1);
    return at;
  }

  void grow() {
    for (const Slot& slot : std::exchange(slots_, std::vector<Slot>(2 * slots_.size()))) {
      if (slot.tag != 0) slots_[probe(slot.tag, [](const Handle&) { return false; })] = slot;
    }
  }

  std::vector<Slot> slots_;
  std::size_t size_ = 0;
};

inline std::size_t hash_of(const std::vector<std::int64_t>& numbers) {
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof numbers[0]});
}

/// Numbers distinct names from 0, in the order in which they are added. It does not copy them, so
/// their text must outlive it.
class NameIndex {
 public:
  explicit NameIndex(std::size_t expected = 0) : index_(expected) { names_.reserve(expected); }

  std::size_t size() const { return names_.size(); }
  const std::vector<std::string_view>& names() const { return names_; }

  /// The name's number, and whether it is new.
  std::pair<std::size_t, bool> add(std::string_view name) {
    const auto is_it = [&](std::uint32_t number) { return names_[number] == name; };
    if (const auto* known = index_.find_or_add(hash_of(name), is_it, names_.size()))
      return {*known, false};
    names_.push_back(name);
    return {names_.size() - 1, true};
  }

  /// Lists are mostly in the same order, so a caller can spare the search with a `guess`.
  std::optional<std::size_t> find(std::string_view name, std::size_t guess = SIZE_MAX) const {
    const auto is_it = [&](std::size_t number) { return names_[number] == name; };
    if (guess < names_.size() && is_it(guess)) return guess;
    const auto* known = index_.find(hash_of(name), is_it);
    return known != nullptr ? std::optional<std::size_t>(*known) : std::nullopt;
  }

 private:
  static std::size_t hash_of(std::string_view name) { return std::hash<std::string_view>()(name); }

  HashIndex<std::uint32_t> index_;
  std::vector<std::string_view> names_;
};

}  // namespace shardwright
