#include "formats/hdf5/values.h"

#include <simdjson.h>

#include <algorithm>
#include <array>

#include "shard/fail.h"

namespace shardwright::hdf5 {
namespace {

constexpr std::int64_t kBaseBudget = std::int64_t{64} << 20;

Value text_value(std::string_view text) {
  if (simdjson::validate_utf8(text.data(), text.size())) return std::string(text);
  return Bytes{std::string(text)};
}

struct ElementReader {
  const Session& session;
  const ReadElements& read;
  Budget& budget;
  TextHeap& heap;
  std::int64_t count;

  template <class Stored, class Result = Stored>
  List numbers(hid_t memory_type) const {
    std::vector<Stored> stored(count);
    session.check(read(memory_type, stored.data()));
    List values;
    for (const Stored number : stored) values.emplace_back(static_cast<Result>(number));
    return values;
  }

  List variable_texts() const {
    const std::size_t size = heap.reference_size();
    std::string references(count * size, '\0');
    session.check(read(heap.reference_type(), references.data()));
    List values;
    for (std::int64_t i = 0; i < count; ++i) {
      const std::string_view text =
          heap.resolve(std::string_view(references).substr(i * size, size));
      budget.spend(1, std::ssize(text));
      values.push_back(text_value(text));
    }
    return values;
  }

  List fixed_texts(hid_t type) const {
    const std::size_t size = session.check_size(H5Tget_size(type));
    budget.spend(count, static_cast<std::int64_t>(size));
    std::string stored(count * size, '\0');
    session.check(read(type, stored.data()));
    const H5T_str_t padding = session.check(H5Tget_strpad(type));
    List values;
    for (std::int64_t i = 0; i < count; ++i) {
      const std::string_view text = std::string_view(stored).substr(i * size, size);
      const char pad = padding == H5T_STR_SPACEPAD ? ' ' : '\0';
      values.push_back(text_value(text.substr(
          0, padding == H5T_STR_NULLTERM ? text.find(pad) : text.find_last_not_of(pad) + 1)));
    }
    return values;
  }

  // HDF5 trusts a type's bit positions when it converts, so only well-known types are converted.
  bool is_one_of(hid_t type, std::initializer_list<DType> dtypes) const {
    const H5T_order_t order = H5Tget_order(type) == H5T_ORDER_BE ? H5T_ORDER_BE : H5T_ORDER_LE;
    return std::any_of(dtypes.begin(), dtypes.end(), [&](DType dtype) {
      const Id known = make_type(session, dtype, order);
      return session.check(H5Tequal(type, known)) > 0;
    });
  }

  std::optional<List> elements(hid_t type) const {
    if (session.check(H5Tget_class(type)) == H5T_STRING) {
      return session.check(H5Tis_variable_str(type)) > 0 ? variable_texts() : fixed_texts(type);
    }
    if (is_one_of(type, {DType::float64, DType::float32, DType::float16, DType::bfloat16})) {
      return numbers<double>(H5T_NATIVE_DOUBLE);
    }
    if (is_one_of(type, {DType::int64, DType::int32, DType::int16, DType::int8})) {
      return numbers<std::int64_t>(H5T_NATIVE_INT64);
    }
    if (is_one_of(type, {DType::uint64, DType::uint32, DType::uint16, DType::uint8})) {
      return numbers<std::uint64_t>(H5T_NATIVE_UINT64);
    }
    if (is_one_of(type, {DType::boolean})) return numbers<std::uint8_t, bool>(type);
    return std::nullopt;
  }
};

Value nest(std::span<const std::int64_t> shape, List::iterator& next) {
  if (shape.empty()) return std::move(*next++);
  List rows;
  for (std::int64_t i = 0; i < shape[0]; ++i) rows.push_back(nest(shape.subspan(1), next));
  return rows;
}

}  // namespace

Budget::Budget(const File& file)
    : path_(file.path()), limit_(kBaseBudget + std::min(file.size(), 15 * kBaseBudget)) {}

bool Budget::allows(std::int64_t count, std::int64_t size) const {
  return count >= 0 && size >= 0 && (size == 0 || count <= (limit_ - spent_) / size);
}

void Budget::spend(std::int64_t count, std::int64_t size) {
  if (!allows(count, size)) {
    fail<FormatError>("{}: its links, attributes and text would take over {} MiB of memory",
                      printable(path_), limit_ >> 20);
  }
  spent_ += count * size;
}

std::optional<Shape> shape_of(const Session& session, hid_t space) {
  if (session.check(H5Sget_simple_extent_type(space)) == H5S_NULL) return std::nullopt;
  std::vector<hsize_t> sizes(session.check(H5Sget_simple_extent_ndims(space)));
  session.check(H5Sget_simple_extent_dims(space, sizes.data(), nullptr));
  return Shape(sizes.begin(), sizes.end());
}

std::string_view class_name(hid_t type) {
  // In the order of H5T_class_t.
  constexpr std::array<std::string_view, 11> kNames{"integer",  "float",  "time",     "string",
                                                    "bitfield", "opaque", "compound", "reference",
                                                    "enum",     "vlen",   "array"};
  const auto number = static_cast<std::size_t>(H5Tget_class(type));
  return number < kNames.size() ? kNames[number] : "unknown";
}

Value ValueReader::read_value(hid_t type, hid_t space, const ReadElements& read) {
  const std::optional<Shape> shape = shape_of(session, space);
  if (!shape) return {};
  // Every level of lists counts: [n, 0] has no elements, but n nodes.
  std::int64_t count = 1;
  for (const std::int64_t size : *shape) {
    if (__builtin_mul_overflow(count, size, &count)) count = -1;
    budget.spend(count, sizeof(Value));
  }
  std::optional<List> elements = List{};
  if (count > 0) elements = ElementReader{session, read, budget, heap, count}.elements(type);
  if (!elements) return Object{.module = "hdf5", .name = std::string(class_name(type))};
  auto next = elements->begin();
  return nest(*shape, next);
}

Dict ValueReader::read_attributes(hid_t object) {
  std::vector<std::string> names;
  const auto collect = [](hid_t, const char* name, const H5A_info_t*, void* list) -> herr_t {
    static_cast<std::vector<std::string>*>(list)->emplace_back(name);
    return 0;
  };
  session.check(H5Aiterate2(object, H5_INDEX_NAME, H5_ITER_INC, nullptr, collect, &names));
  Dict attributes;
  for (const std::string& name : names) {
    budget.spend(1, Budget::kNodeCost + std::ssize(name));
    const Id attribute = session.own(H5Aopen(object, name.c_str(), H5P_DEFAULT));
    const Id type = session.own(H5Aget_type(attribute));
    const Id space = session.own(H5Aget_space(attribute));
    const auto read = [&](hid_t as, void* buffer) { return H5Aread(attribute, as, buffer); };
    attributes[name] = read_value(type, space, read);
  }
  return attributes;
}

}  // namespace shardwright::hdf5
