#include "runtime/state/target/quantized_places.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <unordered_set>

#include "runtime/names/advice/name_groups.h"
#include "runtime/names/match/wrappers.h"
#include "runtime/names/rules/dequantize.h"
#include "runtime/state/module/module_parts.h"
#include "runtime/state/target/hosted.h"
#include "shard/any_tensor.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

// The names of a target's tensors, without wrappers.
class TargetPlaces {
 public:
  explicit TargetPlaces(const Target& target) {
    if (target.state != nullptr) add_tree("", *target.state);
    if (target.object != nullptr) add_object("", *target.object);
  }

  // Transformers may hold a weight under another name than its file's, as it does experts.
  WeightPlace place_of(const std::string& weight, const std::string& scale) const {
    const std::string bare = without_wrappers(weight);
    if (as_stored_.contains(bare) || all_.contains(without_wrappers(scale)))
      return WeightPlace::for_stored;
    if (all_.contains(bare)) return WeightPlace::for_values;
    return as_stored_.empty() ? WeightPlace::unknown : WeightPlace::for_stored;
  }

 private:
  void add_tree(const std::string& top, const Value& tree, bool is_hooked = false) {
    walk(tree, [&](const std::string& own, const Value& node) {
      const std::string name = join_name(top, own);
      if (const auto* object = node.get_if<std::shared_ptr<Stateful>>();
          object != nullptr && *object)
        add_object(name, **object);
      if (!is_tensor(node)) return true;
      all_.insert(without_wrappers(name));
      // A mask or a generator's state is no quantised weight.
      const DType dtype = dtype_of(node);
      if (is_hooked ||
          (size_of(dtype) == 1 && dtype != DType::boolean && shape_of(node).size() > 1))
        as_stored_.insert(without_wrappers(name));
      return false;
    });
  }

  void add_object(const std::string& name, Stateful& object) {
    if (auto* hosted = dynamic_cast<HostedModule*>(&object)) {
      for (const std::string& key : hosted->keys())
        all_.insert(without_wrappers(join_name(name, key)));
      for (const std::string& key : hosted->keys_taken_as_stored())
        as_stored_.insert(without_wrappers(join_name(name, key)));
      return;
    }
    bool is_hooked = false;
    if (const auto* module = dynamic_cast<const Module*>(&object)) {
      for_each_module(*module, [&](const std::string&, const Module& one) {
        // Sharded tensors are loaded through a hook of the library's own.
        const ModuleParts& parts = ModuleParts::of(one);
        is_hooked |= parts.load_pre_hooks.size() > (parts.sharded.empty() ? 0U : 1U);
      });
    }
    add_tree(name, object.state_dict(), is_hooked);
  }

  std::unordered_set<std::string> all_;
  std::unordered_set<std::string> as_stored_;
};

}  // namespace

void dequantize_for(const Target& target, Catalog& catalog, const PolicyRules& policy,
                    ReadConfig read_config) {
  if (catalog.scaled_weights.empty() || target.whole != nullptr) return;
  const TargetPlaces places(target);
  const RulePtr rule = dequantize_for_target([&](const auto& weight, const auto& scale) {
    return policy.keeps(weight) ? WeightPlace::for_stored : places.place_of(weight, scale);
  });
  const std::map<std::string, std::int64_t> none;
  Numbers numbers(none, catalog.surroundings, read_config);
  const auto known = std::ssize(catalog.dequantized);
  apply_rule(*rule, {"dequantize", "the target has no place for scales"}, catalog, numbers);
  const std::vector<std::string> added(catalog.dequantized.begin() + known,
                                       catalog.dequantized.end());
  if (added.empty()) return;
  catalog.warnings.push_back(
      fmt::format("dequantised, since the target has no place for scales: {}",
                  fmt::join(summarise_names(added, 3), "; ")));
}

}  // namespace shardwright
