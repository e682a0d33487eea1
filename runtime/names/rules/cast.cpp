#include "runtime/names/rules/rule.h"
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

CastLoss parse_overflow(const Setting* overflow, DType dtype) {
  if (overflow == nullptr) return CastLoss::rounding;
  const std::size_t choice = overflow->one_of({"error", "saturate", "infinity", "wrap"});
  if (choice < 2) return choice == 0 ? CastLoss::rounding : CastLoss::saturation;
  if (choice == 2 && !has_infinities(dtype))
    overflow->reject(fmt::format("{} has no infinity; try `overflow: saturate`", to_string(dtype)));
  if (choice == 3 && is_floating_point(component_of(dtype)))
    overflow->reject(fmt::format("only integers wrap, and {} is none", to_string(dtype)));
  return CastLoss::overflow;
}

class Cast {
 public:
  explicit Cast(const Setting& argument)
      : patterns_(PatternList::required(argument.at("match"))),
        dtype_(parse_target(argument.at("to"))),
        loss_(parse_overflow(argument.find("overflow"), dtype_)) {
    if (const Setting* scales = argument.find("scales"))
      ignores_scales_ = scales->one_of({"error", "ignore"}) == 1;
  }

  void operator()(Scope& scope) const {
    std::unordered_map<EntryPtr, EntryPtr> casts;  // So that tied names share their new entry.
    const Leaves leaves = scope.matching(patterns_, "tensor", contains_tensor);
    if (ignores_scales_) scope.forget_scales(leaves);
    // A leaf may be a foreign object or a PerRank with tensors inside it.
    for (Leaf* leaf : leaves) {
      walk(*leaf->value, [&](const std::string&, Value& node) {
        const auto* tensor = node.get_if<StoredTensor>();
        if (tensor == nullptr || tensor->dtype() == dtype_) return true;
        if (!can_cast(tensor->dtype(), dtype_)) {
          scope.reject(fmt::format("{} is {}, which cannot be cast to {}", quote(leaf->name),
                                   to_string(tensor->dtype()), to_string(dtype_)));
        }
        EntryPtr& cast = casts[tensor->entry()];
        if (!cast) cast = make_cast_entry(tensor->entry(), dtype_, loss_);
        node = StoredTensor(cast);
        return true;
      });
    }
  }

 private:
  PatternList patterns_;
  DType dtype_;
  CastLoss loss_;
  bool ignores_scales_ = false;
};

}  // namespace

// cast: {match: PATTERNS, to: DTYPE, overflow: error, scales: error}
RulePtr parse_cast(const Setting& argument, bool /*backwards*/) {
  argument.allow_keys({"match", "to", "overflow", "scales"});
  return rule_from(Cast(argument));
}

}  // namespace shardwright
