#include "runtime/state/target/pickled_arrays.h"

#include <map>
#include <optional>

#include "shard/tree.h"

namespace shardwright {
namespace {

struct PickledArray {
  DType dtype;
  Shape shape;
  bool is_column_major;
  const std::string* bytes;
};

const Tuple* tuple_part(const Object& object, const char* part, std::size_t least_size) {
  const Value* found = object.parts.find(part);
  const auto* tuple = found != nullptr ? found->get_if<Tuple>() : nullptr;
  return tuple != nullptr && tuple->size() >= least_size ? tuple : nullptr;
}

std::optional<DType> pickled_dtype(const Value& value) {
  static const std::map<std::string, std::string_view> names{
      {"b1", "bool"},      {"i1", "int8"},       {"i2", "int16"},   {"i4", "int32"},
      {"i8", "int64"},     {"u1", "uint8"},      {"u2", "uint16"},  {"u4", "uint32"},
      {"u8", "uint64"},    {"f2", "float16"},    {"f4", "float32"}, {"f8", "float64"},
      {"c8", "complex64"}, {"c16", "complex128"}};
  const auto* object = value.get_if<Object>();
  if (object == nullptr || object->module != "numpy" || object->name != "dtype") return {};
  const Tuple* args = tuple_part(*object, "args", 1);
  const Tuple* state = tuple_part(*object, "state", 2);
  if (args == nullptr || state == nullptr || !(*args)[0].is<std::string>()) return {};
  const bool is_little_endian = (*state)[1] == Value("<") || (*state)[1] == Value("|");
  const auto name = names.find((*args)[0].as<std::string>());
  if (!is_little_endian || name == names.end()) return {};
  return parse_dtype(name->second);
}

std::optional<PickledArray> parse_pickled_array(const Value& value) {
  const auto* object = value.get_if<Object>();
  if (object == nullptr || object->name != "_reconstruct" ||
      (object->module != "numpy._core.multiarray" && object->module != "numpy.core.multiarray")) {
    return {};
  }
  // A version, the shape, the dtype, whether the order is Fortran's, and the elements.
  const Tuple* state = tuple_part(*object, "state", 5);
  if (state == nullptr || !(*state)[1].is<Tuple>() || !(*state)[4].is<Bytes>()) return {};
  const std::optional<DType> dtype = pickled_dtype((*state)[2]);
  if (!dtype) return {};
  Shape shape;
  std::int64_t size = size_of(*dtype);
  for (const Value& extent : (*state)[1].as<Tuple>()) {
    const auto* number = extent.get_if<std::int64_t>();
    if (number == nullptr || *number < 0 || __builtin_mul_overflow(size, *number, &size)) return {};
    shape.push_back(*number);
  }
  const std::string& bytes = (*state)[4].as<Bytes>().data;
  if (size != std::ssize(bytes)) return {};
  return PickledArray{*dtype, shape, size > 0 && (*state)[3] == Value(true), &bytes};
}

}  // namespace

bool holds_pickled_array(const Value& value) {
  return any_node(value, [](const Value& node) { return parse_pickled_array(node).has_value(); });
}

EntryPtr entry_of_pickled_array(const Value& value) {
  const std::optional<PickledArray> array = parse_pickled_array(value);
  if (!array) return nullptr;
  Strides strides;
  if (array->is_column_major) {
    std::int64_t step = 1;
    for (const std::int64_t extent : array->shape) {
      strides.push_back(step);
      step *= extent;
    }
  }
  const auto bytes = std::make_shared<std::string>(*array->bytes);
  return make_memory_entry(
      Tensor::from_blob(bytes->data(), array->shape, array->dtype, strides, bytes));
}

}  // namespace shardwright
