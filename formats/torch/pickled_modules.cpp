#include "formats/torch/pickled_modules.h"

#include <utility>

#include "shard/tree.h"

namespace shardwright {
namespace {

constexpr const char* kModuleMark = "shardwright.pickled_module";

// As a pointer's deleter, it marks an entry without changing its address, on which ties depend.
struct AttributedMark {
  EntryPtr owner;
  void operator()(const Entry* /*entry*/) { owner.reset(); }
};

// Names are put together only for a mark, since most trees are large and have none.
void take_marks(Value& node, std::vector<const Value*>& keys, std::vector<std::string>& names) {
  const auto descend = [&](const Value& key, Value& child) {
    keys.push_back(&key);
    take_marks(child, keys, names);
    keys.pop_back();
  };
  const auto note = [&] {
    std::string& name = names.emplace_back();
    for (const Value* key : keys) name = child_name(name, *key);
  };
  if (const auto* tensor = node.get_if<StoredTensor>()) {
    if (std::get_deleter<AttributedMark>(tensor->entry()) != nullptr) note();
    return;
  }
  if (auto* dict = node.get_if<Dict>();
      dict != nullptr && !std::as_const(*dict).attributes().empty()) {
    if (dict->attributes().erase(kModuleMark)) note();
    for (DictItem& attribute : dict->attributes()) descend(attribute.key, attribute.value);
  }
  for_each_child(node, std::ref(descend));
}

}  // namespace

void mark_as_pickled_module(Dict& state) { state.attributes()[kModuleMark] = true; }

EntryPtr mark_as_attributed(EntryPtr entry) {
  const Entry* address = entry.get();
  return {address, AttributedMark{std::move(entry)}};
}

void list_pickled_modules(Catalog& catalog) {
  std::vector<const Value*> keys;
  take_marks(catalog.root, keys, catalog.pickled_modules);
}

}  // namespace shardwright
