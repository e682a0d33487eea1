#include "formats/registry/steps/other_runs.h"

#include <algorithm>
#include <array>
#include <set>

#include "formats/common/recognize/recognize.h"
#include "formats/megatron/megatron.h"
#include "formats/native/tables.h"
#include "formats/registry/steps/layouts.h"
#include "formats/registry/steps/open_step.h"
#include "formats/torch/torch_file.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

using steps::FilePattern;

struct Naming {
  std::string_view pattern;
  bool is_counted = false;
};

constexpr std::array kNamings{
    Naming{"checkpoint-{n}"},        // Trainer
    Naming{"checkpoint_{n}", true},  // Accelerate
    Naming{"epoch_{n}", true},       // Accelerate's examples
    Naming{"step-{n}"},              // torchtitan
    Naming{"global_step_{n}"},       // verl
    Naming{"step{n}"},               // OLMo
};
constexpr std::string_view kLightningEnding = ".ckpt";

// A step that has none of these was cut short, if it is of a known tool at all.
constexpr std::array<std::string_view, 5> kWrittenLast{"trainer_state.json",
                                                       "random_states_{rank}.pkl", ".metadata",
                                                       ".metadata.json", native::kIndexName};

// Lightning's names are the user's choice, as "last.ckpt" is, so only the content tells the step.
// Gives -1 if it has none.
std::int64_t lightning_step(const Directory& run, const std::string& name) try {
  std::string path = run.path_of(name);
  if (run.files.kind(path) == PathKind::directory) path = path_inside(path, "meta.pt", path);
  if (run.files.kind(path) != PathKind::file) return -1;
  const Value root = open_torch_file(*run.files.open(path)).root;
  if (!root.is<Dict>() || !root.as<Dict>().contains("pytorch-lightning_version")) return -1;
  const Value* step = root.as<Dict>().find("global_step");
  return step != nullptr && step->is<std::int64_t>() ? step->as<std::int64_t>() : -1;
} catch (const FormatError&) {
  return -1;
}

// Lightning calls a file "last-v2.ckpt" if earlier ones have taken the name.
std::int64_t version_of(std::string_view name) {
  const auto match =
      FilePattern{"-v{n}.ckpt"}.match(name.substr(std::min(name.rfind("-v"), name.size())));
  return match ? match->n.value_or(0) : 0;
}

// verl notes its newest whole step beside the steps.
bool is_noted_as_whole(const Directory& run, std::int64_t number) {
  return run.has(megatron::kTrackerName) &&
         number <= std::strtoll(read_tag(*run.open(megatron::kTrackerName)).c_str(), nullptr, 10);
}

}  // namespace

std::vector<OtherStep> other_steps_in(const Directory& run) {
  std::vector<OtherStep> found;
  std::set<std::string_view> patterns;
  const auto add = [&](OtherStep step, std::string_view own_pattern) {
    patterns.insert(own_pattern);
    found.push_back(std::move(step));
  };
  for (const std::string& name : run.names) {
    if (name.ends_with(kLightningEnding)) add({name, lightning_step(run, name)}, kLightningEnding);
    for (const Naming& naming : kNamings) {
      if (const auto match = FilePattern{naming.pattern}.match(name))
        add({name, match->n.value_or(0), naming.is_counted}, naming.pattern);
    }
  }
  if (patterns.size() > 1) return {};
  // One whose step is not known may be the newest.
  std::ranges::stable_sort(found, {}, [](const OtherStep& step) {
    return std::tuple(step.number < 0, step.number, version_of(step.name));
  });
  return found;
}

std::string latest_in(const Directory& run) {
  for (const std::string_view name : {"latest", megatron::kTrackerName}) {
    if (!run.has(name) || run.files.kind(run.path_of(name)) != PathKind::file) continue;
    const auto file = run.open(name);
    std::string tag = read_tag(*file);
    if (name == megatron::kTrackerName) {
      // verl writes Megatron's file too, and names its steps otherwise.
      if (run.has("global_step_" + tag)) return run.path_of("global_step_" + tag);
      if (tag != megatron::kRelease) tag = fmt::format("iter_{:0>7}", tag);
    }
    if (run.has(tag)) return run.path_of(tag);
    fail<FormatError>("{}: names {}, which is not beside it", printable(file->path()), quote(tag));
  }
  return {};
}

// Those after the one that the tracker names are unfinished, or of a run that has gone back.
std::vector<OtherStep> tracked_steps_in(const Directory& run) {
  const FilePattern pattern{"iter_{n}"};
  std::vector<OtherStep> found;
  for (const std::string& name : run.names) {
    if (const auto match = pattern.match(name)) found.push_back({name, match->n.value_or(0)});
  }
  if (found.empty()) return found;
  std::ranges::sort(found, {}, &OtherStep::number);
  const auto latest = std::ranges::find(found, base_name(latest_in(run)), &OtherStep::name);
  found.erase(latest == found.end() ? found.begin() : latest + 1, found.end());
  return found;
}

void require_sure_order(const Directory& run, const std::vector<OtherStep>& steps,
                        const OtherStep& chosen) {
  const auto refuse = [&](const OtherStep& step, std::string_view why) {
    fail<FormatError>(
        "{}: {}, so it is not known which step is the newest. Put that right, or give the path of "
        "one as init_from",
        printable(run.path_of(step.name)), why);
  };
  for (const OtherStep& step : steps) {
    if (step.number < 0) refuse(step, "is damaged, or is no checkpoint of Lightning's");
    const auto is_earlier_run = [&](const OtherStep& other) {
      return other.name.starts_with("last") && version_of(other.name) < version_of(step.name) &&
             other.number > step.number;
    };
    if (step.name.starts_with("last") && std::ranges::any_of(steps, is_earlier_run))
      refuse(step, "is of a later run than a checkpoint beside it that has more steps");
  }
  const std::string state = path_inside(run.path_of(chosen.name), "trainer_state.json", run.path);
  if (!chosen.name.starts_with("checkpoint-") || run.files.kind(state) != PathKind::file) return;
  const Value root = read_long_json(*run.files.open(state));
  const Value* step = root.is<Dict>() ? root.as<Dict>().find("global_step") : nullptr;
  if (step != nullptr && *step != Value(chosen.number))
    refuse(chosen, fmt::format("its trainer_state.json is of step {}", repr(*step)));
}

std::vector<std::string> steps_under_other_names(const Directory& run) {
  std::vector<std::string> names;
  for (const std::string& name : run.names) {
    const auto names_it = [&](const Naming& naming) {
      return FilePattern{naming.pattern}.match(name).has_value();
    };
    if (name.find('.') != name.npos || std::ranges::any_of(kNamings, names_it)) continue;
    const std::string path = run.path_of(name);
    try {
      if (run.files.kind(path) == PathKind::directory &&
          steps::layout_of({run.files, path, run.files.list(path)}) != nullptr)
        names.push_back(name);
    } catch (const IoError&) {
      // A folder such as lost+found need not be readable.
    }
  }
  return names;
}

bool is_counted_name(std::string_view name) {
  return std::ranges::any_of(kNamings, [&](const Naming& naming) {
    return naming.is_counted && FilePattern{naming.pattern}.match(name);
  });
}

std::int64_t step_in_other_name(std::string_view name) {
  for (const Naming& naming : kNamings) {
    const auto match = FilePattern{naming.pattern}.match(name);
    if (match && !naming.is_counted) return match->n.value_or(-1);
  }
  return -1;
}

OtherStep::State state_of(const Directory& run, const OtherStep& step) {
  using enum OtherStep::State;
  const std::string path = run.path_of(step.name);
  const bool is_lightnings = step.name.ends_with(kLightningEnding);
  if (is_lightnings && step.number >= 0) return known;
  if (run.files.kind(path) != PathKind::directory) return unknown;
  const Directory folder{run.files, path, run.files.list(path)};
  if (is_lightnings) {
    return folder.has("meta.pt") || folder.has(native::kIndexName) ? unknown : unfinished;
  }
  const auto is_there = [&](std::string_view pattern) {
    return !FilePattern{pattern}.find_in(folder).empty();
  };
  const bool is_finished = step.name.starts_with("global_step_")
                               ? is_noted_as_whole(run, step.number)
                               : std::ranges::any_of(kWrittenLast, is_there);
  if (!is_finished) return unfinished;
  const bool is_titans = step.name.starts_with("step-") && folder.has(".metadata");
  return is_titans || steps::layout_of(folder) != nullptr ? known : unknown;
}

}  // namespace shardwright
