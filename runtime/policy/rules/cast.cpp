#include "runtime/policy/rule.h"
#include "shard/dtype_traits.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

DType parse_target(const Setting& setting) {
  std::string_view name = setting.text();
  if (name.starts_with("torch.")) name.remove_prefix(name.find('.') + 1);
  if (const auto dtype = parse_dtype(name)) return *dtype;
  setting.expected("a dtype as PyTorch names it, such as float32, float16, bfloat16 or int64");
}

class Cast {
 public:
  explicit Cast(const Setting& argument)
      : patterns_(PatternList::required(argument.at("match"))),
        dtype_(parse_target(argument.at("to"))) {}

  void operator()(Scope& scope) const {
    std::unordered_map<EntryPtr, EntryPtr> casts;  // So that tied names share their new entry.
    for (Leaf* leaf : scope.matching(patterns_, "tensor", contains_tensor)) {
      walk(*leaf->value, [&](const std::string&, Value& node) {
        const auto* tensor = node.get_if<StoredTensor>();
        if (tensor == nullptr || tensor->dtype() == dtype_) return true;
        if (!can_cast(tensor->dtype(), dtype_)) {
          scope.reject(fmt::format("{} is {}, which cannot be cast to {}", quote(leaf->name),
                                   to_string(tensor->dtype()), to_string(dtype_)));
        }
        EntryPtr& cast = casts[tensor->entry()];
        if (!cast) cast = make_cast_entry(tensor->entry(), dtype_);
        node = StoredTensor(cast);
        return true;
      });
    }
  }

 private:
  PatternList patterns_;
  DType dtype_;
};

}  // namespace

RulePtr parse_cast(const Setting& argument, bool /*backwards*/) {
  argument.allow_keys({"match", "to"});
  return rule_from(Cast(argument));
}

}  // namespace shardwright
