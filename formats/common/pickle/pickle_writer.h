#pragma once

#include <functional>
#include <set>
#include <unordered_map>

#include <shardwright/value.h>

#include "formats/common/pickle/opcodes.h"
#include "shard/byte_chain.h"
#include "shard/entry.h"

namespace shardwright {
class PackedValue;
}  // namespace shardwright

namespace shardwright::pickle {

/// Throws FormatError if a pickle or an annex of this size could not be read back.
void require_readable_size(std::int64_t size);

/// Writes one pickle, in protocol 2 and, where the content allows, with only the opcodes that
/// `torch.load(weights_only=True)` takes. Text and globals are memoised by value, as far as our
/// reader allows. What it would refuse is a FormatError here.
class Pickler {
 public:
  using WriteTensor = std::function<void(const EntryPtr&)>;
  using Write = std::function<void()>;

  Pickler();

  /// A state tree whose tensors are StoredTensors. Tied ones become one object. `depth` is the
  /// level at which a reader will hang it in the checkpoint's tree.
  void tree(const Value& root, const WriteTensor& write_tensor, int depth = 0);
  /// False once tree() has met something that reads back differently, or not at all.
  bool is_exact() const { return is_exact_; }
  /// The classes and functions that tree() has named for foreign objects.
  const std::set<std::string>& foreign_names() const { return foreign_names_; }
  ByteChain finish();

  void op(Opcode opcode) { bytes_.tail() += static_cast<char>(opcode); }
  void boolean(bool flag) { op(flag ? Opcode::newtrue : Opcode::newfalse); }
  void integer(std::int64_t number);
  /// Little-endian two's complement.
  void long_integer(std::string_view bytes);
  void text(std::string_view utf8);
  void bytes(std::string_view content);
  /// The same, encoded only when the pickle is written out.
  void bytes(ByteChain content);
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
  class PackedWriter;

  template <class T>
  void fixed(T number) {
    bytes_.append(std::string_view(reinterpret_cast<const char*>(&number), sizeof number));
  }
  std::int64_t size() const { return bytes_elsewhere_ + bytes_.size(); }
  std::uint32_t remember();
  void recall(std::uint32_t number);
  /// Whether text of this size may be recalled rather than written again, which is then counted.
  bool may_recall(std::size_t size);
  /// Starts text of this size in UTF-8.
  void open_text(std::size_t size);
  /// Protocol 2 has no bytes, and makes them from the text that `write_text` writes.
  void encode_latin1(const Write& write_text);
  /// A packed value or, without `is_whole`, only the items of a packed container.
  void packed(const std::shared_ptr<const PackedValue>& value, bool is_whole = true);
  /// MARK, the items and `closing`; nothing if there are no items.
  void batch(const Write& items, Opcode closing);

  ByteChain bytes_;
  // The bytes of this pickle that are not in `bytes_`, and the size of all the text recalled.
  std::int64_t bytes_elsewhere_ = 0;
  std::int64_t recalled_ = 0;
  std::unordered_map<std::string, std::uint32_t> memo_;
  std::uint32_t remembered_ = 0;
  bool is_exact_ = true;
  std::set<std::string> foreign_names_;
};

}  // namespace shardwright::pickle
