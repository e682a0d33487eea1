#include "formats/hf/refusals.h"

#include <algorithm>
#include <array>

#include "shard/caller.h"
#include "shard/fail.h"

namespace shardwright::hf {
namespace {

// A name that shows the state to be more than a model's weights, or empty.
std::string sign_of_snapshot(const Value& root) {
  if (!root.is<Dict>()) return {};
  constexpr std::array kKeys{"state_dict", "model",     "model_state_dict",     "model_state",
                             "module",     "optimizer", "optimizer_state_dict", "optimizer_states"};
  const auto is_part = [](const Value& node) { return !is_tensor(node) && contains_tensor(node); };
  std::string sign;
  bool has_part = false;
  for (const auto& [key, value] : root.as<Dict>()) {
    has_part = has_part || is_part(value);
    if (is_part(value) && std::ranges::find(kKeys, key_name(key)) != kKeys.end())
      return key_name(key);
    if (value.is<std::int64_t>()) sign = key_name(key);  // Such as the epoch.
  }
  if (!has_part) sign.clear();
  walk(root, [&](const std::string& name, const Value&) {
    if (name.ends_with("param_groups") || name.ends_with(".exp_avg")) sign = name;
    return sign.empty();
  });
  return sign;
}

}  // namespace

void refuse_snapshot(const WriteRequest& request) {
  const std::string sign =
      request.model.whole_snapshot ? "" : sign_of_snapshot(request.catalog.root);
  if (sign.empty()) return;
  fail<UsageError>(
      "{}: the state is a training snapshot, which holds {}, but hf is for a model's weights. Pick "
      "them {}, or write everything with {}",
      printable(request.path), quote(sign),
      for_caller({"with --select NAME", "by saving the model itself", "with a policy's select"}),
      whole_snapshot_option());
}

// PEFT moves each adapted layer's weights under "base_layer", and the model under "base_model".
void refuse_adapters(const WriteRequest& request, const std::vector<NamedEntry>& tensors,
                     std::string_view mark) {
  const auto find = [&](std::string_view part) {
    return std::ranges::find_if(
        tensors, [&](const NamedEntry& tensor) { return tensor.name.find(part) != part.npos; });
  };
  const auto marked = find(mark);
  if (request.model.whole_snapshot || marked == tensors.end()) return;
  if (find(".lora_") == tensors.end() && !marked->name.starts_with("base_model.model.")) return;
  fail<UsageError>(
      "{}: the state has PEFT's names, such as {}, under which from_pretrained() would not find "
      "the weights. Merge the adapters first, choose another format, or write it as it is with {}",
      printable(request.path), quote(marked->name), whole_snapshot_option());
}

// PyTorch's AveragedModel keeps the model under "module", beside its counter.
void refuse_averaged_model(const WriteRequest& request, const std::vector<NamedEntry>& tensors) {
  const Value& root = request.catalog.root;
  const auto is_inside = [](const NamedEntry& one) { return one.name.starts_with("module."); };
  if (request.model.whole_snapshot || !root.is<Dict>() || !root.as<Dict>().contains("n_averaged") ||
      std::ranges::none_of(tensors, is_inside)) {
    return;
  }
  fail<UsageError>(
      "{}: the state is an AveragedModel's, under whose names from_pretrained() would not find the "
      "weights. Pick them {}, or write everything with {}",
      printable(request.path),
      for_caller({"with --select module", "by saving its module", "with `select: module`"}),
      whole_snapshot_option());
}

std::string_view assets_option() {
  return for_caller({"--assets", "assets=", "SaveOptions::assets"});
}

std::string whole_snapshot_option() {
  return std::string(
      for_caller({"--whole-snapshot", "whole_snapshot=True", "SaveOptions::whole_snapshot"}));
}

}  // namespace shardwright::hf
