// Megatron-LM's legacy layout: a file for each tensor- and expert-parallel rank of each stage.
#include <algorithm>
#include <charconv>
#include <map>

#include "formats/common/ranks/rank_files.h"
#include "formats/common/ranks/unite.h"
#include "formats/common/ranks/unjoined.h"
#include "formats/megatron/expert_names.h"
#include "formats/megatron/expert_ranks.h"
#include "formats/megatron/megatron.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright::megatron {
namespace {

using frameworks::Field;

// A virtual stage's state dict, with flat keys.
Dict flat_chunk(const Value& chunk) {
  Dict flat;
  walk(chunk, [&](const std::string& name, const Value& node) {
    if (!node.is<Dict>()) flat[name] = node;
    return node.is<Dict>();
  });
  return flat;
}

// Layer numbers start anew in each virtual stage. Stages are added in the order of the layers.
class LayerCounter {
 public:
  std::string global_name(const std::string& name) {
    const std::size_t word = ("." + name).find(".layers.");
    if (word == name.npos) return name;
    const std::string stack = name.substr(0, word + std::string_view("layers.").size());
    int local = 0;
    const auto number =
        std::from_chars(name.data() + stack.size(), name.data() + name.size(), local);
    if (number.ec != std::errc() || local < 0) return name;
    Count& count = counts_[stack];
    count.end = std::max(count.end, count.start + local + 1);
    return stack + std::to_string(count.start + local) + number.ptr;
  }
  void next_stage() {
    for (auto& item : counts_) item.second.start = item.second.end;
  }

 private:
  struct Count {
    std::int64_t start = 0;
    std::int64_t end = 0;
  };
  std::map<std::string, Count> counts_;
};

struct Parameter {
  std::string name;
  Shape shape;
};

// The optimizer lists its parameters by position, in the model's order, in one group with weight
// decay and one for biases and vectors. Names are given only if every shape bears that out.
bool add_named_state(const Field& optimizer, const std::vector<Parameter>& model, Dict& state,
                     List& groups) {
  std::size_t named = 0;
  const std::vector<Field> saved = optimizer["param_groups"].items();
  for (std::size_t number = 0; number < saved.size(); ++number) {
    const Field multiplier = saved[number]["wd_mult"];
    const std::vector<Field> keys = saved[number]["params"].items();
    if (!multiplier) return false;
    if (number == groups.size()) {
      groups.emplace_back(saved[number].dict()).as<Dict>()["params"] = List();
    } else if (*groups[number].as<Dict>().find("wd_mult") != multiplier.value()) {
      return false;
    }
    const bool decays = multiplier.value() != Value(0.0) && multiplier.value() != Value(0);
    auto key = keys.begin();
    for (const auto& [name, shape] : keys.empty() ? std::vector<Parameter>() : model) {
      if (decays == (name.ends_with(".bias") || shape.size() == 1)) continue;
      if (key == keys.end() || state.contains(name)) return false;
      const Field held = optimizer["state"][(key++)->value()];
      if (!held["exp_avg"] || held["exp_avg"].tensor()->shape != shape) return false;
      Dict& own = (state[name] = held.dict()).as<Dict>();
      if (!own.contains("step") && saved[number]["step"])
        own["step"] = saved[number]["step"].value();
      groups[number].as<Dict>().at("params").as<List>().emplace_back(name);
      ++named;
    }
    if (key != keys.end()) return false;
  }
  return named == model.size();
}

// Of one rank, from its file in each stage: the model, and the optimizer if its state can be named.
Dict join_stages(const std::vector<Field>& stages, std::vector<Equality>& equalities) {
  Dict model;
  std::vector<std::vector<Parameter>> parameters(stages.size());
  LayerCounter layers;
  const bool is_virtual = static_cast<bool>(stages[0]["model0"]);
  for (int chunk = 0; chunk == 0 || stages[0][fmt::format("model{}", chunk)]; ++chunk) {
    for (std::size_t stage = 0; stage < stages.size(); ++stage, layers.next_stage()) {
      const Field part = stages[stage][is_virtual ? fmt::format("model{}", chunk) : "model"];
      for (DictItem& item : flat_chunk(part.value())) {
        const std::string name = layers.global_name(key_name(item.key));
        if (const Value* earlier = model.find(name)) {
          // The stage that predicts several tokens has its own copy of the embedding.
          if (name != "embedding.word_embeddings.weight" || !is_tensor(*earlier) ||
              !stages[stage]["args"]["mtp_num_layers"])
            part.refuse(quote(name) + " is in an earlier stage too");
          equalities.push_back({earlier->as<StoredTensor>().entry(), part[name].tensor(),
                                "two stages differ in their copies of " + quote(name)});
        }
        if (is_tensor(item.value) && !name.ends_with("_extra_state"))
          parameters[stage].push_back({name, item.value.as<StoredTensor>().shape()});
        model[name] = std::move(item.value);
      }
    }
  }
  Dict state;
  List groups;
  bool is_named = true;
  for (std::size_t stage = 0; stage < stages.size() && is_named; ++stage) {
    const Field outer = stages[stage]["optimizer"];
    is_named = add_named_state(outer["optimizer"] ? outer["optimizer"] : outer, parameters[stage],
                               state, groups);
  }
  Dict joined{{"model", std::move(model)}};
  if (is_named) joined["optimizer"] = Dict{{"state", state}, {"param_groups", groups}};
  return joined;
}

bool is_rank_folder(std::string_view name) {
  const std::string form = without_numbers(name);
  return form == "mp_rank_*" || form == "mp_rank_*_*" || form == "mp_rank_*_*_*";
}

// One rank's folders, by stage.
struct RankFolders {
  std::int64_t tensor_rank = 0;
  std::int64_t expert_rank = 0;
  std::vector<std::string> stages;
};

// A name has the tensor-parallel rank, then the stage if there are several, and then the
// expert-parallel rank if there are several.
std::vector<RankFolders> list_folders(const std::string& directory,
                                      const std::vector<std::string>& names,
                                      std::int64_t expert_ranks) {
  std::map<std::string, std::map<std::string, std::vector<std::string>>> by_rank;
  for (const std::string& name : names) {
    const std::size_t stage =
        std::min(name.find('_', std::string_view("mp_rank_").size()), name.size());
    const std::size_t expert = expert_ranks > 1 ? std::max(name.rfind('_'), stage) : name.size();
    by_rank[name.substr(0, stage)][name.substr(expert)].push_back(
        name.substr(stage, expert - stage));
  }
  std::vector<std::string> ranks;
  for (const auto& item : by_rank) ranks.push_back(item.first);
  std::vector<RankFolders> folders;
  std::int64_t tensor_rank = 0;
  for (const std::string& rank : in_rank_order(ranks, directory)) {
    for (auto& [expert, stages] : by_rank[rank]) {
      const auto expert_rank =
          expert_ranks > 1 ? index_in(expert.substr(expert.empty() ? 0 : 1)) : 0;
      if (!expert_rank || *expert_rank >= expert_ranks) {
        fail<FormatError>("{}: {} is the folder of none of the {} expert-parallel ranks",
                          printable(directory), quote(rank + stages[0] + expert), expert_ranks);
      }
      if (stages != std::vector<std::string>{""})
        stages = in_rank_order(stages, directory + "/" + rank);
      for (std::string& stage : stages) stage = fmt::format("{}{}{}", rank, stage, expert);
      folders.push_back({tensor_rank, *expert_rank, std::move(stages)});
    }
    ++tensor_rank;
  }
  return folders;
}

// A lone number after the tensor-parallel rank may be a stage too, so only the arguments can tell.
std::int64_t count_expert_ranks(const Field& arguments, const std::string& folder) {
  const Field size = arguments["expert_model_parallel_size"];
  const std::int64_t count = size ? size.integer() : 1;
  if (count < 1 || (count == 1 && without_numbers(folder) == "mp_rank_*_*_*"))
    size.refuse("must be above 1, since the folders are named by expert-parallel rank");
  return count;
}

void check_layout(const Field& file, std::int64_t ranks, std::int64_t stages,
                  std::int64_t expert_ranks) {
  const Field version = file["checkpoint_version"];
  const double* number = version ? version.value().get_if<double>() : nullptr;
  if (number != nullptr ? *number < 2 : !version || version.integer() < 2)
    version.refuse("versions before 2.0, which order Q, K and V differently, are not supported");
  const auto require = [&](const char* argument, std::int64_t expected) {
    const Field size = file["args"][argument];
    if (size && size.integer() != expected)
      size.refuse(fmt::format("is {}, but there are folders for {}", size.integer(), expected));
  };
  require("expert_model_parallel_size", expert_ranks);
  require("tensor_model_parallel_size", ranks);
  require("pipeline_model_parallel_size", stages);
}

}  // namespace

std::optional<Catalog> open_rank_folders(const OpenContext& context, const Directory& listed) {
  const std::string& directory = listed.path;
  const std::vector<std::string> names = names_where(listed.names, is_rank_folder);
  if (names.empty()) return std::nullopt;
  const auto path_of = [&](const std::string& folder) {
    return listed.path_of(folder + "/model_optim_rng.pt");
  };
  std::vector<std::string> paths;
  std::ranges::transform(names, std::back_inserter(paths), path_of);
  frameworks::read_dicts_ahead(listed.files, paths);
  std::map<std::string, Value> by_folder;
  for (const std::string& name : names)
    by_folder[name] = frameworks::read_dict(listed.files, path_of(name));
  const auto file_of = [&](const std::string& folder) {
    return Field(&by_folder.at(folder), printable(path_of(folder)));
  };

  Catalog catalog{.format = kFormatName};
  const Field arguments = file_of(names[0])["args"];
  note_arguments(arguments, catalog);
  const std::int64_t expert_ranks = count_expert_ranks(arguments, names[0]);
  const std::vector<RankFolders> folders = list_folders(directory, names, expert_ranks);
  const std::int64_t tensor_ranks = folders.back().tensor_rank + 1;
  std::vector<Value> joined;
  for (const RankFolders& rank : folders) {
    if (rank.stages.size() != folders[0].stages.size())
      fail<FormatError>("{}: {} and {} have unequal numbers of stages", printable(directory),
                        folders[0].stages[0], rank.stages[0]);
    std::vector<Field> stages;
    for (const std::string& folder : rank.stages) {
      check_layout(stages.emplace_back(file_of(folder)), tensor_ranks, std::ssize(rank.stages),
                   expert_ranks);
    }
    joined.emplace_back(join_stages(stages, catalog.equalities));
  }
  if (ExpertRanks experts(arguments, tensor_ranks, expert_ranks, directory); experts.is_plain()) {
    catalog.root = pair_parts(joined, directory, catalog.equalities);
  } else {
    for (std::size_t i = 0; i < folders.size(); ++i) {
      experts.add(joined[i].as<Dict>().at("model").as<Dict>(), folders[i].tensor_rank,
                  folders[i].expert_rank, catalog.equalities);
    }
    catalog.root = Dict{{"model", experts.join(catalog.equalities)}};
  }
  std::vector<Value> saved;
  for (const RankFolders& rank : folders) {
    for (const std::string& folder : rank.stages) saved.push_back(std::move(by_folder[folder]));
  }

  // The rest stays as it is, for each rank where the ranks differ.
  Dict& root = catalog.root.as<Dict>();
  for (Value& file : saved) {
    Dict rest;
    for (auto& [key, value] : file.as<Dict>()) {
      if (key == Value("optimizer") && value.is<Dict>()) {
        if (root.contains(key)) {
          for (const char* named : {"optimizer", "state", "param_groups"})
            value.as<Dict>().erase(named);
        }
        rest["megatron_optimizer"] = std::move(value);
      } else if (without_numbers(key_name(key) + "0") != "model*") {
        rest[key] = std::move(value);
      }
    }
    file = std::move(rest);
  }
  Value rest = unite_ranks(context, saved, directory);
  for (DictItem& item : rest.as<Dict>()) {
    if (!root.contains(item.key)) root[item.key] = std::move(item.value);
  }
  return catalog;
}

}  // namespace shardwright::megatron
