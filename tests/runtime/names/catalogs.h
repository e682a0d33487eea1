#pragma once

#include <string>
#include <vector>

#include <shardwright/policy.h>

#include "runtime/names/policy/policy_rules.h"
#include "shard/tree.h"

namespace shardwright::test {

using Names = std::vector<std::string>;

/// A tensor with an identity of its own that throws if anything reads it.
inline Value unread(Shape shape = {4, 8}, DType dtype = DType::float32) {
  return StoredTensor(make_defective_entry(dtype, std::move(shape), "payload was read"));
}

inline Dict flat(const Names& names) {
  Dict dict;
  for (const std::string& name : names) dict[name] = unread();
  return dict;
}

inline Names keys_of(const Value& dict) {
  Names keys;
  for (const DictItem& item : dict.as<Dict>()) keys.push_back(key_name(item.key));
  return keys;
}

inline Catalog apply_policy(std::string_view yaml, Value root) {
  return Policy::parse(yaml, "p.yaml").rules().apply({std::move(root)});
}

}  // namespace shardwright::test
