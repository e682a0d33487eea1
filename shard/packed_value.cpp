#include "shard/packed_value.h"

#include <algorithm>

#include "shard/fail.h"
#include "shard/limits.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

bool describe_string(Packer& out, TreeTag tag, std::string_view content) {
  out.open_string(tag, content.size());
  out.append(content);
  return true;
}

bool describe_plain(Packer& out, const Value& value) {
  const auto describe_items = [&](TreeTag tag, const std::vector<Value>& items) {
    if (!out.open(tag, items.size())) return false;
    for (const Value& item : items) {
      if (!describe_plain(out, item)) return false;
    }
    out.close(tag);
    return true;
  };
  if (const auto* text = value.get_if<std::string>())
    return describe_string(out, TreeTag::text, *text);
  if (const auto* bytes = value.get_if<Bytes>())
    return describe_string(out, TreeTag::bytes, bytes->data);
  if (const auto* list = value.get_if<List>()) return describe_items(TreeTag::list, *list);
  if (const auto* tuple = value.get_if<Tuple>()) return describe_items(TreeTag::tuple, *tuple);
  if (!value.is<None>() && !value.is<bool>() && !value.is<std::int64_t>() && !value.is<double>() &&
      !value.is<BigInt>()) {
    return false;
  }
  out.scalar(value);
  return true;
}

}  // namespace

Dict PackedValue::state_dict() { fail<Error>("internal error: a packed value has no state dict"); }

void PackedValue::load_state_dict(const Dict& /*state*/) {
  fail<Error>("internal error: a packed value cannot be loaded into");
}

Value PackedValue::unpacked() const {
  BinaryReader in(encoding);
  return decode_tree(in, {});
}

std::string_view PackedValue::type_name() const {
  switch (static_cast<TreeTag>(encoding.at(0))) {
    case TreeTag::text:
      return "str";
    case TreeTag::bytes:
      return "bytes";
    case TreeTag::list:
      return "list";
    case TreeTag::tuple:
      return "tuple";
    case TreeTag::dict:
      return "dict";
    default:
      return "int";
  }
}

PackedPtr packed_in(const Value& value) {
  const auto* object = value.get_if<std::shared_ptr<Stateful>>();
  return object != nullptr ? std::dynamic_pointer_cast<const PackedValue>(*object) : nullptr;
}

void unpack_all(Value& root) {
  if (const PackedPtr packed = packed_in(root)) {
    root = packed->unpacked();
  } else {
    for_each_child(root, [](const Value&, Value& child) { unpack_all(child); });
  }
}

std::optional<Value> Packer::pack(const std::function<bool(Packer&)>& describe) {
  Packer measured;
  if (!describe(measured) ||
      (measured.size_ < PackedValue::kLeastBytes && measured.items_ < PackedValue::kLeastItems)) {
    return std::nullopt;
  }
  Packer out;
  out.result_ = std::make_shared<PackedValue>();
  out.result_->encoding.reserve(measured.size_);
  if (!describe(out)) return std::nullopt;
  out.result_->height = out.height_;
  out.result_->holds_dict = out.holds_dict_;
  return Value(std::move(out.result_));
}

void Packer::append(std::string_view bytes) {
  size_ += bytes.size();
  if (result_) result_->encoding += bytes;
}

void Packer::number(std::uint64_t value) {
  BinaryWriter out;
  out.number(value);
  append(out.bytes());
}

void Packer::scalar(const Value& value) {
  BinaryWriter out;
  encode_tree(value, {}, out);
  append(out.bytes());
}

void Packer::open_string(TreeTag tag, std::size_t size) {
  append(object_bytes(tag));
  number(size);
}

bool Packer::open(TreeTag tag, std::size_t size) {
  // The limit also ends the description of a container that holds itself.
  if (++depth_ > limits::kNesting / 2) return false;
  if (size > 0) height_ = std::max(height_, depth_);
  items_ += size;
  append(object_bytes(tag));
  if (tag == TreeTag::dict) {
    holds_dict_ = true;
    append(encode_fixed(Dict::Kind::plain));
  }
  number(size);
  return true;
}

void Packer::close(TreeTag tag) {
  --depth_;
  if (tag == TreeTag::dict) number(0);  // It has no attributes.
}

std::optional<Value> pack_if_large(const Value& value) {
  if (is_tensor(value) || value.is<Dict>()) return std::nullopt;
  return Packer::pack([&](Packer& out) { return describe_plain(out, value); });
}

}  // namespace shardwright
