#include "formats/safetensors/header.h"

#include <fmt/ranges.h>
#include <simdjson.h>

#include <algorithm>
#include <array>

#include "formats/safetensors/tree_entry.h"
#include "shard/binary.h"
#include "shard/fail.h"
#include "shard/geometry.h"
#include "shard/hash_index.h"

namespace shardwright::safetensors {
namespace {

namespace dom = simdjson::dom;

constexpr std::int64_t kLengthSize = 8;

struct TypeName {
  std::string_view name;
  DType dtype;
  int packed_bits = 0;  // Set where shapes count parts of a byte.
};

// The F6 types have no dtype; they come last, so that uint8 is written as U8.
constexpr std::array<TypeName, 22> kTypeNames{{
    {"F32", DType::float32},
    {"BF16", DType::bfloat16},
    {"F16", DType::float16},
    {"F64", DType::float64},
    {"BOOL", DType::boolean},
    {"U8", DType::uint8},
    {"I8", DType::int8},
    {"U16", DType::uint16},
    {"I16", DType::int16},
    {"U32", DType::uint32},
    {"I32", DType::int32},
    {"U64", DType::uint64},
    {"I64", DType::int64},
    {"C64", DType::complex64},
    {"F8_E4M3", DType::float8_e4m3fn},
    {"F8_E4M3FNUZ", DType::float8_e4m3fnuz},
    {"F8_E5M2", DType::float8_e5m2},
    {"F8_E5M2FNUZ", DType::float8_e5m2fnuz},
    {"F8_E8M0", DType::float8_e8m0fnu},
    {"F4", DType::float4_e2m1fn_x2, 4},
    {"F6_E2M3", DType::uint8, 6},
    {"F6_E3M2", DType::uint8, 6},
}};

class HeaderReader {
 public:
  explicit HeaderReader(const File& file) : file_(file) {}

  Header read() const {
    const auto length =
        BinaryReader(file_.read_string(0, kLengthSize), file_.path()).fixed<std::uint64_t>();
    if (length > kMaxHeaderSize) {
      corrupt(fmt::format("it claims {} bytes, and the limit is {}", length, kMaxHeaderSize));
    }
    Header header;
    header.data_offset = kLengthSize + static_cast<std::int64_t>(length);
    dom::parser parser;
    dom::object root;
    const std::string json = file_.read_string(kLengthSize, header.data_offset - kLengthSize);
    if (const auto error = parser.parse(json).get(root)) corrupt(simdjson::error_message(error));

    NameIndex names(root.size());
    header.tensors.reserve(root.size());
    for (const dom::key_value_pair item : root) {
      if (!names.add(item.key).second) corrupt(fmt::format("it has {} twice", quote(item.key)));
      if (item.key == kMetadataKey) {
        header.metadata = read_metadata(item.value);
      } else {
        header.tensors.push_back(read_tensor(item.key, item.value));
      }
    }
    check_tiling(header);
    return header;
  }

 private:
  [[noreturn]] void corrupt(std::string_view cause) const {
    fail<FormatError>("{}: corrupt safetensors header: {}", printable(file_.path()), cause);
  }
  [[noreturn]] void corrupt(std::string_view tensor, std::string_view cause) const {
    corrupt(fmt::format("tensor {} {}", quote(tensor), cause));
  }

  std::map<std::string, std::string> read_metadata(dom::element value) const {
    std::map<std::string, std::string> metadata;
    if (value.is_null()) return metadata;
    dom::object items;
    if (value.get(items) != simdjson::SUCCESS) corrupt("__metadata__ is not an object");
    for (const dom::key_value_pair item : items) {
      std::string_view text;
      if (item.value.get(text) != simdjson::SUCCESS) {
        corrupt(fmt::format("the metadata {} is not a string", quote(item.key)));
      }
      metadata[std::string(item.key)] = text;
    }
    return metadata;
  }

  Shape read_sizes(std::string_view name, dom::element tensor, std::string_view field) const {
    dom::array items;
    if (tensor[field].get(items) != simdjson::SUCCESS) {
      corrupt(name, fmt::format("has no list {}", quote(field)));
    }
    Shape sizes;
    sizes.reserve(items.size());
    for (const dom::element item : items) {
      if (item.get(sizes.emplace_back()) != simdjson::SUCCESS || sizes.back() < 0) {
        corrupt(name, fmt::format("has something other than a size in {}", quote(field)));
      }
    }
    return sizes;
  }

  const TypeName& read_type(std::string_view name, dom::element tensor) const {
    std::string_view text;
    if (tensor["dtype"].get(text) != simdjson::SUCCESS) corrupt(name, "has no dtype");
    for (const TypeName& type : kTypeNames) {
      if (type.name == text) return type;
    }
    corrupt(name, "has the unknown dtype " + quote(text));
  }

  TensorRecord read_tensor(std::string_view name, dom::element tensor) const {
    const TypeName& type = read_type(name, tensor);
    const Shape range = read_sizes(name, tensor, "data_offsets");
    if (range.size() != 2) corrupt(name, "needs exactly two data_offsets");
    TensorRecord record{std::string(name), type.dtype, read_sizes(name, tensor, "shape"), range[0],
                        range[1]};
    auto size = checked_nbytes(record.shape, record.dtype);
    if (!size) corrupt(name, "has a shape that is too large");
    if (type.packed_bits != 0) {
      const std::int64_t odd_bits = *size % 8 * type.packed_bits;
      if (odd_bits % 8 != 0) corrupt(name, "does not end at a whole byte");
      size = *size / 8 * type.packed_bits + odd_bits / 8;
      if (type.packed_bits == 4 && record.shape.back() % 2 == 0) {
        record.shape.back() /= 2;
      } else {
        record.defect =
            fmt::format("{}: tensor {} is {} of shape {}, which PyTorch cannot hold",
                        printable(file_.path()), quote(name), type.name, to_string(record.shape));
      }
    }
    if (record.end - record.begin != *size) {
      corrupt(name, fmt::format("needs {} bytes as {} {}, but its data_offsets are {}", *size,
                                type.name, to_string(record.shape), to_string(range)));
    }
    return record;
  }

  void check_tiling(const Header& header) const {
    std::vector<const TensorRecord*> in_order;
    in_order.reserve(header.tensors.size());
    for (const TensorRecord& record : header.tensors) in_order.push_back(&record);
    const auto range_of = [](const TensorRecord* one) { return std::pair(one->begin, one->end); };
    if (!std::ranges::is_sorted(in_order, {}, range_of)) std::ranges::sort(in_order, {}, range_of);
    std::int64_t end = 0;
    for (const TensorRecord* record : in_order) {
      if (record->begin != end) {
        corrupt(record->name,
                fmt::format("starts at {}, but the data before it ends at {}", record->begin, end));
      }
      end = record->end;
    }
    file_.require_range(header.data_offset, end);
    if (const std::int64_t extra = file_.size() - header.data_offset - end; extra != 0) {
      corrupt(fmt::format("{} bytes follow the last tensor", extra));
    }
  }

  const File& file_;
};

std::string encode_tensor(const TensorRecord& record, const std::string& path) {
  const auto refuse = [&](std::string_view cause) {
    fail<FormatError>("{}: safetensors cannot hold tensor {}: {}", printable(path),
                      quote(record.name), cause);
  };
  const auto* type = std::find_if(kTypeNames.begin(), kTypeNames.end(), [&](const TypeName& known) {
    return known.dtype == record.dtype;
  });
  if (type == kTypeNames.end()) refuse(fmt::format("it has no dtype {}", to_string(record.dtype)));
  if (record.name == kMetadataKey) refuse("the name is reserved");
  Shape shape = record.shape;
  if (type->packed_bits != 0) {
    if (shape.empty()) refuse("a float4 pair needs at least one dimension");
    if (__builtin_mul_overflow(shape.back(), 2, &shape.back())) refuse("its shape is too large");
  }
  return fmt::format(R"({}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                     json_string(record.name, path), type->name, fmt::join(shape, ","),
                     record.begin, record.end);
}

}  // namespace

std::string json_string(std::string_view text, const std::string& path) {
  if (!simdjson::validate_utf8(text.data(), text.size())) {
    fail<FormatError>("{}: safetensors cannot hold {}, which is not UTF-8", printable(path),
                      quote(text));
  }
  std::string json = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\' || static_cast<unsigned char>(c) < ' ') {
      json += fmt::format("\\u{:04x}", static_cast<int>(c));
    } else {
      json += c;
    }
  }
  return json + '"';
}

Header read_header(const File& file) { return HeaderReader(file).read(); }

ByteChain encode_header(const Header& header, const ByteChain& tree_entry,
                        const std::string& path) {
  ByteChain json(fmt::format(R"({{"{}":{{)", kMetadataKey));
  const auto add_key = [&](std::string_view key) {
    json.append((json.tail().ends_with('{') ? "" : ",") + json_string(key, path) + ':');
  };
  for (const auto& [key, text] : header.metadata) {
    add_key(key);
    json.append(json_string(text, path));
  }
  if (!tree_entry.empty()) {
    add_key(kTreeKey);
    json.append("\"");
    json.append(tree_entry);  // Base64 needs no escapes.
    json.append("\"");
  }
  json.append("}");
  for (const TensorRecord& record : header.tensors) json.append(',' + encode_tensor(record, path));
  json.append("}");
  json.append(std::string((kLengthSize - json.size() % kLengthSize) % kLengthSize, ' '));
  if (json.size() > kMaxHeaderSize) {
    fail<FormatError>(
        "{}: the names and plain values need a header of {} bytes, and safetensors allows {}",
        printable(path), json.size(), kMaxHeaderSize);
  }
  ByteChain all(encode_fixed(json.size()));
  all.append(json);
  return all;
}

std::map<std::string, Shape> take_saved_offsets(Header& header, const std::string& path) {
  const auto require = [&](bool holds) {
    if (!holds)
      fail<FormatError>("{}: its metadata has no valid {}", printable(path), kShardingKey);
  };
  const auto entry = header.metadata.extract(std::string(kShardingKey));
  dom::parser parser;
  dom::object root;
  require(entry && parser.parse(entry.mapped()).get(root) == simdjson::SUCCESS);
  std::map<std::string, Shape> offsets;
  for (const dom::key_value_pair item : root) {
    dom::array numbers;
    require(item.value["saved_offsets"].get(numbers) == simdjson::SUCCESS);
    Shape& offset = offsets[std::string(item.key)];
    for (const dom::element number : numbers) {
      require(number.get(offset.emplace_back()) == simdjson::SUCCESS && offset.back() >= 0);
    }
  }
  return offsets;
}

}  // namespace shardwright::safetensors
