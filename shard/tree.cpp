#include "shard/tree.h"

#include <algorithm>
#include <utility>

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
  if (auto* dict = node.template get_if<Dict>()) visit_dict(*dict);
  if (auto* object = node.template get_if<Object>()) visit_dict(object->parts);
  if (auto* items = sequence_in(node)) {
    for (std::size_t i = 0; i < items->size(); ++i) visit(Value(i), (*items)[i]);
  }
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

// In hexadecimal, since decimal would need long division. A negative number is negated first.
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

const std::vector<Value>* sequence_in(const Value& value) {
  if (const auto* list = value.get_if<List>()) return list;
  return value.get_if<Tuple>();
}

std::vector<Value>* sequence_in(Value& value) {
  return const_cast<std::vector<Value>*>(sequence_in(std::as_const(value)));
}

const Dict* as_per_rank(const Value& value) {
  const auto* dict = value.get_if<Dict>();
  return dict != nullptr && dict->kind() == Dict::Kind::per_rank ? dict : nullptr;
}

bool looks_like_module_state(const Dict& dict) {
  return std::ranges::any_of(dict, [](const DictItem& item) {
    const auto* key = item.key.get_if<std::string>();
    return key != nullptr && is_tensor(item.value) &&
           (*key == "weight" || *key == "bias" || key->find('.') != key->npos);
  });
}

std::string key_name(const Value& key) {
  if (const auto* text = key.get_if<std::string>()) return *text;
  return repr(key);
}

std::string child_name(std::string_view parent, const Value& key) {
  const auto* text = key.get_if<std::string>();
  return text != nullptr ? join_name(parent, *text) : join_name(parent, repr(key));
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

bool any_node(const Value& node, bool (*test)(const Value&)) {
  bool found = test(node);
  visit_children(node,
                 [&](const Value&, const Value& child) { found = found || any_node(child, test); });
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
