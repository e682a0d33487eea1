#pragma once

#include <concepts>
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

struct None {
  friend bool operator==(const None&, const None&) = default;
};

/// Binary data, as opposed to text.
struct Bytes {
  std::string data;
  friend bool operator==(const Bytes&, const Bytes&) = default;
};

/// An integer outside int64, in the fewest bytes of little-endian two's complement.
struct BigInt {
  std::string data;
  friend bool operator==(const BigInt&, const BigInt&) = default;
};

struct List : std::vector<Value> {
  using std::vector<Value>::vector;
};

struct Tuple : std::vector<Value> {
  using std::vector<Value>::vector;
};

/// A mapping that keeps insertion order. References to its values last until they are erased.
/// Keys must not be changed through an iterator.
class Dict {
 public:
  /// Checkpoints store these numbers: only append.
  enum class Kind : std::uint8_t {
    plain = 0,
    ordered = 1,   ///< Python's OrderedDict.
    per_rank = 2,  ///< Saved PerRank values by rank, with the attribute "world_size".
  };
  using iterator = std::list<DictItem>::iterator;
  using const_iterator = std::list<DictItem>::const_iterator;

  Dict();
  Dict(std::initializer_list<DictItem> items);
  Dict(const Dict& other);
  Dict(Dict&& other) noexcept;
  Dict& operator=(Dict other) noexcept;
  ~Dict();

  /// Inserts None under a new key.
  Value& operator[](const Value& key);
  /// Throws UsageError for an unknown key.
  Value& at(const Value& key);
  const Value& at(const Value& key) const;
  Value* find(const Value& key);
  const Value* find(const Value& key) const;
  bool contains(const Value& key) const { return find(key) != nullptr; }
  bool erase(const Value& key);
  /// Removes a key and returns its value. Throws UsageError for an unknown key.
  Value pop(const Value& key);

  std::size_t size() const;
  bool empty() const;
  iterator begin();
  iterator end();
  const_iterator begin() const;
  const_iterator end() const;

  Kind kind() const { return kind_; }
  void set_kind(Kind kind) { kind_ = kind; }
  /// Attributes of the mapping itself, such as a state dict's "_metadata". They have no names in
  /// the state tree.
  Dict& attributes();
  const Dict& attributes() const;

 private:
  struct Index;
  const_iterator locate(const Value& key) const;

  std::list<DictItem> items_;
  std::unique_ptr<Index> index_;
  std::unique_ptr<Dict> attributes_;
  Kind kind_ = Kind::plain;
};

/// An inert record of a Python object: how a pickle would have built it. Nothing is ever run.
struct Object {
  /// Checkpoints store these numbers: only append.
  enum class Kind : std::uint8_t {
    global = 0,    ///< The class or function itself.
    call = 1,      ///< type(*args)
    instance = 2,  ///< type.__new__(type, *args, **kwargs)
    cycle = 3,     ///< The container or object `parts["up"]` levels above this one.
  };
  Kind kind = Kind::global;
  std::string module;
  std::string name;
  /// Those present of "callable" (where it is no global), "args", "kwargs", "state", "items"
  /// (appended) and "entries" (set by key).
  Dict parts;
};

/// A tensor in a checkpoint that has not been read. Moving or copying one is free.
class StoredTensor {
 public:
  explicit StoredTensor(std::shared_ptr<const Entry> entry) : entry_(std::move(entry)) {}
  DType dtype() const;
  const Shape& shape() const;
  /// Opaque to users. Tied names have the same entry.
  const std::shared_ptr<const Entry>& entry() const { return entry_; }

 private:
  std::shared_ptr<const Entry> entry_;
};

/// Marks state that differs from rank to rank and returns to its own rank, such as a random
/// generator's.
class PerRank {
 public:
  explicit PerRank(Value value);
  Value& value();
  const Value& value() const;

 private:
  List value_;  // One element: Value is incomplete here.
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
  using Variant =
      std::variant<None, bool, std::int64_t, BigInt, double, std::string, Bytes, List, Tuple, Dict,
                   Object, Tensor, ShardedTensor, StoredTensor, PerRank, std::shared_ptr<Stateful>>;

  Value() = default;
  template <detail::HeldByValue T>
  Value(T&& value) : variant_(std::forward<T>(value)) {}
  Value(const char* text) : variant_(std::string(text)) {}
  template <std::derived_from<Stateful> T>
  Value(std::shared_ptr<T> object) : variant_(std::shared_ptr<Stateful>(std::move(object))) {}
  template <std::floating_point T>
  Value(T number) : variant_(static_cast<double>(number)) {}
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

  template <class T>
  bool is() const {
    return std::holds_alternative<T>(variant_);
  }
  template <class T>
  T* get_if() {
    return std::get_if<T>(&variant_);
  }
  template <class T>
  const T* get_if() const {
    return std::get_if<T>(&variant_);
  }
  /// Throws UsageError if the value has another type.
  template <class T>
  T& as() {
    if (!is<T>()) throw_wrong_type();
    return *get_if<T>();
  }
  template <class T>
  const T& as() const {
    if (!is<T>()) throw_wrong_type();
    return *get_if<T>();
  }
  /// Python's word for the type, such as "int", "dict" or "tensor".
  std::string_view type_name() const;
  const Variant& variant() const { return variant_; }

  /// Plain values and containers compare by type and content, in order (a NaN equals itself);
  /// tensors and stateful objects compare by identity.
  friend bool operator==(const Value& a, const Value& b);

 private:
  void set_unsigned(std::uint64_t number);
  [[noreturn]] void throw_wrong_type() const;

  Variant variant_;
};

struct DictItem {
  Value key;
  Value value;
};

}  // namespace shardwright
