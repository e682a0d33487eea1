#include "formats/registry/steps/open_step.h"

#include <algorithm>
#include <map>

#include "formats/common/json/json.h"
#include "formats/common/malformed.h"
#include "formats/common/ranks/rank_files.h"
#include "formats/common/recognize/recognize.h"
#include "formats/registry/registry.h"
#include "formats/registry/steps/layouts.h"
#include "formats/registry/steps/other_runs.h"
#include "formats/torch/torch_file.h"
#include "formats/torch/torch_set.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

using steps::FilePattern;
using steps::Layout;
using steps::Part;
using Matches = std::vector<FilePattern::Match>;

constexpr std::string_view kArguments = "training_args.bin";

const Value* find_inside(const Value& root, std::string_view name) {
  const Value* node = &root;
  if (name.empty()) return node;
  for (const std::string_view key : components_of(name))
    node = node != nullptr && node->is<Dict>() ? node->as<Dict>().find(std::string(key)) : nullptr;
  return node;
}

std::optional<double> number_in(const Value& root, std::string_view name) {
  const Value* found = find_inside(root, name);
  if (found != nullptr && found->is<std::int64_t>())
    return static_cast<double>(found->as<std::int64_t>());
  return found != nullptr && found->is<double>() ? std::optional(found->as<double>())
                                                 : std::nullopt;
}

// What a part takes of a file. None if the file lacks it.
Value take(const Part& part, const Value& root) {
  const Value* found = find_inside(root, part.inside);
  Value value = found != nullptr ? *found : Value();
  for (const auto& [key, stored] : part.renames) {
    const Value* source = find_inside(value, stored);
    if (source == nullptr) continue;
    Value moved = *source;
    value.as<Dict>().erase(std::string(components_of(stored)[0]));
    value.as<Dict>()[std::string(key)] = std::move(moved);
  }
  return value;
}

std::vector<std::string> paths_by_rank(const Matches& matches, const std::string& folder) {
  std::vector<std::string> paths;
  for (const FilePattern::Match& match : matches) paths.push_back(match.path);
  if (!matches[0].rank) return paths;
  paths = in_rank_order(paths, folder);
  if (const auto size = matches[0].size; size && *size != std::ssize(paths)) {
    fail_missing_rank(folder, std::ssize(paths),
                      fmt::format("{} is one of {}", quote(base_name(paths[0])), *size));
  }
  return paths;
}

class StepOpener {
 public:
  StepOpener(const OpenContext& context, const Directory& directory, const Layout& layout,
             bool is_model_only, const PartOpeners& openers)
      : context_(context),
        directory_(directory),
        layout_(layout),
        is_model_only_(is_model_only),
        openers_(openers) {}

  Catalog open() && {
    const auto may_have_model = [](const Part& part) {
      return part.key.empty() || part.key == "model";
    };
    for (const Part& part : layout_.parts) {
      if (may_have_model(part)) add_all_numbers(part);
    }
    for (const Part& part : layout_.parts) {
      if (!may_have_model(part) && !is_model_only_) add_all_numbers(part);
    }
    note_parameter_order();
    step_.root = std::move(root_);
    step_.tool = layout_.tool;
    return std::move(step_);
  }

 private:
  // PEFT puts each adapter but "default" into a subfolder.
  void add_adapters(const Part& part) {
    if (step_.format == "dcp" || step_.format == "deepspeed") return;  // Those have all adapters.
    for (const std::string& name : directory_.names) {
      if (name.find_first_of(".{") != name.npos) continue;
      const std::string pattern = fmt::format("{}/{}", name, part.files);
      for (const FilePattern::Match& match : FilePattern{pattern}.find_in(directory_)) {
        Value& whole = root_[std::string(part.key)];
        if (whole.is<None>()) whole = Dict();
        whole.as<Dict>()[name] = tree_of(part, match.path);
      }
    }
  }

  void add_all_numbers(const Part& part) {
    if (part.kind == Part::Kind::adapters) return add_adapters(part);
    std::map<std::int64_t, Matches> by_number;
    for (auto& match : find(part)) by_number[match.n.value_or(0)].push_back(std::move(match));
    for (const auto& [number, matches] : by_number) {
      if (number == 0) add(part, std::string(part.key), matches);
      if (number > 0 && !is_model_only_) add(part, fmt::format("{}_{}", part.key, number), matches);
    }
  }

  Matches find(const Part& part) const {
    if (part.files == steps::kTop)
      return steps::has_model_at_top(directory_) ? Matches{{directory_.path}} : Matches();
    if (part.files != steps::kLatest) return FilePattern{part.files}.find_in(directory_);
    try {
      const std::string latest = latest_in(directory_);
      return latest.empty() ? Matches() : Matches{{latest}};
    } catch (const FormatError&) {
      return {};  // That subfolder is large, and often left out of a copy.
    }
  }

  bool lacks(const Value& key) const { return !root_.contains(key) || root_.at(key).is<None>(); }

  void add(const Part& part, const std::string& key, const Matches& matches) {
    if (!key.empty() && !lacks(key)) return;
    Value value = read(part, paths_by_rank(matches, directory_.path), matches[0].rank.has_value());
    // The folder's own checkpoint may be a whole training state, and not just weights.
    const Value* model = part.files == steps::kTop ? find_inside(value, "model") : nullptr;
    const bool is_snapshot = model != nullptr && find_inside(value, "optimizer") != nullptr;
    if (!key.empty() && !is_snapshot) {
      if (!value.is<None>()) root_[key] = std::move(value);
    } else if (!value.is<Dict>()) {
      root_[std::string(base_name(matches[0].path))] = std::move(value);
    } else {
      join(std::move(value.as<Dict>()), matches[0].path);
    }
  }

  void join(Dict more, const std::string& path) {
    if (root_.empty()) {
      root_ = std::move(more);
      return;
    }
    for (DictItem& item : more) {
      if (!lacks(item.key) && root_.at(item.key) != item.value) {
        fail<FormatError>("{}: has {}, and so has the checkpoint beside it; give the path of one",
                          printable(path), quote(key_name(item.key)));
      }
      root_[item.key] = std::move(item.value);
    }
  }

  Value read(const Part& part, const std::vector<std::string>& paths, bool is_numbered) {
    switch (part.kind) {
      case Part::Kind::shards:
        return take(part, absorb(open_torch_ranks(context_, paths, directory_.path)));
      case Part::Kind::per_rank:
        return read_by_rank(part, is_numbered ? paths : std::vector(ranks_, paths[0]));
      case Part::Kind::step:
        return read_inner_step(paths[0]);
      default:
        return take(part, tree_of(part, paths[0]));
    }
  }

  Value read_by_rank(const Part& part, const std::vector<std::string>& paths) {
    if (!trees_.contains(paths.back()))
      context_.files.read_ahead(paths, [](const File& file) { open_torch_file(file); });
    Dict by_rank;
    by_rank.set_kind(Dict::Kind::per_rank);
    by_rank.attributes()["world_size"] = std::ssize(paths);
    for (std::int64_t rank = 0; rank < std::ssize(paths); ++rank)
      by_rank[rank] = take(part, tree_of(part, paths[rank]));
    ranks_ = paths.size();
    return by_rank;
  }

  Value read_inner_step(const std::string& path) {
    const Directory inner{context_.files, path, context_.files.list(path)};
    auto step =
        open_step(context_, inner, is_model_only_ ? StepScope::model : StepScope::whole, openers_);
    if (step) return absorb(*std::move(step));
    return Dict{{"model", absorb(openers_.directory(context_, inner))}};
  }

  // Several parts may come from one file.
  const Value& tree_of(const Part& part, const std::string& path) {
    if (const auto known = trees_.find(path); known != trees_.end()) return known->second;
    Store& files = context_.files;
    if (part.kind == Part::Kind::json) return trees_[path] = read_long_json(*files.open(path));
    if (path == directory_.path)
      return trees_[path] = absorb(openers_.directory(context_, directory_));
    return trees_[path] = absorb(files.kind(path) == PathKind::directory
                                     ? openers_.directory(context_, {files, path, files.list(path)})
                                     : openers_.file(context_, path));
  }

  // The step takes over what a part's catalog knows. The first part, with the model, names its
  // format.
  Value absorb(Catalog part) {
    if (step_.format.empty()) {
      step_.format = part.format;
      step_.metadata = part.metadata;
      step_.surroundings.opened_by = part.surroundings.opened_by;
    }
    std::ranges::move(part.former_ties, std::back_inserter(step_.former_ties));
    std::ranges::move(part.losses, std::back_inserter(step_.losses));
    std::ranges::move(part.equalities, std::back_inserter(step_.equalities));
    std::ranges::move(part.copies, std::back_inserter(step_.copies));
    return std::move(part.root);
  }

  // Trainer may also have been given an optimizer. One that it built has two groups, of which the
  // first has the settings of its arguments, and the second no weight decay.
  bool is_built_from_arguments(const Value& optimizer) const try {
    const Value* groups = find_inside(optimizer, "param_groups");
    if (!directory_.has(kArguments) || groups == nullptr || !groups->is<List>() ||
        groups->as<List>().size() != 2)
      return false;
    const Value pickled = open_torch_file(*directory_.open(kArguments)).root;
    const Value* arguments =
        pickled.is<Object>() ? pickled.as<Object>().parts.find("state") : nullptr;
    if (arguments == nullptr) return false;
    const Value& first = groups->as<List>()[0];
    const std::optional<double> rate = number_in(first, "initial_lr");
    return (!rate || rate == number_in(*arguments, "learning_rate")) &&
           number_in(first, "weight_decay") == number_in(*arguments, "weight_decay") &&
           number_in(groups->as<List>()[1], "weight_decay") == 0.0;
  } catch (const FormatError&) {
    return false;
  }

  // An optimizer that has only positions is paired by the order of the saved model's keys. But
  // safetensors sorts those, so the optimizer must say what is known instead.
  void note_parameter_order() {
    const bool is_sorted = step_.format == "safetensors" || step_.format == "hf";
    if (!layout_.builds_optimizer && !is_sorted) return;
    for (DictItem& item : root_) {
      if (key_name(item.key).starts_with("optimizer") && item.value.is<Dict>()) {
        item.value.as<Dict>().attributes()[kParameterOrderAttribute] =
            layout_.builds_optimizer && is_built_from_arguments(item.value) ? kGroupsInModelOrder
                                                                            : kUnknownOrder;
      }
    }
  }

  const OpenContext& context_;
  const Directory& directory_;
  const Layout& layout_;
  const bool is_model_only_;
  const PartOpeners& openers_;
  Catalog step_;
  Dict root_;
  std::map<std::string, Value> trees_;
  // How many ranks saved the step, as far as its parts have shown.
  std::size_t ranks_ = 1;
};

}  // namespace

Value read_long_json(const File& file) try {
  constexpr std::int64_t kLongest = 1 << 30;
  if (file.size() > kLongest) fail<Malformed>("is over 1 GiB, which is too long for JSON");
  return parse_json(file.read_string(0, file.size()));
} catch (const Malformed& fault) {
  fault.blame(file.path());
}

std::optional<Catalog> open_step(const OpenContext& context, const Directory& directory,
                                 StepScope scope, const PartOpeners& openers) {
  const Layout* layout = steps::layout_of(directory);
  const bool prefers_top = scope == StepScope::top || scope == StepScope::weights;
  if (layout == nullptr ||
      (prefers_top && !all_formats().checkpoint_names(directory.names).empty()))
    return std::nullopt;
  const bool is_model_only = scope == StepScope::model || scope == StepScope::weights;
  Catalog step = StepOpener(context, directory, *layout, is_model_only, openers).open();
  if (is_model_only && step.root.as<Dict>().empty()) {
    fail<FormatError>("{}: is a step of {}, but has no model under the usual names. It holds {}",
                      printable(directory.path), layout->tool, list_briefly(directory.names));
  }
  if (scope == StepScope::weights) keep_only_weights(step);
  return step;
}

std::string find_gap_in(const Catalog& step, bool has_other_checkpoints) {
  if (step.tool.empty()) return {};
  const Dict& parts = step.root.as<Dict>();
  if (!parts.contains("model") && !parts.contains("state_dict") && !has_other_checkpoints)
    return "it has no model";
  return parts.contains("scheduler") && !parts.contains("optimizer")
             ? "it has a scheduler, but no optimizer"
             : "";
}

void keep_only_weights(Catalog& step) {
  if (step.tool.empty() || !step.root.as<Dict>().contains("model")) return;
  step.root = step.root.as<Dict>().pop("model");
  step.tool.clear();
}

}  // namespace shardwright
