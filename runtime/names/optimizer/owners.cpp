#include "runtime/names/optimizer/optimizer.h"

#include <algorithm>
#include <functional>
#include <map>

#include "runtime/names/match/wrappers.h"
#include "shard/hash_index.h"
#include "shard/names.h"

namespace shardwright {
namespace {

bool has_usual_name(const OwningModel& model) {
  const std::string bare = bare_path(model.prefix);
  const std::string_view name = last_component(bare);
  return name == "model" || name == "state_dict" || name == "model_state_dict";
}

}  // namespace

std::vector<OwningModel> find_owners(const Parameters& parameters,
                                     std::span<const std::string_view> tensor_names) {
  BareNames bare;
  NameIndex names(parameters.size());
  std::vector<std::size_t> parameter_named;
  for (const bool is_bare : {false, true}) {
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      const std::string_view name =
          is_bare ? bare(parameters[i].name) : std::string_view(parameters[i].name);
      if (names.add(name).second) parameter_named.push_back(i);
    }
  }

  // A tensor whose name ends in a parameter's name counts for the prefix before that ending. For
  // each prefix, this has the positions of such parameters and tensors.
  std::map<std::string_view, std::vector<std::pair<std::size_t, std::size_t>>> found;
  std::vector<std::size_t> taken;
  for (std::size_t tensor = 0; tensor < tensor_names.size(); ++tensor) {
    const std::string_view name = tensor_names[tensor];
    // The longest ending comes first, so that a wrapper belongs to the parameter's name where it
    // can.
    taken.clear();
    for (std::size_t at = 0, dot = 0; dot != name.npos; dot = name.find('.', at), at = dot + 1) {
      const auto number = names.find(name.substr(at));
      if (!number || std::ranges::count(taken, parameter_named[*number]) > 0) continue;
      taken.push_back(parameter_named[*number]);
      found[name.substr(0, dot)].emplace_back(taken.back(), tensor);
    }
  }
  std::size_t most = 0;
  for (auto& [prefix, pairs] : found) {
    // Of several tensors for one parameter, the first counts.
    std::ranges::sort(pairs);
    const auto is_same_parameter = [](auto& a, auto& b) { return a.first == b.first; };
    pairs.erase(std::unique(pairs.begin(), pairs.end(), is_same_parameter), pairs.end());
    most = std::max(most, pairs.size());
  }

  std::vector<OwningModel> models;
  for (const auto& [prefix, tensors] : found) {
    if (tensors.size() < most) continue;
    OwningModel& model = models.emplace_back(OwningModel{std::string(prefix)});
    model.tensors.resize(parameters.size());
    for (const auto& [parameter, tensor] : tensors) model.tensors[parameter] = tensor;
  }
  if (std::ranges::count_if(models, has_usual_name) == 1)
    std::erase_if(models, std::not_fn(has_usual_name));
  return models;
}

}  // namespace shardwright
