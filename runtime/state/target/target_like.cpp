#include <unordered_map>

#include "runtime/state/target/matching.h"
#include "shard/any_tensor.h"
#include "shard/labels.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

// Sequences and objects become dicts, whose keys give the same names and may have gaps.
Dict tensors_in(const Value& node) {
  Dict kept;
  if (const auto* dict = node.get_if<Dict>()) {
    if (dict->kind() == Dict::Kind::ordered) kept.set_kind(dict->kind());
    if (const Value* metadata = dict->attributes().find(kMetadataAttribute)) {
      kept.attributes()[kMetadataAttribute] = *metadata;
    }
  }
  for_each_child(node, [&](const Value& key, const Value& child) {
    if (is_tensor(child)) {
      kept[key] = child;
    } else if (Dict below = tensors_in(child); !below.empty()) {
      kept[key] = std::move(below);
    }
  });
  return kept;
}

}  // namespace

Dict target_like(const Value& root,
                 const std::function<Value(const std::string&, const EntryPtr&)>& make) {
  Value target = is_tensor(root) ? Dict{{std::string(kBareTensorName), root}} : tensors_in(root);
  std::unordered_map<EntryPtr, Value> made;
  walk(target, [&](const std::string& name, Value& node) {
    if (!is_tensor(node)) return true;
    const EntryPtr entry = entry_of(node);
    const profile::Labelled labelled({.tensor = name});
    Value& tensor = made[entry];
    if (tensor.is<None>()) tensor = make(name, entry);
    node = tensor;
    return false;
  });
  return std::move(target.as<Dict>());
}

}  // namespace shardwright
