#include "formats/hf/model_weights.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include <shardwright/error.h>

#include "formats/common/ranks/replicas.h"
#include "formats/common/recognize/recognize.h"
#include "formats/hf/hf.h"
#include "formats/hf/model_config.h"
#include "formats/safetensors/safetensors.h"
#include "formats/torch/torch_file.h"
#include "shard/geometry.h"

namespace shardwright::hf {
namespace {

// The path of the file by which from_pretrained() finds a folder's weights, or empty.
std::string weights_file_in(Store& files, const std::string& folder) {
  for (const char* name : {kWeightsName, kIndexName, kPickledWeightsName, kPickledIndexName}) {
    std::string path = path_inside(folder, name, folder);
    if (files.kind(path) == PathKind::file) return path;
  }
  return {};
}

template <class Key>
Key most_counted(const std::map<Key, std::int64_t>& counts) {
  return std::ranges::max_element(counts, {}, [](const auto& item) { return item.second; })->first;
}

// Weights without a head do not show it. These are the models that are often published so.
std::string base_prefix_of(const std::string& model_type) {
  static const std::set<std::string> named_as_type{
      "albert", "bert",  "convnext", "deberta", "dinov2", "distilbert", "electra",
      "hubert", "mpnet", "resnet",   "roberta", "swin",   "vit",        "wav2vec2"};
  static const std::map<std::string, std::string> others{
      {"camembert", "roberta"}, {"deberta_v2", "deberta"}, {"gpt2", "transformer"},
      {"llama", "model"},       {"mistral", "model"},      {"modernbert", "model"},
      {"qwen2", "model"},       {"qwen3", "model"},        {"xlm_roberta", "roberta"},
      {"t5", "transformer"},    {"mt5", "transformer"}};
  if (named_as_type.contains(model_type)) return model_type;
  return others.contains(model_type) ? others.at(model_type) : "";
}

// Such as "q_proj.weight".
std::string ending_of(const std::string& name) {
  const std::size_t last = name.rfind('.');
  return last == std::string::npos || last == 0 ? name : name.substr(name.rfind('.', last - 1) + 1);
}

// from_pretrained() adds or strips one prefix, the name of the base model inside a model with a
// head. Only the model's code states it, so this tells which names it cannot be.
class BasePrefix {
 public:
  BasePrefix(const std::set<std::string>& names, std::string_view config)
      : model_type_(config_text(config, "model_type")) {
    std::ranges::replace(model_type_, '-', '_');
    std::map<std::string, std::int64_t> firsts;
    for (const std::string& name : names) ++firsts[name.substr(0, name.find('.'))];
    const std::string first = most_counted(firsts);
    const std::string architecture = config_text(config, "architectures");
    const bool has_head = architecture.find("For") != std::string::npos ||
                          architecture.find("Head") != std::string::npos;
    const bool is_shown =
        has_head && (first == "model" || first == "transformer" || names_the_type(first));
    known_ = is_shown ? first : base_prefix_of(model_type_);
  }

  /// The prefix, if the weights or the model's type show it.
  const std::string& known() const { return known_; }

  bool may_be(const std::string& prefix) const {
    // Training code keeps a model under these names, and no model of Transformers has one.
    constexpr std::array kHolders{
        "net",       "network",   "module",     "_orig_mod",       "policy",
        "actor",     "critic",    "student",    "teacher",         "ema",
        "ema_model", "model_ema", "state_dict", "_forward_module", "encoder"};
    if (prefix.find('.') != std::string::npos) return false;
    if (prefix == known_ || prefix == "language_model" || names_the_type(prefix)) return true;
    return known_.empty() && std::ranges::count(kHolders, prefix) == 0;
  }

 private:
  bool names_the_type(const std::string& name) const {
    return !name.empty() && (model_type_.starts_with(name) || model_type_.ends_with("_" + name));
  }

  std::string model_type_;
  std::string known_;
};

}  // namespace

std::optional<DType> better_dtype(const std::vector<NamedEntry>& tensors, DType stated) {
  std::map<DType, std::int64_t> matrices;
  std::map<DType, std::int64_t> vectors;
  for (const NamedEntry& tensor : tensors) {
    const Entry& entry = *tensor.entry;
    if (is_roundable(entry.dtype)) {
      (entry.shape.size() < 2 ? vectors : matrices)[entry.dtype] += numel(entry.shape);
    } else if (entry.shape.size() >= 2 && tensor.name.ends_with("weight")) {
      return std::nullopt;
    }
  }
  const auto& counts = matrices.empty() ? vectors : matrices;
  if (counts.empty()) return std::nullopt;
  const DType main = most_counted(counts);
  // A wider dtype that some of the weights have loses nothing of the others.
  if (main == stated || (counts.contains(stated) && size_of(stated) > size_of(main)))
    return std::nullopt;
  return main;
}

std::vector<NamedEntry> weights_in(Store& files, const std::string& folder) try {
  const std::string path = weights_file_in(files, folder);
  if (path.empty()) return {};
  const auto file = files.open(path);
  if (path.ends_with(".json")) return stored_tensors(open_index(files, *file).root);
  if (!safetensors::is_safetensors(read_head(*file)))
    return stored_tensors(open_torch_file(*file).root);
  const safetensors::OpenedFile opened(*file);
  std::vector<NamedEntry> tensors;
  for (const safetensors::TensorRecord& record : opened.header.tensors)
    tensors.push_back({record.name, safetensors::Located{&opened, &record}.entry(Role::plain)});
  return tensors;
} catch (const Error&) {
  return {};  // Such as a Git LFS pointer, in a folder that was fetched for its small files.
}

std::set<std::string> weight_names_in(Store& files, const std::string& folder) try {
  std::set<std::string> names;
  if (const std::string path = weights_file_in(files, folder); path.ends_with(".json")) {
    for (WeightPlace& place : read_weight_map(*files.open(path)))
      names.insert(std::move(place.tensor));
  } else {
    for (NamedEntry& tensor : weights_in(files, folder)) names.insert(std::move(tensor.name));
  }
  return names;
} catch (const Error&) {
  return {};
}

bool are_named_otherwise(const std::vector<NamedEntry>& tensors,
                         const std::set<std::string>& names) {
  std::set<std::string> theirs;
  for (const std::string& name : names) theirs.insert(ending_of(name));
  std::set<std::string> own;
  for (const NamedEntry& tensor : tensors) own.insert(ending_of(tensor.name));
  // Transformers renames many weights as it loads them, but every model keeps at least two endings.
  // A few names, such as those of a head alone, prove nothing.
  constexpr std::size_t kEnough = 8;
  return std::min(own.size(), theirs.size()) >= kEnough &&
         std::ranges::count_if(own, [&](const auto& one) { return theirs.contains(one); }) < 2;
}

std::string hiding_prefix(const std::vector<NamedEntry>& tensors,
                          const std::set<std::string>& names, std::string_view config) {
  if (names.empty()) return {};
  const BasePrefix base(names, config);
  const auto is_found = [&](const std::string& name) {
    return names.contains(name) || names.contains(base.known() + "." + name);
  };
  std::map<std::string, std::int64_t> hidden;
  for (const NamedEntry& tensor : tensors) {
    const std::string& name = tensor.name;
    if (is_found(name)) return {};
    std::size_t dot = name.find('.');
    while (dot != std::string::npos && !is_found(name.substr(dot + 1)))
      dot = name.find('.', dot + 1);
    if (dot == std::string::npos) continue;
    if (base.may_be(name.substr(0, dot))) return {};
    ++hidden[name.substr(0, dot)];
  }
  if (hidden.empty()) return {};
  std::string prefix = most_counted(hidden);
  // Few names may be found where Transformers has other ones in memory than on disk.
  const bool hides_all = std::ranges::all_of(
      tensors, [&](const NamedEntry& tensor) { return tensor.name.starts_with(prefix + "."); });
  if (!(hides_all && hidden[prefix] >= 4) && 2 * hidden[prefix] < std::ssize(names)) return {};
  // The base model's own prefix stays, since a head lies beside it.
  const std::size_t last = prefix.rfind('.');
  if (last != std::string::npos && base.may_be(prefix.substr(last + 1))) prefix.resize(last);
  return prefix;
}

}  // namespace shardwright::hf
