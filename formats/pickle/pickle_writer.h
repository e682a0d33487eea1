#pragma once

#include <functional>
#include <set>
#include <unordered_map>

#include <shardwright/value.h>

#include "formats/pickle/opcodes.h"
#include "shard/entry.h"

namespace shardwright::pickle {

/// Writes one pickle, in protocol 2 and, where the content allows, with only the opcodes that
/// `torch.load(weights_only=True)` takes. Text and globals are memoised by value.
class Pickler {
 public:
  using WriteTensor = std::function<void(const EntryPtr&)>;
  using Write = std::function<void()>;

  Pickler();

  /// A state tree whose tensors are StoredTensors. Tied ones become one object.
  void tree(const Value& root, const WriteTensor& write_tensor);
  /// False once tree() has met something that reads back differently, or not at all.
  bool is_exact() const { return is_exact_; }
  /// The classes and functions that tree() has named for foreign objects.
  const std::set<std::string>& foreign_names() const { return foreign_names_; }
  std::string finish();

  void op(Opcode opcode) { bytes_ += static_cast<char>(opcode); }
  void boolean(bool flag) { op(flag ? Opcode::newtrue : Opcode::newfalse); }
  void integer(std::int64_t number);
  /// Little-endian two's complement.
  void long_integer(std::string_view bytes);
  void text(std::string_view utf8);
  void global(std::string_view module, std::string_view name);
  void integers(const Shape& numbers, Opcode tuple_or_list = Opcode::tuple);
  // Each of these takes what `items` writes.
  void tuple(const Write& items);
  void list(const Write& items);
  /// Keys and values in turn.
  void dict(const Write& items);
  void call(std::string_view module, std::string_view name, const Write& items);
  /// An instance that takes no arguments, with the dict of `items` as its state.
  void instance(std::string_view module, std::string_view name, const Write& items);
  /// Calls `write` the first time for each `key`, and repeats its object afterwards.
  void once(std::string key, const Write& write);

 private:
  class TreeWriter;

  template <class T>
  void fixed(T number) {
    bytes_.append(reinterpret_cast<const char*>(&number), sizeof number);
  }
  std::uint32_t remember();
  void recall(std::uint32_t number);
  /// MARK, the items and `closing`; nothing if there are no items.
  void batch(const Write& items, Opcode closing);

  std::string bytes_;
  std::unordered_map<std::string, std::uint32_t> memo_;
  std::uint32_t remembered_ = 0;
  bool is_exact_ = true;
  std::set<std::string> foreign_names_;
};

}  // namespace shardwright::pickle
