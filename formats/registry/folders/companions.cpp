#include "formats/registry/folders/companions.h"

#include <algorithm>
#include <filesystem>
#include <functional>

#include "formats/common/json/json.h"
#include "formats/common/malformed.h"
#include "formats/common/ranks/rank_files.h"
#include "formats/common/ranks/rank_part.h"
#include "formats/common/recognize/other_formats.h"
#include "formats/common/recognize/recognize.h"
#include "formats/common/zip/zip_reader.h"
#include "formats/hf/hf.h"
#include "formats/registry/open/open.h"
#include "formats/registry/open/weight_copies.h"
#include "formats/registry/registry.h"
#include "formats/registry/steps/layouts.h"
#include "formats/registry/steps/other_runs.h"
#include "formats/torch/torch_file.h"

namespace shardwright {
namespace {

constexpr int kDeepestState = 2;

using Words = std::initializer_list<std::string_view>;

bool ends_with_any(std::string_view name, Words endings) {
  return std::ranges::any_of(endings, [&](auto ending) { return name.ends_with(ending); });
}

bool contains_any(std::string_view name, Words words) {
  return std::ranges::any_of(words, [&](auto word) { return name.find(word) != name.npos; });
}

bool names_training_state(std::string_view name) {
  return contains_any(name, {"optim", "scheduler", "scaler", "sampler", "rng", "state", "adapter"});
}

// The arguments of a run, and the model again for another framework or in another precision.
bool is_optional_name(std::string_view name) {
  if (names_training_state(name)) return false;
  return name == "training_args.bin" || name == "config.json" || name.starts_with("tf_model") ||
         name.starts_with("consolidated") || contains_any(name, {".fp16", ".fp32", ".bf16"});
}

// Whether the name has the extension of a format that is read, and that holds any data or does not.
bool has_extension_of(std::string_view name, bool is_for_any_data) {
  const Format* format = all_formats().by_extension(name);
  return format != nullptr && format->is_for_any_data == is_for_any_data;
}

bool names_checkpoint_file(std::string_view name) {
  if (!has_extension_of(name, /*is_for_any_data=*/false)) return name.ends_with(".pth.tar");
  return holds_state_by_name(name) >= HoldsState::usually || names_training_state(name) ||
         is_optional_name(name);
}

// State that may have to be taken as mere bytes.
bool names_opaque_file(std::string_view name) {
  return has_extension_of(name, /*is_for_any_data=*/true) ||
         ends_with_any(name, {".pkl", ".pickle"}) ||
         (name.ends_with(".msgpack") && names_training_state(name));
}

// Runs `look`, and lets its errors through only if the name is one of state. Anything else in the
// folder, such as lost+found or a growing log, need not be readable.
void look_at(std::string_view name, const std::function<void()>& look) {
  const bool is_state =
      names_training_state(name) || names_checkpoint_file(name) || names_opaque_file(name);
  try {
    look();
  } catch (const IoError&) {
    if (is_state) throw;
  } catch (const FormatError&) {
    if (is_state) throw;
  }
}

// The folder of a step is a checkpoint of its own. Hubs keep a model's first form in "original".
bool names_another_checkpoint(std::string_view name) {
  const std::string form = without_numbers(name);
  return name == "original" || form == "*" ||
         (form.find('*') != form.npos &&
          contains_any(form, {"checkpoint", "ckpt", "step", "epoch", "iter"}));
}

bool is_torch_script(const File& file) try {
  const ZipReader zip(file, 0, file.size());
  return std::ranges::any_of(zip.records(), [](const ZipRecord& record) {
    return record.name.ends_with("constants.pkl");
  });
} catch (const FormatError&) {
  return false;  // Whoever opens it reports the damage.
}

bool holds_shards(const File& file) try {
  return std::ranges::any_of(rank_parts(open_torch_file(file).root),
                             [](const RankPart* part) { return !part->is_whole(); });
} catch (const FormatError&) {
  return false;
}

// What a file is, by its content where that tells and else by its name. Nothing if it is no state.
std::optional<Companion::Kind> kind_of_file(const File& file, std::string_view name) {
  using enum Companion::Kind;
  const std::string head = read_head(file);
  if (name.ends_with(".json")) return file.size() <= kLargestJsonState ? json : opaque;
  const bool is_named_as_state = names_checkpoint_file(name);
  const Format* format = all_formats().by_content(file, head);
  // With the name of a checkpoint, an archive of any content is opened as torch.save's.
  if ((format != nullptr && !format->is_for_any_data) ||
      (is_torch_file(head) && (is_named_as_state || name.ends_with(".bin"))) ||
      (format != nullptr && is_named_as_state)) {
    if (is_zip(head) && is_torch_script(file)) return std::nullopt;
    return checkpoint;
  }
  if (format != nullptr && format->holds_only_tensors != nullptr &&
      format->holds_only_tensors(file))
    return checkpoint;
  const bool is_named_as_data = names_opaque_file(name);
  if (!is_named_as_state && !is_named_as_data) return std::nullopt;
  const bool is_known = is_named_as_data || !describe_other_file(file).empty();
  return is_known && !is_no_checkpoint(head) ? opaque : unusable;
}

// Goes through the checkpoint's folder and a few levels below it. A name is "taken" once it is
// known to be part of the checkpoint or of a companion.
class CompanionFinder {
 public:
  CompanionFinder(Store& files, const Catalog& catalog, const std::set<std::string>& opened)
      : files_(files), catalog_(catalog), top_(catalog.surroundings.folder) {
    // A checkpoint may have files in subfolders, as Megatron's does, with more state beside them.
    for (const std::string& path : opened) {
      const auto name = std::filesystem::path(path).lexically_relative(top_);
      if (name.empty() || *name.begin() == "..") continue;
      taken_.insert(name);
      folders_.insert(name.parent_path());
    }
  }

  std::vector<Companion> find() && {
    release_named_as_copies(files_.list(top_));
    for (const std::string& name : catalog_.copies) add(name, Companion::Kind::checkpoint, true);
    if (is_step()) add_exported_weights();
    taken_.erase("training_args.bin");  // A step looks into it, and takes nothing from it.
    for (const std::string& folder : folders_) look_into(folder);
    std::ranges::sort(found_, {}, &Companion::name);
    return std::move(found_);
  }

 private:
  static std::string name_in(const std::string& folder, const std::string& name) {
    return std::filesystem::path(folder) / name;
  }
  std::string path_of(const std::string& name) const {
    return name.empty() ? top_ : path_inside(top_, name, top_);
  }
  void add(const std::string& name, Companion::Kind kind, bool is_optional) {
    found_.push_back({name, path_of(name), kind, is_optional});
    taken_.insert(name);
  }

  // Data files are not opened with the catalog, nor is an index that another rank has read. So
  // those are known by their names.
  bool is_of_checkpoint(const std::string& folder, const std::string& name) const {
    // A step's parts in subfolders may each have another format than its model.
    if (is_step() && !folder.empty() &&
        (all_formats().is_data_file(name) || name == "adapter_config.json"))
      return true;
    // Of the files at the top, only those that the step has opened or listed are its own.
    if (is_step() && !all_formats().is_data_file(name)) return false;
    const Format* format = all_formats().named(catalog_.format);
    return format != nullptr && format->is_data_file != nullptr &&
           (format->is_data_file(name) || format->entry_point(name) != EntryPoint::no);
  }

  void look_into(const std::string& folder) {
    const std::vector<std::string> names = files_.list(path_of(folder));
    // Indexes come first, since they stand for the files that they list.
    for (const std::string& name : names) {
      if (name.find(".index.") != name.npos && name.ends_with(".json")) add_index(folder, name);
    }
    const std::string latest = folder.empty() ? latest_among(names) : "";
    for (const std::string& name : names) {
      const std::string relative = name_in(folder, name);
      if (name.starts_with('.') || taken_.contains(relative) || is_of_checkpoint(folder, name))
        continue;
      look_at(name, [&] {
        const PathKind kind = files_.kind(path_of(relative));
        if (kind == PathKind::file) add_file(folder, name, names);
        // A link that leads nowhere stands for state that is lost.
        if (kind == PathKind::missing && names_checkpoint_file(name) && !is_optional_name(name))
          add(relative, Companion::Kind::unusable, false);
        // Beside a checkpoint that is itself in a subfolder, the other subfolders are other steps.
        if (kind != PathKind::directory) return;
        if (is_step() ? has_part_of_step(relative) : folders_.size() > 1) return;
        // verl exports the model into this one.
        if (is_step() && name == "huggingface") return add_if_checkpoint(relative);
        if (path_of(relative) == latest) return add(relative, Companion::Kind::checkpoint, false);
        look_below(relative, kDeepestState);
      });
    }
  }

  // A subfolder is one checkpoint, or has files of state, such as "ema/model.pt". Here only a
  // file's name makes it state, since subfolders hold many other things.
  void look_below(const std::string& folder, int levels) {
    const std::string own = std::filesystem::path(folder).filename();
    if (names_another_checkpoint(own)) return;
    const std::vector<std::string> names = files_.list(path_of(folder));
    if (!all_formats().checkpoint_names(names).empty() ||
        std::ranges::any_of(names, [](auto& name) { return all_formats().is_data_file(name); }))
      return add(folder, Companion::Kind::checkpoint, false);
    if (!names_training_state(own) &&
        contains_any(own, {"data", "cache", "log", "sample", "wandb"}))
      return;
    for (const std::string& name : names) {
      const std::string relative = name_in(folder, name);
      if (name.starts_with('.') || taken_.contains(relative)) continue;
      look_at(name, [&] {
        const PathKind kind = files_.kind(path_of(relative));
        const bool is_named_as_weights =
            has_extension_of(name, /*is_for_any_data=*/true) &&
            (names_training_state(name) ||
             contains_any(name, {"model", "weights", "params", "ema."}));
        if (kind == PathKind::file && (names_checkpoint_file(name) || is_named_as_weights))
          add_file(folder, name, names);
        if (kind == PathKind::directory && levels > 1) look_below(relative, levels - 1);
      });
    }
  }

  bool is_step() const { return !catalog_.tool.empty(); }

  bool has_part_of_step(const std::string& folder) const {
    return std::ranges::any_of(folders_, [&](const std::string& one) {
      return one == folder || one.starts_with(folder + '/');
    });
  }

  void add_if_checkpoint(const std::string& folder) {
    if (!all_formats().checkpoint_names(files_.list(path_of(folder))).empty())
      add(folder, Companion::Kind::checkpoint, true);
  }

  // Beside the shards that they resume from, some tools write the weights for from_pretrained().
  void add_exported_weights() {
    const Directory folder{files_, top_, files_.list(top_)};
    if (!steps::has_model_at_top(folder)) return;
    for (const std::string& name : all_formats().checkpoint_names(folder.names)) {
      if (taken_.contains(name)) continue;
      name.ends_with(".index.json") ? add_index("", name, true)
                                    : add(name, Companion::Kind::checkpoint, true);
    }
  }

  // These were opened only to be compared with the checkpoint.
  void release_named_as_copies(const std::vector<std::string>& names) {
    const std::vector<std::string> own = all_formats().checkpoint_names(names);
    for (const std::string& name : names) {
      if (!own.empty() && are_named_as_copies(own[0], name) && std::ranges::count(own, name) == 0)
        taken_.erase(name);
    }
  }

  // Transformers' Trainer has DeepSpeed's folder beside the weights, under the name in `latest`.
  std::string latest_among(const std::vector<std::string>& names) const try {
    return latest_in({files_, top_, names});
  } catch (const FormatError&) {
    return {};  // That folder is large, and often left out of a copy.
  }

  void add_index(const std::string& folder, const std::string& name, bool is_optional = false) {
    const std::string relative = name_in(folder, name);
    if (taken_.contains(relative)) return;
    std::set<std::string> listed;
    try {
      for (auto& place : hf::read_weight_map(*files_.open(path_of(relative))))
        listed.insert(name_in(folder, place.file));
    } catch (const FormatError&) {
      return add(relative, Companion::Kind::checkpoint, false);
    }
    // A download of one format often brings the other format's index along, without its files.
    const auto is_there = [&](const std::string& file) {
      return files_.kind(path_inside(top_, file, path_of(relative))) == PathKind::file;
    };
    if (std::ranges::any_of(listed, is_there))
      add(relative, Companion::Kind::checkpoint, is_optional || is_optional_name(name));
    taken_.merge(listed);
  }

  void add_file(const std::string& folder, const std::string& name,
                const std::vector<std::string>& neighbours) {
    if (name.ends_with(".json") && !names_training_state(name) && name != "config.json") return;
    if (name.find(".index.") != name.npos) return;
    const auto file = files_.open(path_of(name_in(folder, name)));
    const auto kind = kind_of_file(*file, name);
    if (!kind || (kind == Companion::Kind::unusable && is_optional_name(name))) return;
    const std::string form = without_numbers(name);
    if (kind != Companion::Kind::checkpoint || form == name || !holds_shards(*file))
      return add(name_in(folder, name), *kind, is_optional_name(name));
    // One rank's shards can only be read together with those of the others.
    for (const std::string& other : neighbours) {
      if (without_numbers(other) == form) taken_.insert(name_in(folder, other));
    }
    add(name_in(folder, form), *kind, false);
  }

  Store& files_;
  const Catalog& catalog_;
  const std::string& top_;
  // These two hold names relative to `top_`.
  std::set<std::string> folders_{""};
  std::set<std::string> taken_;
  std::vector<Companion> found_;
};

}  // namespace

std::vector<Companion> find_companions(Store& files, const Catalog& catalog,
                                       const std::set<std::string>& opened) {
  return CompanionFinder(files, catalog, opened).find();
}

Catalog open_plain_companion(Store& files, const Companion& companion) {
  const auto file = files.open(companion.path);
  if (companion.kind == Companion::Kind::unusable) refuse_unknown_file(*file);
  Catalog catalog;
  if (companion.kind == Companion::Kind::json) {
    catalog.root = read_json_state(*file);
    return catalog;
  }
  try {
    // A zip's structure shows whether it is complete.
    if (is_zip(read_head(*file))) const ZipReader zip(*file, 0, file->size());
  } catch (const Malformed& fault) {
    fault.blame(file->path());
  }
  StoredView bytes{.source = Source{.file = file->as_source()}, .strides = {1}};
  catalog.root = Dict{{"bytes", StoredTensor(make_entry(DType::uint8, {file->size()}, bytes))}};
  return catalog;
}

}  // namespace shardwright
