#include "formats/pickle/pickle_writer.h"

#include <limits>

#include "shard/fail.h"

namespace shardwright::pickle {

Pickler::Pickler() {
  op(Opcode::proto);
  fixed<std::uint8_t>(2);
}

std::string Pickler::finish() {
  op(Opcode::stop);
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
  bytes_ += bytes;
}

void Pickler::text(std::string_view utf8) {
  if (utf8.size() > std::numeric_limits<std::int32_t>::max())
    fail<FormatError>("a pickle cannot hold text or bytes of over 2 GiB");
  once("t" + std::string(utf8), [&] {
    op(Opcode::binunicode);
    fixed<std::uint32_t>(utf8.size());
    bytes_ += utf8;
  });
}

void Pickler::global(std::string_view module, std::string_view name) {
  const std::string lines = fmt::format("{}\n{}\n", module, name);
  once("g" + lines, [&] {
    op(Opcode::global);
    bytes_ += lines;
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
  const std::size_t before = bytes_.size();
  items();
  if (bytes_.size() > before) return op(closing);
  bytes_.pop_back();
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
