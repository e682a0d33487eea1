#include "runtime/names/adapter/base_weights.h"

#include <algorithm>

#include "runtime/names/match/wrappers.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {

BaseWeights::BaseWeights(const Leaves& leaves, const Adapter& adapter) {
  std::map<std::string, Leaf*> bare;
  for (Leaf* leaf : leaves) {
    if (!is_tensor(*leaf->value)) continue;
    const auto [known, is_new] = bare.emplace(without_wrappers(leaf->name), leaf);
    if (!is_new) known->second = nullptr;
  }
  std::erase_if(bare, [](const auto& item) { return item.second == nullptr; });

  // How many of the adapter's modules are found with each pair of a prefix that is added, and one
  // that is left out. Only one of a pair is not empty.
  std::map<std::pair<std::string, std::string>, std::size_t> found;
  for (const auto& [name, leaf] : bare) {
    if (last_component(name) != "weight") continue;
    const std::string_view module = parent_name(name);
    for (std::size_t start = 0; start < module.size();
         start = std::min(module.find('.', start), module.size()) + 1) {
      if (adapter.updates.contains(std::string(module.substr(start))))
        ++found[{std::string(module.substr(0, start > 0 ? start - 1 : 0)), ""}];
    }
  }
  for (const auto& [module, update] : adapter.updates) {
    const std::string first(components_of(module)[0]);
    if (first != module && bare.contains(join_name(relative_name(module, first), "weight")))
      ++found[{"", first}];
  }
  std::string prefix;
  std::size_t most = 0;
  // Equal names come first, and so win a draw.
  for (const auto& [prefixes, count] : found) {
    if (count == most && !(prefix + left_out_).empty()) {
      ambiguity_ = fmt::format("its names fit both with the prefix {} and with {}",
                               quote(prefix + left_out_), quote(prefixes.first + prefixes.second));
    }
    if (count <= most) continue;
    most = count;
    std::tie(prefix, left_out_) = prefixes;
    ambiguity_.clear();
  }

  for (const auto& [name, leaf] : bare) {
    if (!is_below(name, prefix)) continue;
    const std::string own(relative_name(name, prefix));
    tensors_.emplace(own, leaf);
    if (ends_in(leaf->name, own)) added_ = leaf->name.substr(0, leaf->name.size() - own.size() - 1);
  }
}

Leaf* BaseWeights::find(const std::string& name) const {
  const bool is_shorter = !left_out_.empty() && is_below(name, left_out_);
  const auto found = tensors_.find(is_shorter ? std::string(relative_name(name, left_out_)) : name);
  return found != tensors_.end() ? found->second : nullptr;
}

std::string BaseWeights::name_for(const std::string& name) const { return join_name(added_, name); }

}  // namespace shardwright
