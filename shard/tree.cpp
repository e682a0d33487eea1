#include "shard/tree.h"

#include <fmt/format.h>

#include "shard/fail.h"
#include "shard/geometry.h"

namespace shardwright {
namespace {

// V is Value or const Value.
template <class V, class Visit>
void visit_children(V& node, const Visit& visit) {
  const auto visit_dict = [&](auto& dict) {
    for (auto& item : dict) visit(item.key, item.value);
  };
  const auto visit_sequence = [&](auto& items) {
    for (std::size_t i = 0; i < items.size(); ++i) visit(Value(i), items[i]);
  };
  if (auto* dict = node.template get_if<Dict>()) visit_dict(*dict);
  if (auto* object = node.template get_if<Object>()) visit_dict(object->parts);
  if (auto* list = node.template get_if<List>()) visit_sequence(*list);
  if (auto* tuple = node.template get_if<Tuple>()) visit_sequence(*tuple);
}

template <class V, class Visit>
void walk_from(const std::string& name, V& node, const Visit& visit) {
  if (!visit(name, node)) return;
  visit_children(
      node, [&](const Value& key, V& child) { walk_from(child_name(name, key), child, visit); });
}

std::string root_name(const Value& root) {
  return std::string(is_tensor(root) ? kBareTensorName : "");
}

std::string repr_children(const Value& node, bool with_keys) {
  std::string text;
  visit_children(node, [&](const Value& key, const Value& child) {
    if (!text.empty()) text += ", ";
    text += (with_keys ? repr(key) + ": " : "") + repr(child);
  });
  return text;
}

// Hexadecimal, since decimal would need long division.
std::string repr_big_int(std::string bytes) {
  const bool negative = !bytes.empty() && (bytes.back() & 0x80) != 0;
  if (negative) {
    bool carry = true;
    for (char& byte : bytes) {
      byte = static_cast<char>(~byte + (carry ? 1 : 0));
      carry = carry && byte == 0;
    }
  }
  std::string digits;
  for (auto byte = bytes.rbegin(); byte != bytes.rend(); ++byte) {
    digits += fmt::format("{:02x}", static_cast<unsigned char>(*byte));
  }
  digits.erase(0, digits.find_first_not_of('0'));
  return (negative ? "-0x" : "0x") + digits;
}

template <class T>
std::string repr_tensor(const T& tensor) {
  return fmt::format("tensor({}, {})", to_string(tensor.dtype()), to_string(tensor.shape()));
}

}  // namespace

bool is_tensor(const Value& value) {
  return value.is<StoredTensor>() || value.is<Tensor>() || value.is<ShardedTensor>();
}

std::string key_name(const Value& key) {
  if (const auto* text = key.get_if<std::string>()) return *text;
  return repr(key);
}

std::string join_name(std::string_view prefix, std::string_view rest) {
  std::string name;
  name.reserve(prefix.size() + 1 + rest.size());
  if (!prefix.empty()) name.append(prefix) += '.';
  name += rest;
  return name;
}

std::string child_name(std::string_view parent, const Value& key) {
  const auto* text = key.get_if<std::string>();
  return text != nullptr ? join_name(parent, *text) : join_name(parent, repr(key));
}

bool is_under(std::string_view name, std::string_view prefix) {
  return prefix.empty() ||
         (name.starts_with(prefix) && (name.size() == prefix.size() || name[prefix.size()] == '.'));
}

std::string repr(const Value& value) {
  if (const auto* number = value.get_if<std::int64_t>()) return std::to_string(*number);
  if (const auto* text = value.get_if<std::string>()) return quote(*text);
  if (const auto* flag = value.get_if<bool>()) return *flag ? "True" : "False";
  if (const auto* number = value.get_if<double>()) {
    const std::string text = fmt::format("{}", *number);
    return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
  }
  if (const auto* number = value.get_if<BigInt>()) return repr_big_int(number->data);
  if (const auto* bytes = value.get_if<Bytes>()) return "b" + quote(bytes->data);
  if (value.is<List>()) return "[" + repr_children(value, false) + "]";
  if (const auto* tuple = value.get_if<Tuple>()) {
    return "(" + repr_children(value, false) + (tuple->size() == 1 ? ",)" : ")");
  }
  if (value.is<Dict>()) return "{" + repr_children(value, true) + "}";
  if (const auto* object = value.get_if<Object>()) {
    if (object->kind == Object::Kind::cycle) return "...";
    const std::string type = printable(join_name(object->module, object->name));
    if (object->kind == Object::Kind::global) return type;
    return type + "(" + repr_children(value, true) + ")";
  }
  if (const auto* tensor = value.get_if<Tensor>()) return repr_tensor(*tensor);
  if (const auto* tensor = value.get_if<ShardedTensor>()) return repr_tensor(*tensor);
  if (const auto* tensor = value.get_if<StoredTensor>()) return repr_tensor(*tensor);
  if (const auto* own = value.get_if<PerRank>()) return "PerRank(" + repr(own->value()) + ")";
  return std::string(value.type_name());
}

void for_each_child(const Value& node,
                    const std::function<void(const Value&, const Value&)>& visit) {
  visit_children(node, visit);
}

void for_each_child(Value& node, const std::function<void(const Value&, Value&)>& visit) {
  visit_children(node, visit);
}

void walk(const Value& root, const std::function<bool(const std::string&, const Value&)>& visit) {
  walk_from(root_name(root), root, visit);
}

void walk(Value& root, const std::function<bool(const std::string&, Value&)>& visit) {
  walk_from(root_name(root), root, visit);
}

bool contains_tensor(const Value& node) {
  bool found = is_tensor(node);
  visit_children(
      node, [&](const Value&, const Value& child) { found = found || contains_tensor(child); });
  return found;
}

std::vector<NamedEntry> stored_tensors(const Value& root) {
  std::vector<NamedEntry> tensors;
  walk(root, [&](const std::string& name, const Value& node) {
    if (const auto* tensor = node.get_if<StoredTensor>())
      tensors.push_back({name, tensor->entry()});
    return true;
  });
  return tensors;
}

}  // namespace shardwright
