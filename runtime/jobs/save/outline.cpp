#include "runtime/jobs/save/outline.h"

#include <memory_resource>
#include <optional>
#include <unordered_map>

#include "shard/any_tensor.h"
#include "shard/sharding_table.h"
#include "shard/tree.h"
#include "shard/tree_codec.h"

namespace shardwright {
namespace {

class Outliner {
 public:
  void add(const Value& node) {
    const bool has_children = node.is<Dict>() || node.is<Object>() || sequence_in(node) != nullptr;
    // A plain value may change its type. No node that is not plain has the index of None.
    out_.number(has_children || is_tensor(node) ? node.variant().index() : 0);
    if (is_tensor(node)) return add_tensor(node);
    if (!has_children) return;
    if (const auto* dict = node.get_if<Dict>()) out_.fixed(dict->kind());
    for_each_child(node, [this](const Value& key, const Value& child) {
      const auto* text = key.get_if<std::string>();
      out_.number(text != nullptr ? 1 : 2);
      text != nullptr ? out_.text(*text) : encode_tree(key, {}, out_);
      add(child);
    });
    out_.number(0);
  }

  std::string finish() {
    shardings_.encode(out_);
    return out_.take();
  }

 private:
  void add_tensor(const Value& tensor) {
    out_.fixed(dtype_of(tensor));
    out_.fixed(role_of(tensor));
    out_.shape(shape_of(tensor));
    // Together with the above, this settles which tensors tie_key() finds to be tied.
    const void* identity = &shape_of(tensor);
    if (const auto* whole = tensor.get_if<Tensor>()) {
      if (whole->numel() > 0) identity = whole->data();
      out_.shape(whole->strides());
    } else {
      // Neighbours mostly have one sharding, and comparing is quicker than looking it up.
      const Sharding& sharding = tensor.as<ShardedTensor>().sharding();
      if (last_ == nullptr || !(*last_ == sharding)) last_number_ = shardings_.add(sharding);
      last_ = &sharding;
      out_.number(last_number_);
    }
    out_.number(numbers_.try_emplace(identity, numbers_.size()).first->second);
  }

  BinaryWriter out_;
  ShardingTable shardings_;
  const Sharding* last_ = nullptr;
  std::size_t last_number_ = 0;
  std::pmr::monotonic_buffer_resource arena_;
  std::pmr::unordered_map<const void*, std::size_t> numbers_{&arena_};
};

}  // namespace

std::string outline_of(const Value& state) {
  Outliner outliner;
  outliner.add(state);
  return outliner.finish();
}

}  // namespace shardwright
