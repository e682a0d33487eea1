#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include <shardwright/value.h>

#include "shard/tree_codec.h"

namespace shardwright {

/// A large plain value on its way into a checkpoint, held once in the encoding of state trees.
///
/// A save copies its tree several times, and a list takes a whole Value for each item. A packed
/// value is instead one leaf, which all copies of the tree share, and which writers stream. It
/// holds only None, booleans, numbers, text, bytes, lists, tuples and plain dicts. It is a Stateful
/// only because a Value shares those; users never meet one.
class PackedValue final : public Stateful {
 public:
  /// Text and bytes are packed from this size on, and containers from this many items.
  static constexpr std::size_t kLeastBytes = 4096;
  static constexpr std::size_t kLeastItems = 128;

  /// These two are never meant to be called, and throw.
  Dict state_dict() override;
  void load_state_dict(const Dict& state) override;

  /// The value as an ordinary tree.
  Value unpacked() const;
  /// Python's word for the type.
  std::string_view type_name() const;

  /// The bytes that encode_tree() gives for the value.
  std::string encoding;
  /// How many levels of containers the value has.
  int height = 0;
  bool holds_dict = false;
};

using PackedPtr = std::shared_ptr<const PackedValue>;

/// Null unless `value` is a packed one.
PackedPtr packed_in(const Value& value);
/// Unpacks each packed value in a tree.
void unpack_all(Value& root);

/// Builds a PackedValue from a description, so that a binding can pack a value of its own language
/// without making a Value of each item. Containers are described before their items.
class Packer {
 public:
  /// Calls `describe` twice: to measure the value, and to fill memory of just that size. Gives
  /// nothing if it returns false, or if the value is too small to be worth packing.
  static std::optional<Value> pack(const std::function<bool(Packer&)>& describe);

  /// None, a boolean or a number.
  void scalar(const Value& value);
  /// Starts text or bytes, whose content follows through append().
  void open_string(TreeTag tag, std::size_t size);
  void append(std::string_view bytes);
  /// Starts a list, tuple or dict, whose items, or keys and values in turn, follow until close().
  /// False if it lies too deep.
  bool open(TreeTag tag, std::size_t size);
  void close(TreeTag tag);

 private:
  void number(std::uint64_t value);

  std::shared_ptr<PackedValue> result_;  // Null while measuring.
  std::size_t size_ = 0;
  std::size_t items_ = 0;
  int depth_ = 0;
  int height_ = 0;
  bool holds_dict_ = false;
};

/// `value` packed, if it is large and made only of scalars, text, bytes, lists and tuples.
std::optional<Value> pack_if_large(const Value& value);

}  // namespace shardwright
