#include "formats/torch/tensor_record.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <utility>

#include "formats/common/malformed.h"
#include "shard/geometry.h"
#include "shard/limits.h"

namespace shardwright::torch_save {
namespace {

using pickle::Global;
using pickle::Graph;
using pickle::Kind;
using pickle::Ref;

// A parameter around a subclass around a device copy is as deep as real tensors go.
constexpr int kMaxWrappers = 8;
// A subclass's attributes may lead anywhere in the graph, also in circles.
constexpr int kMostSettings = 256;

struct StorageClass {
  std::string_view name;
  DType dtype;
};

constexpr std::array<StorageClass, 19> kStorageClasses{{
    {"FloatStorage", DType::float32},
    {"BFloat16Storage", DType::bfloat16},
    {"HalfStorage", DType::float16},
    {"DoubleStorage", DType::float64},
    {"LongStorage", DType::int64},
    {"IntStorage", DType::int32},
    {"ShortStorage", DType::int16},
    {"CharStorage", DType::int8},
    {"ByteStorage", DType::uint8},
    {"BoolStorage", DType::boolean},
    {"ComplexFloatStorage", DType::complex64},
    {"ComplexDoubleStorage", DType::complex128},
    {"UntypedStorage", DType::uint8},
    {"_UntypedStorage", DType::uint8},
    {"QInt8Storage", DType::int8},
    {"QUInt8Storage", DType::uint8},
    {"QInt32Storage", DType::int32},
    {"QUInt4x2Storage", DType::bits4x2},
    {"QUInt2x4Storage", DType::bits2x4},
}};

std::int64_t parse_index(const Graph& graph, Ref ref, std::string_view what) {
  const auto value = graph.integer(ref);
  if (!value || *value < 0) fail<Malformed>("corrupt: {} is negative or no integer", what);
  return *value;
}

std::int64_t parse_size(const Graph& graph, Ref count, DType dtype) {
  std::int64_t size = parse_index(graph, count, "a storage's size");
  if (__builtin_mul_overflow(size, size_of(dtype), &size)) {
    fail<Malformed>("corrupt: a storage's size overflows");
  }
  return size;
}

std::string describe(Global type) {
  return printable(fmt::format("{:.100}.{:.100}", type.module, type.name));
}

class TensorParser {
 public:
  TensorParser(const Graph& graph, const KeyedTensors& keyed) : graph_(graph), keyed_(keyed) {}

  std::optional<TensorRecord> parse(Ref ref, int depth) const {
    if (graph_.kind(ref) == Kind::persistent) {
      if (!keyed_.empty()) return by_key(graph_.persistent_id(ref));
      TensorRecord whole = in_storage(ref);
      whole.shape = {whole.storage.view_size / size_of(whole.dtype)};
      whole.strides = {1};
      return whole;
    }
    return construct(graph_.parts(ref), depth);
  }

 private:
  TensorRecord inner(Ref ref, int depth) const {
    auto tensor = parse(ref, depth + 1);
    if (!tensor) fail<Malformed>("corrupt: a parameter or tensor holds no tensor");
    return *std::move(tensor);
  }

  TensorRecord by_key(Ref id) const {
    const std::string_view digits = graph_.text(id).substr(0, 20);
    std::int64_t key = graph_.integer(id).value_or(-1);
    std::from_chars(digits.data(), digits.data() + digits.size(), key);
    const auto found = keyed_.find(key);
    if (found == keyed_.end()) fail<Malformed>("corrupt: the tensor or storage {} is missing", key);
    return found->second;
  }

  TensorRecord in_storage(Ref storage) const {
    TensorRecord tensor;
    tensor.storage = parse_storage_id(graph_, graph_.persistent_id(storage));
    tensor.dtype = tensor.storage.dtype;
    tensor.unreadable = tensor.storage.unreadable;
    return tensor;
  }

  void set_dtype(TensorRecord& tensor, Ref dtype) const {
    if (const auto known = parse_torch_dtype(graph_, dtype)) {
      tensor.dtype = *known;
    } else if (tensor.unreadable.empty()) {
      tensor.unreadable = "a tensor of the unknown dtype " + describe(graph_.global(dtype));
    }
  }

  TensorRecord without_data(std::string what, Ref dtype, Ref shape) const {
    TensorRecord tensor{.shape = parse_indices(graph_, shape, "a tensor's shape"),
                        .unreadable = std::move(what)};
    set_dtype(tensor, dtype);
    return tensor;
  }

  // Arguments: storage, offset, size, stride, requires_grad, hooks, [dtype,] [flags].
  TensorRecord strided(Ref args, bool has_dtype) const {
    const Ref storage = graph_.item(args, 0);
    TensorRecord tensor;
    if (graph_.type_of(storage) == Global{"torch.storage", "_load_from_bytes"}) {
      tensor.unreadable = "a tensor that was pickled without torch.save";
    } else {
      tensor = in_storage(storage);
    }
    tensor.offset = parse_index(graph_, graph_.item(args, 1), "a tensor's offset");
    tensor.shape = parse_indices(graph_, graph_.item(args, 2), "a tensor's shape");
    tensor.strides = parse_indices(graph_, graph_.item(args, 3), "a tensor's stride");
    if (has_dtype) set_dtype(tensor, graph_.item(args, 6));
    const std::span<const Ref> flags = graph_.items(graph_.item(args, has_dtype ? 7 : 6));
    for (std::size_t i = 0; i + 1 < flags.size() && tensor.unreadable.empty(); i += 2) {
      const std::string_view flag = graph_.text(flags[i]);
      if (flags.size() > 4 || (flag != "conj" && flag != "neg")) {
        tensor.unreadable = "a tensor with flags other than conj and neg";
      } else if (flag == "conj") {
        // PyTorch looks at which flags are present, not at their values.
        tensor.ops.conjugate = is_complex(tensor.dtype);
      } else {
        tensor.ops.negate = true;
      }
    }
    return tensor;
  }

  TensorRecord parameter(Ref data, Ref requires_grad, int depth) const {
    TensorRecord tensor = inner(data, depth);
    tensor.role = requires_grad == pickle::kFalse ? Role::frozen_parameter : Role::parameter;
    return tensor;
  }

  // Whether a value is made of flags, texts, dtypes and the like. A number may be a scale.
  bool is_setting(Ref ref, int& steps_left) const {
    if (--steps_left < 0) return false;
    const auto all_are = [&](std::span<const Ref> refs) {
      return std::ranges::all_of(refs, [&](Ref one) { return is_setting(one, steps_left); });
    };
    switch (graph_.kind(ref)) {
      case Kind::absent:
      case Kind::none:
      case Kind::boolean:
      case Kind::text:
      case Kind::global:
        return true;
      case Kind::tuple:
      case Kind::list:
      case Kind::dict:
        return all_are(graph_.items(ref));
      case Kind::call:
      case Kind::instance: {
        const pickle::Parts parts = graph_.parts(ref);
        return all_are(
            std::array{parts.args, parts.state, parts.kwargs, parts.items, parts.entries});
      }
      default:
        return false;
    }
  }

  // The elements of a subclass that has one tensor of its own dtype and shape among `attributes`,
  // and otherwise only settings, as a weight in float8 training has.
  std::optional<TensorRecord> unwrap(const TensorRecord& wrapper, Ref attributes, int depth) const {
    if (graph_.kind(attributes) != Kind::dict) return std::nullopt;
    const std::span<const Ref> items = graph_.items(attributes);
    Ref only = pickle::kAbsent;
    int steps_left = kMostSettings;
    for (std::size_t i = 1; i < items.size(); i += 2) {
      if (only == pickle::kAbsent && graph_.type_of(items[i]).name.starts_with("_rebuild_")) {
        only = items[i];
      } else if (!is_setting(items[i], steps_left)) {
        return std::nullopt;
      }
    }
    auto elements = parse(only, depth + 1);
    if (!elements || !elements->unreadable.empty() || elements->cast ||
        elements->dtype != wrapper.dtype || elements->shape != wrapper.shape) {
      return std::nullopt;
    }
    const bool is_parameter = graph_.find(attributes, "_is_param") == pickle::kTrue;
    elements->role = is_parameter ? Role::parameter : Role::plain;
    elements->is_unwrapped = true;
    return elements;
  }

  std::optional<TensorRecord> construct(const pickle::Parts& call, int depth) const {
    const Global type = graph_.global(call.callable);
    if (!type.module.starts_with("torch.")) return std::nullopt;
    if (depth > kMaxWrappers) fail<Malformed>("corrupt: a tensor is wrapped too many times");
    const auto arg = [&](std::size_t index) { return graph_.item(call.args, index); };
    if (type.module == "torch._utils" && type.name.starts_with("_rebuild_")) {
      return rebuild(type, call.args, depth);
    }
    if (type.module == "torch._tensor" || type.module == "torch.tensor") {
      if (!type.name.starts_with("_rebuild_from_type")) return std::nullopt;
      // As PyTorch 2.4 saves a jagged tensor: by calling its class.
      if (graph_.global(arg(0)).name == "NestedTensor")
        return TensorRecord{.unreadable = "a nested tensor"};
      auto tensor = construct({arg(0), arg(2)}, depth + 1);
      if (!tensor) fail<Malformed>("corrupt: a tensor subclass holds no tensor");
      if (graph_.global(arg(0)).name == "_rebuild_wrapper_subclass") {
        if (auto elements = unwrap(*tensor, arg(3), depth)) return elements;
      }
      return tensor;
    }
    // Before PyTorch 0.4.1 the state is (requires_grad, volatile, hooks), or five items led by
    // data.
    if (type == Global{"torch.nn.parameter", "Parameter"} ||
        type == Global{"torch.autograd.variable", "Variable"}) {
      const auto state = graph_.items(call.state);
      TensorRecord tensor = state.size() == 5   ? parameter(state[0], state[3], depth)
                            : state.size() == 3 ? parameter(arg(0), state[0], depth)
                                                : parameter(arg(0), arg(1), depth);
      if (type.name == "Variable") tensor.role = Role::plain;
      return tensor;
    }
    if (type == Global{"torch.nested._internal.nested_tensor", "_rebuild_njt"}) {
      return TensorRecord{.unreadable = "a nested tensor"};
    }
    return std::nullopt;
  }

  TensorRecord rebuild(Global function, Ref args, int depth) const {
    const std::string_view what = function.name.substr(std::string_view("_rebuild_").size());
    const auto arg = [&](std::size_t index) { return graph_.item(args, index); };
    if (what == "tensor_v2" || what == "tensor" || what == "qtensor") return strided(args, false);
    if (what == "tensor_v3") return strided(args, true);
    if (what == "parameter" || what == "parameter_with_state") {
      return parameter(arg(0), arg(1), depth);
    }
    if (what == "device_tensor_from_cpu_tensor") {
      TensorRecord tensor = inner(arg(0), depth);
      const DType stored = tensor.dtype;
      set_dtype(tensor, arg(1));
      if (tensor.dtype != stored) tensor.cast = std::exchange(tensor.dtype, stored);
      return tensor;
    }
    if (what == "device_tensor_from_numpy" || what == "xla_tensor") {
      const Ref shape = graph_.item(graph_.parts(arg(0)).state, 1);
      return without_data("a device tensor stored as a NumPy array", arg(1),
                          shape != pickle::kAbsent ? shape : pickle::kEmptyTuple);
    }
    if (what == "meta_tensor_no_storage") {
      return without_data("a meta tensor, which has no data", arg(0), arg(1));
    }
    if (what == "wrapper_subclass") {
      return without_data("a tensor of the subclass " + describe(graph_.global(arg(0))), arg(1),
                          arg(2));
    }
    if (what == "sparse_tensor" || what == "sparse_csr_tensor") {
      // (indices, values, size, ...), with two index tensors in the compressed layouts.
      const std::size_t values = parse(graph_.item(arg(1), 2), depth + 1) ? 2 : 1;
      return {.dtype = inner(graph_.item(arg(1), values), depth).dtype,
              .shape = parse_indices(graph_, graph_.item(arg(1), values + 1), "a tensor's shape"),
              .unreadable = "a sparse tensor"};
    }
    if (what == "nested_tensor") {
      TensorRecord buffer = inner(arg(0), depth);
      buffer.unreadable = "a nested tensor";
      return buffer;
    }
    return {.unreadable = "a tensor made by the unknown function " + describe(function)};
  }

  const Graph& graph_;
  const KeyedTensors& keyed_;
};

}  // namespace

std::span<const Ref> index_items(const Graph& graph, Ref ref) {
  if (graph.type_of(ref) == Global{"torch", "Size"}) ref = graph.item(graph.parts(ref).args, 0);
  if (graph.kind(ref) != Kind::tuple && graph.kind(ref) != Kind::list) {
    fail<Malformed>("corrupt: a shape, stride or offset is no tuple");
  }
  const std::span<const Ref> items = graph.items(ref);
  if (items.size() > limits::kDimensions) {
    fail<Malformed>("a tensor has {} dimensions; the limit is {}", items.size(),
                    limits::kDimensions);
  }
  return items;
}

Shape parse_indices(const Graph& graph, Ref ref, std::string_view what) {
  const std::span<const Ref> items = index_items(graph, ref);
  Shape indices(items.size());
  for (std::size_t d = 0; d < items.size(); ++d) indices[d] = parse_index(graph, items[d], what);
  return indices;
}

std::string_view typed_storage_name(DType dtype) {
  for (const StorageClass& known : kStorageClasses) {
    if (known.dtype == dtype && !known.name.starts_with('Q')) return known.name;
  }
  return {};
}

std::optional<DType> parse_torch_dtype(const Graph& graph, Ref ref) {
  const Global dtype = graph.global(ref);
  return dtype.module == "torch" ? parse_dtype(dtype.name) : std::nullopt;
}

StorageId parse_storage_class(const Graph& graph, Ref ref) {
  const Global type = graph.global(ref);
  const auto* known =
      std::find_if(kStorageClasses.begin(), kStorageClasses.end(),
                   [&](const StorageClass& candidate) { return candidate.name == type.name; });
  if (known == kStorageClasses.end()) {
    fail<Malformed>("the storage class {} is unknown", describe(type));
  }
  return {.dtype = known->dtype,
          .unreadable = type.name.starts_with('Q') ? "a quantised tensor" : ""};
}

// ("storage", class, key, location, count[, view])
StorageId parse_storage_id(const Graph& graph, Ref id) {
  if (graph.kind(id) == Kind::text) {
    fail<Malformed>("was saved with pickle protocol 0, whose tensors PyTorch cannot load either");
  }
  if (graph.text(graph.item(id, 0)) != "storage" || graph.kind(graph.item(id, 2)) != Kind::text) {
    fail<Malformed>("corrupt: a tensor does not refer to a storage");
  }
  StorageId storage = parse_storage_class(graph, graph.item(id, 1));
  storage.key = graph.text(graph.item(id, 2));
  if (storage.key.size() > 255) fail<Malformed>("corrupt: a storage's key is too long");
  storage.size = storage.view_size = parse_size(graph, graph.item(id, 4), storage.dtype);
  if (const Ref view = graph.item(id, 5); view != pickle::kAbsent && view != pickle::kNone) {
    storage.view_offset = parse_size(graph, graph.item(view, 1), storage.dtype);
    storage.view_size = parse_size(graph, graph.item(view, 2), storage.dtype);
    if (storage.view_size > storage.size - storage.view_offset) {
      fail<Malformed>("corrupt: a view reaches outside the storage {}", quote(storage.key));
    }
  }
  if (graph.text(graph.item(id, 3)) == "meta")
    storage.unreadable = "a meta tensor, which has no data";
  return storage;
}

std::optional<TensorRecord> parse_tensor(const Graph& graph, Ref ref, const KeyedTensors& keyed) {
  auto tensor = TensorParser(graph, keyed).parse(ref, 0);
  if (tensor && !(checked_nbytes(tensor->shape, tensor->dtype) &&
                  (!tensor->cast || checked_nbytes(tensor->shape, *tensor->cast)))) {
    fail<Malformed>("corrupt: the shape {} is too large", to_string(tensor->shape));
  }
  return tensor;
}

StoredView locate(const TensorRecord& tensor, const StoredRange& storage) {
  const StorageId& id = tensor.storage;
  if (storage.size != id.size) {
    fail<Malformed>("corrupt: the storage {} has {} bytes, but {} are expected", quote(id.key),
                    storage.size, id.size);
  }
  if (tensor.strides.size() != tensor.shape.size()) {
    fail<Malformed>("corrupt: a tensor has the shape {} but the strides {}",
                    to_string(tensor.shape), to_string(tensor.strides));
  }
  const std::int64_t element = size_of(tensor.dtype);
  StoredView view{
      .source = Source{}, .offset = storage.offset, .strides = Strides(tensor.shape.size(), 0)};
  if (numel(tensor.shape) == 0) return view;

  std::int64_t last = tensor.offset;
  bool overflows = false;
  for (std::size_t d = 0; d < tensor.shape.size(); ++d) {
    std::int64_t reach = 0;
    overflows |= __builtin_mul_overflow(tensor.shape[d] - 1, tensor.strides[d], &reach);
    overflows |= __builtin_add_overflow(last, reach, &last);
  }
  if (overflows || last >= id.view_size / element) {
    fail<Malformed>(
        "corrupt: a tensor of shape {}, strides {} and offset {} reaches outside its storage of {} "
        "elements",
        to_string(tensor.shape), to_string(tensor.strides), tensor.offset, id.view_size / element);
  }
  view.offset += id.view_offset + tensor.offset * element;
  for (std::size_t d = 0; d < tensor.shape.size(); ++d) {
    // The stride of a single index is arbitrary; left at zero, it cannot hide a tie.
    if (tensor.shape[d] > 1) view.strides[d] = tensor.strides[d] * element;
  }
  view.source.checksum = storage.checksum;
  view.ops = tensor.ops;
  view.ops.byte_swap = storage.big_endian && element > 1;
  return view;
}

}  // namespace shardwright::torch_save
