#include "shard/tensor_keys.h"

#include <algorithm>

#include "shard/fail.h"
#include "shard/limits.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

// Keys and values lie this many levels further down than in the dict: in a tuple, a list and a
// pair.
constexpr int kLevelsAdded = 3;

// Accounts for a value lying kLevelsAdded levels deeper than it did: checks its depth, and
// lengthens the cycles in it that point to the dict or above. `below` is how far under the dict it
// was.
void move_down(Value& node, int below, int dict_depth) {
  if (dict_depth + below + kLevelsAdded > limits::kNesting - 2) {
    fail<FormatError>("the state is nested over {} levels deep", limits::kNesting - 2);
  }
  if (auto* object = node.get_if<Object>();
      object != nullptr && object->kind == Object::Kind::cycle) {
    Value* up = object->parts.find("up");
    if (up != nullptr && up->is<std::int64_t>() && up->as<std::int64_t>() >= below)
      up->as<std::int64_t>() += kLevelsAdded;
    return;
  }
  for_each_child(node,
                 [&](const Value&, Value& child) { move_down(child, below + 1, dict_depth); });
}

}  // namespace

Value without_tensor_keys(Dict dict, int depth) {
  const auto has_tensor_key = [](const DictItem& item) {
    return !item.key.is<std::string>() && contains_tensor(item.key);
  };
  if (std::ranges::none_of(dict, has_tensor_key)) return dict;
  List pairs;
  for (DictItem& item : dict) {
    Tuple pair;
    pair.push_back(item.key);
    pair.push_back(std::move(item.value));
    for (Value& part : pair) move_down(part, 1, depth);
    pairs.emplace_back(std::move(pair));
  }
  Tuple args;
  args.emplace_back(std::move(pairs));
  const bool is_ordered = dict.kind() == Dict::Kind::ordered;
  Object record;
  record.kind = Object::Kind::call;
  record.module = is_ordered ? "collections" : "builtins";
  record.name = is_ordered ? "OrderedDict" : "dict";
  record.parts["args"] = std::move(args);
  return record;
}

const List* pairs_with_tensor_keys(const Object& record) {
  const bool is_dict = (record.module == "builtins" && record.name == "dict") ||
                       (record.module == "collections" && record.name == "OrderedDict");
  if (!is_dict || record.kind != Object::Kind::call || record.parts.size() != 1) return nullptr;
  const Value* args = record.parts.find("args");
  if (args == nullptr || !args->is<Tuple>() || args->as<Tuple>().size() != 1) return nullptr;
  const auto* pairs = args->as<Tuple>()[0].get_if<List>();
  const auto is_pair = [](const Value& item) {
    return item.is<Tuple>() && item.as<Tuple>().size() == 2;
  };
  const auto has_tensor_key = [](const Value& pair) {
    return contains_tensor(pair.as<Tuple>()[0]);
  };
  return pairs != nullptr && std::ranges::all_of(*pairs, is_pair) &&
                 std::ranges::any_of(*pairs, has_tensor_key)
             ? pairs
             : nullptr;
}

}  // namespace shardwright
