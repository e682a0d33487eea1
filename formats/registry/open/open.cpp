#include "formats/registry/open/open.h"

#include <fnmatch.h>

#include <algorithm>
#include <filesystem>

#include "formats/common/publish/lineage.h"
#include "formats/common/publish/replacement.h"
#include "formats/common/publish/step_names.h"
#include "formats/common/recognize/other_formats.h"
#include "formats/common/recognize/recognize.h"
#include "formats/native/native.h"
#include "formats/native/tables.h"
#include "formats/registry/open/model_folder.h"
#include "formats/registry/registry.h"
#include "formats/registry/steps/open_step.h"
#include "formats/registry/steps/other_runs.h"
#include "formats/store/paths.h"
#include "formats/store/urls.h"
#include "formats/torch/pickled_modules.h"
#include "formats/torch/torch_set.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

Catalog open_file(const OpenContext& context, const std::string& path) {
  const auto file = context.files.open(path);
  const std::string head = read_head(*file);
  for (const Format& format : all_formats()) {
    if (format.recognize == nullptr || format.recognize(*file, head) == Recognized::no) continue;
    if (auto catalog = format.open_file(context, *file)) {
      catalog->surroundings.opened_by = file->as_source();
      return *std::move(catalog);
    }
  }
  refuse_unknown_file(*file);
}

[[noreturn]] void refuse_directory(const Directory& directory) {
  const std::string path = printable(directory.path);
  if (directory.names.empty())
    fail<FormatError>("{}: not a checkpoint: the directory is empty", path);
  if (const std::vector<OtherStep> steps = other_steps_in(directory); !steps.empty()) {
    fail<FormatError>(
        "{}: not a checkpoint, but a training tool's run folder; give the path of a step, such as "
        "{}",
        path, quote(steps.back().name));
  }
  if (const std::string what = describe_other_directory(directory); !what.empty())
    fail<FormatError>("{}: not a checkpoint in a known format: {}", path, what);
  fail<FormatError>(
      "{}: not a checkpoint, or one that was never finished: it has no index.h5, .metadata, "
      "safetensors index, model weights file or per-rank files. It holds {}",
      path, list_briefly(directory.names));
}

// A directory with one checkpoint. Looks for the surest sign first: an entry point, a layout that
// some format knows, and last a set of files that are numbered like ranks.
Catalog open_single(const OpenContext& context, const Directory& directory) {
  // The subfolders of a tool's step come here without passing open_directory().
  refuse_interrupted_replacement(directory);
  if (!all_formats().checkpoint_names(directory.names).empty())
    return open_model_folder(context, directory, open_file);
  for (const Format& format : all_formats()) {
    if (format.open_directory == nullptr) continue;
    if (auto catalog = format.open_directory(context, directory)) return *std::move(catalog);
  }
  const Format* format = all_formats().by_rank_files(directory.names);
  if (format == nullptr) refuse_directory(directory);
  return format->open_rank_files(context, directory.paths_of(format->rank_files(directory.names)),
                                 directory.path);
}

// Before that come the steps of a run, the layout of a tool's step, and a `latest` file.
Catalog open_directory(const OpenContext& context, const std::string& path, StepScope scope,
                       bool follows_latest = true) {
  const Directory directory{context.files, path, context.files.list(path)};
  refuse_interrupted_replacement(directory);
  if (const std::string step = newest_step_of(directory); !step.empty())
    return open_checkpoint(context.files, step, context.payload, scope);
  if (auto step = open_step(context, directory, scope, {open_file, open_single}))
    return *std::move(step);
  // One level only, since a link could lead back here.
  if (follows_latest && all_formats().checkpoint_names(directory.names).empty()) {
    if (const std::string latest = latest_in(directory); !latest.empty())
      return open_directory(context, latest, scope, false);
  }
  return open_single(context, directory);
}

bool is_emptied(Store& files, const std::string& path) {
  return is_url(path) && files.list(path).empty() && files.kind(path) != PathKind::file;
}

bool has_wildcard(std::string_view path) { return path.find_first_of("*?[") != path.npos; }

// The paths that exist and match a pattern of the shell.
std::vector<std::string> expand_wildcards(Store& files, const std::string& pattern) {
  if (files.kind(pattern) != PathKind::missing) return {pattern};
  std::filesystem::path own(pattern);
  if (!own.has_filename()) own = own.parent_path();
  if (!has_wildcard(pattern)) return {};
  std::vector<std::string> paths;
  for (const std::string& directory : expand_wildcards(files, parent_directory(pattern))) {
    if (files.kind(directory) != PathKind::directory) continue;
    for (const std::string& name : files.list(directory)) {
      if (fnmatch(own.filename().c_str(), name.c_str(), FNM_PERIOD) != 0) continue;
      paths.push_back(std::filesystem::path(directory) / name);
    }
  }
  return paths;
}

Catalog open_matches(const OpenContext& context, const std::string& pattern, StepScope scope) {
  const std::vector<std::string> paths = expand_wildcards(context.files, pattern);
  if (paths.empty()) fail<IoError>("{}: no file has this name or matches it", printable(pattern));
  std::vector<std::string> names;
  for (const std::string& path : paths) names.emplace_back(base_name(path));
  const Format* format = all_formats().by_rank_files(names);
  if (format != nullptr && format->rank_files(names).size() == names.size())
    return format->open_rank_files(context, paths, pattern);
  if (paths.size() == 1) return open_checkpoint(context.files, paths[0], context.payload, scope);
  // A user gives torch.save's files any name at all.
  return open_torch_ranks(context, paths, pattern);
}

}  // namespace

Catalog open_checkpoint(Store& files, const std::string& given_path, PayloadReader& payload,
                        StepScope scope) {
  const OpenContext context{files, payload};
  const std::string path = expand_path(given_path);
  const PathKind kind = files.kind(path);
  Catalog catalog = kind == PathKind::directory ? open_directory(context, path, scope)
                    : kind == PathKind::missing && has_wildcard(path)
                        ? open_matches(context, path, scope)
                        : open_file(context, path);
  catalog.surroundings.folder = kind == PathKind::directory ? path : parent_directory(path);
  list_pickled_modules(catalog);
  return catalog;
}

std::vector<std::string> without_unfinished_steps(const Directory& run) {
  const auto is_finished = [&](const std::string& path) {
    try {
      const Directory step{run.files, path, run.files.list(path)};
      // Where a file is copied into place, an index may be there in part.
      return !all_formats().checkpoint_names(step.names).empty() &&
             !find_native_checkpoint(step).is_damaged;
    } catch (const IoError&) {
      run.files.refresh();
      if (run.files.kind(path) != PathKind::missing) throw;
      return false;
    }
  };
  std::vector<std::string> names = run.names;
  for (const std::string& name : run.names) {
    const std::optional<StepMark> mark = StepMark::named(name);
    if (mark && run.has(mark->step) && !is_finished(run.path_of(mark->step)))
      std::erase(names, mark->step);
  }
  return names;
}

std::vector<std::string> without_emptied_steps(const Directory& run) {
  std::vector<std::string> names = run.names;
  if (!is_url(run.path)) return names;
  overlap_requests(run.path, names.size(), [&](std::size_t i) {
    if (steps_among({names[i]}).empty() && !is_set_aside(names[i])) return;
    if (is_emptied(run.files, run.path_of(names[i]))) names[i].clear();
  });
  std::erase(names, "");
  return names;
}

std::string newest_step_of(const Directory& run) {
  const std::vector<std::string> names =
      without_steps_left_behind(run.files, run.path, without_unfinished_steps(run));
  const std::string& path = run.path;
  std::vector<SavedStep> steps = steps_among(names);
  while (!steps.empty() && is_emptied(run.files, run.path_of(steps.back().name))) steps.pop_back();
  if (steps.empty()) return {};
  std::vector<std::string> found = all_formats().checkpoint_names(names);
  found.push_back(steps.back().name);
  return path_inside(path, only_checkpoint(found, path), path);
}

std::string newest_step_in(Store& files, const std::string& path) {
  if (files.kind(path) != PathKind::directory) return path;
  const std::string step = newest_step_of({files, path, files.list(path)});
  return step.empty() ? path : step;
}

std::string read_shared_index(const Directory& directory) {
  const std::vector<std::string> found = all_formats().checkpoint_names(directory.names);
  if (found != std::vector<std::string>{native::kIndexName} ||
      !steps_among(directory.names).empty())
    return {};
  const std::unique_ptr<File> index = directory.open(native::kIndexName);
  std::optional<std::string> tables = read_native_tables(*index);
  return tables ? native::shorten_tables(*std::move(tables), index->path()) : "";
}

Catalog open_shared_index(std::string_view index, const std::string& directory) {
  Catalog catalog =
      open_shortened_tables(index, path_inside(directory, native::kIndexName, directory));
  catalog.surroundings.folder = directory;
  return catalog;
}

}  // namespace shardwright
