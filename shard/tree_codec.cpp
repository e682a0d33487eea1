#include "shard/tree_codec.h"

#include <utility>

#include "shard/fail.h"
#include "shard/limits.h"
#include "shard/packed_value.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

using Tag = TreeTag;

struct Encoder {
  const std::function<std::size_t(const Value&)>& number_tensor;
  BinaryWriter& out;
  // If set, the bytes are those of this chain, followed by those of `out`.
  ByteChain* before = nullptr;

  static void require_depth(int depth) {
    if (depth > limits::kNesting) {
      fail<UsageError>("the state is nested over {} levels deep", limits::kNesting);
    }
  }

  void share(const PackedPtr& packed, int depth) const {
    require_depth(depth + packed->height);
    before->append(std::exchange(out, {}).bytes());
    before->append(std::ssize(packed->encoding),
                   [packed](const ByteSink& sink) { sink(packed->encoding); });
  }

  void tagged_text(Tag tag, std::string_view text) const {
    out.fixed(tag);
    out.text(text);
  }

  void sequence(Tag tag, const std::vector<Value>& items, int depth) const {
    out.fixed(tag);
    out.number(items.size());
    for (const Value& item : items) value(item, depth + 1);
  }

  void items(const Dict& dict, int depth) const {
    out.number(dict.size());
    for (const DictItem& item : dict) {
      value(item.key, depth + 1);
      value(item.value, depth + 1);
    }
  }

  void value(const Value& node, int depth) const {
    require_depth(depth);
    if (node.is<None>()) {
      out.fixed(Tag::none);
    } else if (const auto* flag = node.get_if<bool>()) {
      out.fixed(*flag ? Tag::true_value : Tag::false_value);
    } else if (const auto* integer = node.get_if<std::int64_t>()) {
      out.fixed(Tag::integer);
      out.integer(*integer);
    } else if (const auto* big = node.get_if<BigInt>()) {
      tagged_text(Tag::big_integer, big->data);
    } else if (const auto* real = node.get_if<double>()) {
      out.fixed(Tag::real);
      out.fixed(*real);
    } else if (const auto* text = node.get_if<std::string>()) {
      tagged_text(Tag::text, *text);
    } else if (const auto* bytes = node.get_if<Bytes>()) {
      tagged_text(Tag::bytes, bytes->data);
    } else if (const auto* list = node.get_if<List>()) {
      sequence(Tag::list, *list, depth);
    } else if (const auto* tuple = node.get_if<Tuple>()) {
      sequence(Tag::tuple, *tuple, depth);
    } else if (const auto* dict = node.get_if<Dict>()) {
      out.fixed(Tag::dict);
      out.fixed(dict->kind());
      items(*dict, depth);
      items(dict->attributes(), depth);
    } else if (const auto* object = node.get_if<Object>()) {
      out.fixed(Tag::object);
      out.fixed(object->kind);
      out.text(object->module);
      out.text(object->name);
      items(object->parts, depth);
    } else if (is_tensor(node)) {
      out.fixed(Tag::tensor);
      out.number(number_tensor(node));
    } else if (const PackedPtr packed = packed_in(node)) {
      before != nullptr ? share(packed, depth) : value(packed->unpacked(), depth);
    } else {
      fail<UsageError>("a {} cannot be stored in this place", node.type_name());
    }
  }
};

struct Decoder {
  BinaryReader& in;
  std::span<const Value> tensors;

  template <class Enum>
  Enum up_to(Enum last) const {
    return static_cast<Enum>(in.index(static_cast<std::size_t>(last) + 1));
  }

  template <class Sequence>
  Sequence sequence(int depth) const {
    Sequence items;
    for (std::size_t left = in.count(); left > 0; --left) items.push_back(value(depth + 1));
    return items;
  }

  Dict items(int depth) const {
    Dict dict;
    for (std::size_t left = in.count(); left > 0; --left) {
      Value key = value(depth + 1);
      if (dict.contains(key)) in.corrupt("a dict has the key " + repr(key) + " twice");
      Value& place = dict[std::move(key)];
      place = value(depth + 1);
    }
    return dict;
  }

  Value value(int depth) const {
    if (depth > limits::kNesting) in.corrupt("the state tree is nested too deeply");
    switch (up_to(Tag::tensor)) {
      case Tag::none:
        return {};
      case Tag::false_value:
        return false;
      case Tag::true_value:
        return true;
      case Tag::integer:
        return in.integer();
      case Tag::big_integer:
        return BigInt{std::string(in.text())};
      case Tag::real:
        return in.fixed<double>();
      case Tag::text:
        return std::string(in.text());
      case Tag::bytes:
        return Bytes{std::string(in.text())};
      case Tag::list:
        return sequence<List>(depth);
      case Tag::tuple:
        return sequence<Tuple>(depth);
      case Tag::dict: {
        const Dict::Kind kind = up_to(Dict::Kind::per_rank);
        Dict dict = items(depth);
        dict.set_kind(kind);
        if (Dict attributes = items(depth); !attributes.empty()) {
          dict.attributes() = std::move(attributes);
        }
        return dict;
      }
      case Tag::object:
        return Object{up_to(Object::Kind::cycle), std::string(in.text()), std::string(in.text()),
                      items(depth)};
      case Tag::tensor:
        break;
    }
    return tensors[in.index(tensors.size())];
  }
};

}  // namespace

void encode_tree(const Value& root, const std::function<std::size_t(const Value&)>& number_tensor,
                 BinaryWriter& out) {
  Encoder{number_tensor, out}.value(root, 0);
}

ByteChain encode_tree(const Value& root,
                      const std::function<std::size_t(const Value&)>& number_tensor) {
  ByteChain chain;
  BinaryWriter out;
  Encoder{number_tensor, out, &chain}.value(root, 0);
  chain.append(out.bytes());
  return chain;
}

Value decode_tree(BinaryReader& in, std::span<const Value> tensors) {
  return Decoder{in, tensors}.value(0);
}

}  // namespace shardwright
