#include "python/binding/wire.h"

#include "shard/fail.h"
#include "shard/packed_value.h"
#include "shard/tensor_keys.h"
#include "shard/tree.h"

namespace shardwright::python {
namespace {

std::string bytes_in(nb::handle object) {
  const auto bytes = nb::borrow<nb::bytes>(object);
  return {bytes.c_str(), bytes.size()};
}

// Python's integers have no bound. Those beyond 64 bits become little-endian two's complement.
Value integer_from(nb::handle number) {
  int overflow = 0;
  const std::int64_t small = PyLong_AsLongLongAndOverflow(number.ptr(), &overflow);
  if (overflow == 0) return small;
  const nb::object magnitude = overflow > 0 ? nb::borrow(number) : ~number;
  const auto size = nb::cast<std::int64_t>(magnitude.attr("bit_length")()) / 8 + 1;
  return BigInt{bytes_in(number.attr("to_bytes")(size, "little", nb::arg("signed") = true))};
}

// Text is stored as UTF-8. Surrogates that stand for other bytes are stored as those bytes, but
// only if they would be read back as they were.
Value text_from(nb::handle text) {
  // This way is quicker, but may leave a copy of the text in its object.
  constexpr Py_ssize_t kLongestName = 256;
  if (Py_ssize_t size = PyUnicode_GetLength(text.ptr()); size <= kLongestName) {
    if (const char* utf8 = PyUnicode_AsUTF8AndSize(text.ptr(), &size))
      return std::string(utf8, size);
    PyErr_Clear();
  }
  if (const nb::object utf8 = nb::steal(PyUnicode_AsUTF8String(text.ptr())); utf8.is_valid())
    return bytes_in(utf8);
  PyErr_Clear();
  const nb::object escaped = nb::steal(PyUnicode_AsEncodedString(text.ptr(), "utf-8", kBadBytes));
  PyErr_Clear();
  if (!escaped.is_valid() || !nb::cast(bytes_in(escaped)).equal(text)) {
    fail<UsageError>("the text {:.100} has a lone surrogate, which a checkpoint cannot hold",
                     nb::repr(text).c_str());
  }
  return bytes_in(escaped);
}

Dict items_from(nb::handle pairs) {
  Dict dict;
  for (const nb::handle pair : pairs) {
    Value key = from_wire(pair[0]);
    if (!key.is<std::string>()) unpack_all(key);
    const std::size_t size = dict.size();
    dict[key] = from_wire(pair[1]);
    if (dict.size() == size)
      fail<UsageError>("a dict has two keys that a checkpoint would store as {:.200}", repr(key));
  }
  return dict;
}

template <class Sequence>
Sequence sequence_from(nb::handle items) {
  Sequence sequence;
  sequence.reserve(nb::len(items));
  for (const nb::handle item : items) sequence.push_back(from_wire(item));
  return sequence;
}

constexpr const char* kToRedistribute = "<to redistribute>";

// Python runs its hook itself, once the load has ended. So the one here only passes on what it got.
PerRank per_rank_from(nb::handle wire) {
  PerRankOptions options{nb::cast<int>(wire[2]), nb::cast<int>(wire[3])};
  if (nb::cast<bool>(wire[4])) {
    options.redistribute = [](const List& saved, int position, int positions) {
      return Object{.name = kToRedistribute,
                    .parts = {{"saved", saved}, {"position", position}, {"positions", positions}}};
    };
  }
  return {from_wire(wire[1]), std::move(options)};
}

nb::object per_rank_to_wire(const Value& own) {
  const auto* passed = own.get_if<Object>();
  if (passed == nullptr || passed->name != kToRedistribute)
    return nb::make_tuple("per_rank", to_wire(own));
  return nb::make_tuple("redistribute", to_wire(passed->parts.at("saved")),
                        to_wire(passed->parts.at("position")),
                        to_wire(passed->parts.at("positions")));
}

Value container_from(nb::handle wire) {
  const auto tag = nb::cast<std::string_view>(wire[0]);
  if (tag == "list") return sequence_from<List>(wire[1]);
  if (tag == "tuple") return sequence_from<Tuple>(wire[1]);
  if (tag == "per_rank") return per_rank_from(wire);
  if (tag == "object") {
    return Object{static_cast<Object::Kind>(nb::cast<int>(wire[1])), from_text(wire[2]),
                  from_text(wire[3]), items_from(wire[4])};
  }
  Dict dict = items_from(wire[2]);
  dict.set_kind(static_cast<Dict::Kind>(nb::cast<int>(wire[1])));
  if (nb::len(nb::object(wire[3])) > 0) {
    dict.attributes() = items_from(wire[3]);
    for (DictItem& attribute : dict.attributes()) unpack_all(attribute.value);
  }
  return without_tensor_keys(std::move(dict));
}

nb::list pairs_of(const Dict& dict) {
  nb::list pairs;
  for (const DictItem& item : dict)
    pairs.append(nb::make_tuple(to_wire(item.key), to_wire(item.value)));
  return pairs;
}

nb::object sequence_of(const char* tag, const std::vector<Value>& values) {
  nb::list items;
  for (const Value& value : values) items.append(to_wire(value));
  return nb::make_tuple(tag, items);
}

}  // namespace

std::string from_text(nb::handle text) {
  const nb::object encoded = nb::steal(PyUnicode_AsEncodedString(text.ptr(), "utf-8", kBadBytes));
  if (!encoded.is_valid()) throw nb::python_error();
  return bytes_in(encoded);
}

nb::tuple to_tuple(const Shape& shape) { return nb::tuple(nb::cast(shape)); }

Value from_wire(nb::handle wire) {
  if (nb::isinstance<Handle>(wire)) return nb::cast<const Handle&>(wire).value;
  if (nb::isinstance<nb::str>(wire)) return text_from(wire);
  if (wire.is_none()) return {};
  if (nb::isinstance<nb::bool_>(wire)) return nb::cast<bool>(wire);
  if (nb::isinstance<nb::int_>(wire)) return integer_from(wire);
  if (nb::isinstance<nb::float_>(wire)) return nb::cast<double>(wire);
  if (nb::isinstance<nb::bytes>(wire)) return Bytes{bytes_in(wire)};
  return container_from(wire);
}

nb::object to_wire(const Value& value) {
  if (value.is<None>()) return nb::none();
  if (const auto* text = value.get_if<std::string>()) return nb::cast(*text);
  if (const auto* flag = value.get_if<bool>()) return nb::bool_(*flag);
  if (const auto* number = value.get_if<std::int64_t>()) return nb::int_(*number);
  if (const auto* number = value.get_if<double>()) return nb::float_(*number);
  if (const auto* bytes = value.get_if<Bytes>())
    return nb::bytes(bytes->data.data(), bytes->data.size());
  if (const auto* number = value.get_if<BigInt>())
    return nb::int_(0).attr("from_bytes")(to_wire(Bytes{number->data}), "little",
                                          nb::arg("signed") = true);
  if (const auto* list = value.get_if<List>()) return sequence_of("list", *list);
  if (const auto* tuple = value.get_if<Tuple>()) return sequence_of("tuple", *tuple);
  if (const auto* own = value.get_if<PerRank>()) return per_rank_to_wire(own->value());
  if (const auto* dict = value.get_if<Dict>())
    return nb::make_tuple("dict", static_cast<int>(dict->kind()), pairs_of(*dict),
                          pairs_of(dict->attributes()));
  if (const auto* object = value.get_if<Object>())
    return nb::make_tuple("object", static_cast<int>(object->kind), object->module, object->name,
                          pairs_of(object->parts));
  return nb::cast(Handle{value});
}

}  // namespace shardwright::python
