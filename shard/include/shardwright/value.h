#pragma once

#include <concepts>
#include <functional>
#include <initializer_list>
#include <list>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include <shardwright/sharded_tensor.h>
#include <shardwright/tensor.h>

namespace shardwright {

class Entry;
class Value;
struct DictItem;

/// Python's `None`.
struct None {
  friend bool operator==(const None&, const None&) = default;
};

/// Binary data, as opposed to text.
struct Bytes {
  /// The bytes.
  std::string data;
  friend bool operator==(const Bytes&, const Bytes&) = default;
};

/// An integer outside int64, in the fewest bytes of little-endian two's complement.
struct BigInt {
  /// The bytes, least significant first.
  std::string data;
  friend bool operator==(const BigInt&, const BigInt&) = default;
};

/// Python's `list`.
struct List : std::vector<Value> {
  using std::vector<Value>::vector;
};

/// Python's `tuple`.
struct Tuple : std::vector<Value> {
  using std::vector<Value>::vector;
};

/// A mapping that keeps insertion order. References to its values last until they are erased.
/// Keys must not be changed through an iterator.
class Dict {
 public:
  /// Which type of mapping this stands for. Checkpoints store these numbers: only append.
  enum class Kind : std::uint8_t {
    plain = 0,
    ordered = 1,   ///< Python's OrderedDict.
    per_rank = 2,  ///< Saved PerRank values by rank, with the attribute "world_size".
  };
  /// Iterates over the items in insertion order.
  using iterator = std::list<DictItem>::iterator;
  /// Iterates over the items in insertion order.
  using const_iterator = std::list<DictItem>::const_iterator;

  /// An empty dict.
  Dict();
  /// A dict of these items, as in `Dict{{"step", 7}, {"model", model}}`.
  Dict(std::initializer_list<DictItem> items);
  /// Copies containers and plain values, and shares tensors.
  Dict(const Dict& other);
  Dict(Dict&& other) noexcept;
  Dict& operator=(Dict other) noexcept;
  ~Dict();

  /// The value under `key`. A new key is inserted with the value None.
  Value& operator[](const Value& key);
  /// Likewise, and moves a new key into the dict.
  Value& operator[](Value&& key);
  /// The value under `key`. Throws UsageError for an unknown key.
  Value& at(const Value& key);
  /// The value under `key`. Throws UsageError for an unknown key.
  const Value& at(const Value& key) const;
  /// The value under `key`, or null.
  Value* find(const Value& key);
  /// The value under `key`, or null.
  const Value* find(const Value& key) const;
  /// Whether the dict has this key.
  bool contains(const Value& key) const { return find(key) != nullptr; }
  /// Removes a key, and returns whether it was there.
  bool erase(const Value& key);
  /// Removes a key and returns its value. Throws UsageError for an unknown key.
  Value pop(const Value& key);

  /// The number of items.
  std::size_t size() const;
  /// Whether there are no items.
  bool empty() const;
  /// The first item.
  iterator begin();
  /// Past the last item.
  iterator end();
  /// The first item.
  const_iterator begin() const;
  /// Past the last item.
  const_iterator end() const;

  /// Which type of mapping this stands for.
  Kind kind() const;
  /// Changes the kind, and keeps the items.
  void set_kind(Kind kind);
  /// Attributes of the mapping itself, such as a state dict's "_metadata". They have no names in
  /// the state tree.
  Dict& attributes();
  /// The attributes, for reading.
  const Dict& attributes() const;

 private:
  struct Body;
  Body& body();
  const Body& body() const;

  // One pointer, null until something is put in, since a Value is as large as its largest type.
  std::unique_ptr<Body> body_;
};

/// An inert record of a Python object: how a pickle would have built it. Nothing is ever run.
struct Object {
  /// How the object is made. Checkpoints store these numbers: only append.
  enum class Kind : std::uint8_t {
    global = 0,    ///< The class or function itself.
    call = 1,      ///< type(*args)
    instance = 2,  ///< type.__new__(type, *args, **kwargs)
    cycle = 3,     ///< The container or object `parts["up"]` levels above this one.
  };
  /// How the object is made.
  Kind kind = Kind::global;
  /// The Python module of its class or function.
  std::string module;
  /// The name of its class or function.
  std::string name;
  /// What it is made from, under those of these keys that apply: "callable" (where that is no
  /// global), "args", "kwargs", "state", "items" (to be appended) and "entries" (to be set by key).
  Dict parts;
};

/// A tensor in a checkpoint that has not been read. Moving or copying one is free.
class StoredTensor {
 public:
  /// For the library's own use.
  explicit StoredTensor(std::shared_ptr<const Entry> entry) : entry_(std::move(entry)) {}
  /// The type of the elements.
  DType dtype() const;
  /// The shape of the whole tensor.
  const Shape& shape() const;
  /// Opaque to users, but for one thing: tied names have the same entry.
  const std::shared_ptr<const Entry>& entry() const { return entry_; }

 private:
  std::shared_ptr<const Entry> entry_;
};

/// Whom the values of a PerRank belong to, and what becomes of them when their number changes.
struct PerRankOptions {
  /// This rank's position along a mesh dimension, such as its data-parallel rank.
  int position = 0;
  /// How many positions there are, or 0 for a value on each rank. Ranks at one position must hold
  /// equal values, and get that value back whatever the mesh's other dimensions have become.
  int positions = 0;
  /// Gives this rank's value where another number of ranks, or of positions, was saved. It gets all
  /// the saved values, with their tensors in host memory. Without it, such a load is an error.
  std::function<Value(const List& saved, int position, int positions)> redistribute;
};

/// Marks state that differs from rank to rank and returns to its own rank, such as a random
/// generator's.
class PerRank {
 public:
  /// Marks this rank's `value`.
  explicit PerRank(Value value);
  /// Likewise. Throws UsageError if the position is not one of the positions.
  PerRank(Value value, PerRankOptions options);
  /// This rank's value, which a load fills or replaces.
  Value& value();
  /// This rank's value.
  const Value& value() const;
  /// The options that it was made with.
  const PerRankOptions& options() const;

 private:
  List value_;  // One element: Value is incomplete here.
  std::shared_ptr<const PerRankOptions> options_;
};

/// An object that takes part in a state, such as a module or an optimizer.
class Stateful {
 public:
  virtual ~Stateful() = default;
  /// Its tensors, as handles to the live memory, and its plain values.
  virtual Dict state_dict() = 0;
  /// After a load, receives what state_dict() returned, with the tensors filled in place and the
  /// plain values replaced.
  virtual void load_state_dict(const Dict& state) = 0;
};

namespace detail {
template <class T, class... Types>
concept OneOf = (std::same_as<std::remove_cvref_t<T>, Types> || ...);
template <class T>
concept HeldByValue = OneOf<T, None, BigInt, std::string, Bytes, List, Tuple, Dict, Object, Tensor,
                            ShardedTensor, StoredTensor, PerRank>;
}  // namespace detail

/// A node of a state tree. Copying one copies containers and plain values, and shares tensors.
class Value {
 public:
  /// All the types that a Value can hold.
  using Variant =
      std::variant<None, bool, std::int64_t, BigInt, double, std::string, Bytes, List, Tuple, Dict,
                   Object, Tensor, ShardedTensor, StoredTensor, PerRank, std::shared_ptr<Stateful>>;

  /// None.
  Value() = default;
  /// Holds text, bytes, a container, a tensor or another of the library's types.
  template <detail::HeldByValue T>
  Value(T&& value) : variant_(std::forward<T>(value)) {}
  /// Holds text.
  Value(const char* text) : variant_(std::string(text)) {}
  /// Holds a Stateful, and shares its ownership.
  template <std::derived_from<Stateful> T>
  Value(std::shared_ptr<T> object) : variant_(std::shared_ptr<Stateful>(std::move(object))) {}
  /// Holds a floating-point number as a double.
  template <std::floating_point T>
  Value(T number) : variant_(static_cast<double>(number)) {}
  /// Holds a bool as it is, and an integer as an int64, or as a BigInt if it is too large.
  template <std::integral T>
  Value(T number) {
    if constexpr (std::is_same_v<T, bool>) {
      variant_ = number;
    } else if constexpr (std::is_unsigned_v<T>) {
      set_unsigned(number);
    } else {
      variant_ = static_cast<std::int64_t>(number);
    }
  }

  /// Whether it holds a T, which must be one of the types of Variant.
  template <class T>
  bool is() const {
    return std::holds_alternative<T>(variant_);
  }
  /// The T that it holds, or null.
  template <class T>
  T* get_if() {
    return std::get_if<T>(&variant_);
  }
  /// The T that it holds, or null.
  template <class T>
  const T* get_if() const {
    return std::get_if<T>(&variant_);
  }
  /// The T that it holds. Throws UsageError if it holds another type.
  template <class T>
  T& as() {
    if (!is<T>()) throw_wrong_type();
    return *get_if<T>();
  }
  /// The T that it holds. Throws UsageError if it holds another type.
  template <class T>
  const T& as() const {
    if (!is<T>()) throw_wrong_type();
    return *get_if<T>();
  }
  /// Python's word for the type, such as "int", "dict" or "tensor".
  std::string_view type_name() const;
  /// What it holds, for `std::visit`.
  const Variant& variant() const { return variant_; }

  /// Plain values and containers compare by type and content, in order (a NaN equals itself);
  /// tensors and stateful objects compare by identity.
  friend bool operator==(const Value& a, const Value& b);

 private:
  void set_unsigned(std::uint64_t number);
  [[noreturn]] void throw_wrong_type() const;

  Variant variant_;
};

/// One item of a Dict.
struct DictItem {
  /// Usually text or an integer.
  Value key;
  /// What the dict has under the key.
  Value value;
};

}  // namespace shardwright
