#include "formats/common/pickle/pickle_writer.h"

#include "formats/common/pickle/literals.h"
#include "formats/common/pickle/machine.h"
#include "formats/common/pickle/tree_builder.h"
#include "shard/fail.h"

namespace shardwright::pickle {

void require_readable_size(std::int64_t size) {
  if (size <= kMaxSize) return;
  fail<FormatError>(
      "the state's names and plain values take at least {} bytes in PyTorch's formats, and only {} "
      "can be read back. Keep large data in tensors, or write the native format",
      size, kMaxSize);
}

Pickler::Pickler() {
  op(Opcode::proto);
  fixed<std::uint8_t>(2);
}

ByteChain Pickler::finish() {
  op(Opcode::stop);
  require_readable_size(bytes_.size());
  return std::move(bytes_);
}

std::uint32_t Pickler::remember() {
  op(remembered_ < 256 ? Opcode::binput : Opcode::long_binput);
  remembered_ < 256 ? fixed<std::uint8_t>(remembered_) : fixed(remembered_);
  return remembered_++;
}

void Pickler::recall(std::uint32_t number) {
  op(number < 256 ? Opcode::binget : Opcode::long_binget);
  number < 256 ? fixed<std::uint8_t>(number) : fixed(number);
}

void Pickler::once(std::string key, const Write& write) {
  if (const auto known = memo_.find(key); known != memo_.end()) return recall(known->second);
  write();
  memo_.emplace(std::move(key), remember());
}

void Pickler::integer(std::int64_t number) {
  if (number >= 0 && number < 256) {
    op(Opcode::binint1);
    fixed<std::uint8_t>(number);
  } else if (number == static_cast<std::int32_t>(number)) {
    op(Opcode::binint);
    fixed(static_cast<std::int32_t>(number));
  } else {
    long_integer({reinterpret_cast<const char*>(&number), sizeof number});
  }
}

void Pickler::long_integer(std::string_view bytes) {
  op(bytes.size() < 256 ? Opcode::long1 : Opcode::long4);
  bytes.size() < 256 ? fixed<std::uint8_t>(bytes.size()) : fixed<std::uint32_t>(bytes.size());
  bytes_.append(bytes);
}

// A reader makes a copy of the text for each use, and bounds those copies by the pickle's size. The
// allowance that any checkpoint has beyond that is not drawn on, since DCP's pickles all share it.
bool Pickler::may_recall(std::size_t size) {
  const std::int64_t recalled = recalled_ + static_cast<std::int64_t>(size);
  if (size > CopyBudget::kShortText && recalled > CopyBudget::kPerPickleByte * this->size()) {
    return false;
  }
  recalled_ = recalled;
  return true;
}

void Pickler::open_text(std::size_t size) {
  require_readable_size(static_cast<std::int64_t>(size));
  op(Opcode::binunicode);
  fixed<std::uint32_t>(size);
}

void Pickler::text(std::string_view utf8) {
  const auto [known, is_new] = memo_.try_emplace("t" + std::string(utf8));
  if (!is_new && may_recall(utf8.size())) return recall(known->second);
  open_text(utf8.size());
  bytes_.append(utf8);
  if (is_new) known->second = remember();
}

void Pickler::encode_latin1(const Write& write_text) {
  global("_codecs", "encode");
  write_text();
  text("latin1");
  op(Opcode::tuple2);
  op(Opcode::reduce);
}

void Pickler::bytes(std::string_view content) {
  std::string utf8;
  append_latin1(content, utf8);
  encode_latin1([&] { text(utf8); });
}

void Pickler::bytes(ByteChain content) {
  std::size_t size = 0;
  content.stream([&](std::string_view part) { size += latin1_size(part); });
  const auto shared = std::make_shared<const ByteChain>(std::move(content));
  encode_latin1([&] {
    open_text(size);
    bytes_.append(static_cast<std::int64_t>(size), [shared](const ByteSink& sink) {
      shared->stream([&](std::string_view part) { stream_latin1(part, sink); });
    });
  });
}

void Pickler::global(std::string_view module, std::string_view name) {
  const std::string lines = fmt::format("{}\n{}\n", module, name);
  once("g" + lines, [&] {
    op(Opcode::global);
    bytes_.append(lines);
  });
}

void Pickler::integers(const Shape& numbers, Opcode tuple_or_list) {
  const auto items = [&] {
    for (const std::int64_t number : numbers) integer(number);
  };
  tuple_or_list == Opcode::tuple ? tuple(items) : list(items);
}

void Pickler::batch(const Write& items, Opcode closing) {
  op(Opcode::mark);
  const std::int64_t before = size();
  items();
  if (size() > before) return op(closing);
  bytes_.tail().pop_back();
  if (closing == Opcode::tuple) op(Opcode::empty_tuple);
}

void Pickler::tuple(const Write& items) { batch(items, Opcode::tuple); }

void Pickler::list(const Write& items) {
  op(Opcode::empty_list);
  batch(items, Opcode::appends);
}

void Pickler::dict(const Write& items) {
  op(Opcode::empty_dict);
  batch(items, Opcode::setitems);
}

void Pickler::call(std::string_view module, std::string_view name, const Write& items) {
  global(module, name);
  tuple(items);
  op(Opcode::reduce);
}

void Pickler::instance(std::string_view module, std::string_view name, const Write& items) {
  global(module, name);
  op(Opcode::empty_tuple);
  op(Opcode::newobj);
  dict(items);
  op(Opcode::build);
}

}  // namespace shardwright::pickle
