#include "formats/registry/steps/layouts.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "formats/native/tables.h"
#include "shard/names.h"

namespace shardwright::steps {
namespace {

using enum Part::Kind;
using Parts = std::vector<Part>;

Parts operator+(Parts first, const Parts& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// Trainer leaves FSDP and DeepSpeed to Accelerate. Where it writes a copy of the weights for
// from_pretrained() as well, it resumes from these files, and so they come first.
Parts sharded_by_accelerate() {
  return {{"", kLatest},
          {"model", "pytorch_model_fsdp_{n}", checkpoint, "model"},
          {"model", "pytorch_model_fsdp.bin"},
          {"model", "pytorch_model_fsdp_{n}.bin"},
          {"model", "pytorch_model_fsdp_{n}_rank{rank}.bin", shards},
          {"optimizer", "optimizer_{n}", checkpoint, "optimizer"},
          {"optimizer", "optimizer.bin"},
          {"optimizer", "optimizer_{n}.bin"},
          {"optimizer", "optimizer_{n}_rank{rank}.bin", shards}};
}

Layout trainer() {
  return {"Trainer",
          // Many published models have trainer_state.json, and are no steps.
          {{"trainer_state.json"},
           {"optimizer.pt", "scheduler.pt", "rng_state.pth", "rng_state_{rank}.pth"}},
          sharded_by_accelerate() + Parts{{"model", kTop},
                                          {"model", "adapter_model.bin"},
                                          {"model", "adapter_model.safetensors", adapters},
                                          {"optimizer", "optimizer.pt"},
                                          {"scheduler", "scheduler.pt"},
                                          {"scaler", "scaler.pt"},
                                          {"rng", "rng_state_{rank}.pth", per_rank},
                                          {"rng", "rng_state.pth", per_rank},
                                          {"step", "trainer_state.json", json, "global_step"},
                                          {"trainer_state", "trainer_state.json", json},
                                          {"adapter_config", "adapter_config.json", json}},
          /*builds_optimizer=*/true};
}

Layout accelerate() {
  const Part generators{.key = "rng",
                        .files = "random_states_{rank}.pkl",
                        .kind = per_rank,
                        .renames = {{"python", "random_state"},
                                    {"numpy", "numpy_random_seed"},
                                    {"cpu", "torch_manual_seed"},
                                    {"cuda", "torch_cuda_manual_seed"}}};
  return {"Accelerate",
          {{generators.files}},
          sharded_by_accelerate() + Parts{{"model", kTop},
                                          {"model", "model_{n}.safetensors"},
                                          {"model", "pytorch_model_{n}.bin"},
                                          {"scheduler", "scheduler.bin"},
                                          {"scheduler", "scheduler_{n}.bin"},
                                          {"scaler", "scaler.pt"},
                                          generators,
                                          {"dataloader", "dl_state_dict.bin", per_rank},
                                          {"dataloader", "dl_state_dict_{n}.bin", per_rank},
                                          {"sampler", "sampler.bin"},
                                          {"sampler", "sampler_{n}.bin"},
                                          {"custom", "custom_checkpoint_{n}.pkl"}}};
}

// Its keys stay as Lightning has them, so that a single file and a folder give the same names.
Layout lightning() {
  return {"Lightning", {{".metadata"}, {"meta.pt"}}, {{"", kTop}, {"", "meta.pt"}}};
}

Layout verl_worker() {
  constexpr std::string_view kModel = "model_world_size_{size}_rank_{rank}.pt";
  constexpr std::string_view kExtra = "extra_state_world_size_{size}_rank_{rank}.pt";
  return {"verl",
          {{kModel}, {kExtra, "optim_world_size_{size}_rank_{rank}.pt"}},
          {{"model", kModel, shards},
           {"optimizer", "optim_world_size_{size}_rank_{rank}.pt", shards},
           {"scheduler", kExtra, checkpoint, "lr_scheduler"},
           {"rng", kExtra, per_rank, "rng", {{"python", "random"}}},
           {"dataloader", "data_{rank}.pt", per_rank}}};
}

Layout verl() {
  return {"verl",
          {{"actor/model_world_size_{size}_rank_{rank}.pt"}},
          {{"", "actor", step}, {"critic", "critic", step}, {"dataloader", "data.pt"}}};
}

Layout olmo_core() {
  constexpr std::string_view kState = "train/rank{rank}.pt";
  const Part generators{"rng",
                        kState,
                        per_rank,
                        "rng",
                        {{"python", "python.state"},
                         {"numpy", "numpy.state"},
                         {"cpu", "torch.state"},
                         {"cuda", "cuda.state"}}};
  return {"OLMo",
          {{"model_and_optim/.metadata"}, {kState}},
          {{"model", "model_and_optim", checkpoint, "model"},
           {"optimizer", "model_and_optim", checkpoint, "optim"},
           generators,
           {"step", kState, checkpoint, "global_step"},
           {"trainer_state", kState, per_rank}}};
}

const std::vector<Layout>& all_layouts() {
  static const std::vector<Layout> layouts{trainer(),     accelerate(), lightning(),
                                           verl_worker(), verl(),       olmo_core()};
  return layouts;
}

}  // namespace

const Layout* layout_of(const Directory& directory) {
  // A native checkpoint is the whole state, whatever lies beside it.
  if (directory.has(native::kIndexName)) return nullptr;
  const auto is_there = [&](std::string_view pattern) {
    return !FilePattern{pattern}.find_in(directory).empty();
  };
  for (const Layout& layout : all_layouts()) {
    if (std::ranges::all_of(layout.signs,
                            [&](const auto& any) { return std::ranges::any_of(any, is_there); }))
      return &layout;
  }
  return nullptr;
}

bool has_model_at_top(const Directory& directory) {
  // Shards count even without their index, so that opening them says what is wrong.
  constexpr std::array<std::string_view, 8> kNames{"model.safetensors",
                                                   "model.safetensors.index.json",
                                                   "model-{n}-of-{size}.safetensors",
                                                   "pytorch_model.bin",
                                                   "pytorch_model.bin.index.json",
                                                   "pytorch_model-{n}-of-{size}.bin",
                                                   "adapter_model.safetensors",
                                                   ".metadata"};
  return std::ranges::any_of(
      kNames, [&](std::string_view name) { return !FilePattern{name}.find_in(directory).empty(); });
}

bool is_key_of_a_step(std::string_view key) {
  if (const std::size_t bar = key.rfind('_'); bar != key.npos && is_number(key.substr(bar + 1)))
    key = key.substr(0, bar);
  return !key.empty() && std::ranges::any_of(all_layouts(), [&](const Layout& layout) {
    return std::ranges::count(layout.parts, key, &Part::key) > 0;
  });
}

std::optional<FilePattern::Match> FilePattern::match(std::string_view name) const {
  Match found;
  std::string_view rest = text;
  for (std::size_t open = 0; (open = rest.find('{')) != rest.npos;) {
    if (!name.starts_with(rest.substr(0, open))) return std::nullopt;
    name.remove_prefix(open);
    rest.remove_prefix(open);
    std::int64_t number = 0;
    const auto [end, error] = std::from_chars(name.data(), name.data() + name.size(), number);
    if (error != std::errc() || name.starts_with('-')) return std::nullopt;
    name.remove_prefix(end - name.data());
    (rest.starts_with("{n}")      ? found.n
     : rest.starts_with("{rank}") ? found.rank
                                  : found.size) = number;
    rest.remove_prefix(rest.find('}') + 1);
  }
  return name == rest ? std::optional(found) : std::nullopt;
}

std::vector<FilePattern::Match> FilePattern::find_in(const Directory& directory) const {
  if (const std::size_t slash = text.find('/'); slash != text.npos) {
    const std::string_view folder = text.substr(0, slash);
    if (!directory.has(folder)) return {};
    const std::string path = directory.path_of(folder);
    if (directory.files.kind(path) != PathKind::directory) return {};
    return FilePattern{text.substr(slash + 1)}.find_in(
        {directory.files, path, directory.files.list(path)});
  }
  std::vector<Match> matches;
  for (const std::string& name : directory.names) {
    if (auto found = match(name)) matches.emplace_back(*found).path = directory.path_of(name);
  }
  return matches;
}

}  // namespace shardwright::steps
