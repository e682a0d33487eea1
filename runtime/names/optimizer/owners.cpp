#include "runtime/names/optimizer/optimizer.h"

#include <algorithm>
#include <functional>
#include <map>
#include <unordered_map>

#include "runtime/names/match/wrappers.h"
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
  std::unordered_map<std::string, std::size_t> by_name;
  for (std::size_t i = 0; i < parameters.size(); ++i) by_name.emplace(parameters[i].name, i);
  for (std::size_t i = 0; i < parameters.size(); ++i)
    by_name.emplace(without_wrappers(parameters[i].name), i);

  // A tensor whose name ends in a parameter's name counts for the prefix before that ending. For
  // each prefix, this has the position of the tensor by that of the parameter.
  std::map<std::string_view, std::map<std::size_t, std::size_t>> found;
  std::size_t most = 0;
  for (std::size_t tensor = 0; tensor < tensor_names.size(); ++tensor) {
    const std::string_view name = tensor_names[tensor];
    // The longest ending comes first, so that a wrapper belongs to the parameter's name where it
    // can.
    std::vector<std::size_t> taken;
    for (std::size_t at = 0, dot = 0; dot != name.npos; dot = name.find('.', at), at = dot + 1) {
      const auto parameter = by_name.find(std::string(name.substr(at)));
      if (parameter == by_name.end() || std::ranges::count(taken, parameter->second) > 0) continue;
      taken.push_back(parameter->second);
      auto& of_prefix = found[name.substr(0, dot)];
      of_prefix.emplace(parameter->second, tensor);
      most = std::max(most, of_prefix.size());
    }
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
