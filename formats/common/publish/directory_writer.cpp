#include "formats/common/publish/directory_writer.h"

#include <algorithm>
#include <set>

#include "formats/common/publish/step_names.h"
#include "formats/common/recognize/recognize.h"
#include "formats/dcp/dcp.h"
#include "shard/binary.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

// The file by which a reader finds a checkpoint that we write.
bool is_index_name(const std::string& name) {
  return name == ".metadata" || name == "model.safetensors" ||
         name == "model.safetensors.index.json" || name == rank_file_name(0);
}

bool have_equal_bytes(Store& files, const std::string& first, const std::string& second) {
  constexpr std::int64_t kStep = 1 << 20;
  if (files.kind(first) == PathKind::directory) {
    return std::ranges::all_of(files.list(first), [&](const std::string& name) {
      return have_equal_bytes(files, path_inside(first, name, first),
                              path_inside(second, name, second));
    });
  }
  if (files.kind(second) != PathKind::file) return false;
  const auto a = files.open(first);
  const auto b = files.open(second);
  if (a->size() != b->size()) return false;
  for (std::int64_t at = 0; at < a->size(); at += kStep) {
    const std::int64_t size = std::min(kStep, a->size() - at);
    if (a->read_string(at, size) != b->read_string(at, size)) return false;
  }
  return true;
}

// Whether `staged` is a folder with a new file for everything in the folder `old`.
bool renews_folder(Store& files, const std::string& staged, const std::string& old) {
  return files.kind(staged) == PathKind::directory &&
         std::ranges::includes(files.list(staged), files.list(old));
}

// Such as model.fp16.safetensors, which from_pretrained(variant="fp16") reads, or its index.
bool is_variant_name(std::string_view name) {
  const auto lies_between = [&](std::string_view start, std::string_view end) {
    return name.size() > start.size() + end.size() && name.starts_with(start) &&
           name.ends_with(end);
  };
  return lies_between("model.", ".safetensors") || lies_between("pytorch_model.", ".bin") ||
         lies_between("model.safetensors.index.", ".json") ||
         lies_between("pytorch_model.bin.index.", ".json");
}

// Whether Transformers or Diffusers may read this file where model.safetensors is meant.
bool is_other_model_weights(std::string_view name) {
  return name == "pytorch_model.bin" || name == "pytorch_model.bin.index.json" ||
         is_variant_name(name) ||
         (name.starts_with("diffusion_pytorch_model") &&
          (name.ends_with(".safetensors") || name.ends_with(".bin")));
}

// Many programs keep settings of their own in a config.json.
bool is_model_config(Store& files, const std::string& path) {
  constexpr std::int64_t kLongest = 16 << 20;
  if (files.kind(path) != PathKind::file) return false;
  const auto file = files.open(path);
  return file->read_string(0, std::min(file->size(), kLongest)).find("\"model_type\"") !=
         std::string::npos;
}

}  // namespace

DirectoryWriter::DirectoryWriter(const WriteRequest& request, std::string format)
    : request(request), format_(std::move(format)), publication_(request, request.path, {}) {}

std::string DirectoryWriter::path_of(std::string_view name) const {
  return path_inside(publication_.hidden().path(kStagingSuffix), name, request.path);
}

std::string DirectoryWriter::final_path(std::string_view name) const {
  return path_inside(request.path, name, request.path);
}

void DirectoryWriter::write_small_file(Store& files, std::string_view name,
                                       std::string_view bytes) const {
  const auto file = files.create(path_of(name), 0);
  if (preparation.is_private) files.set_permissions(path_of(name), Permissions::owner_only());
  file->write(0, bytes_of(bytes));
  file->finish(request.sync);
}

void DirectoryWriter::prepare(Store& files) {
  const PathKind kind = files.kind(request.path);
  if (kind != PathKind::missing && kind != PathKind::directory) {
    fail<UsageError>("{}: already exists, and is not the directory that this format needs",
                     printable(request.path));
  }
  std::vector<std::string> staying;
  if (kind == PathKind::directory) {
    clear_ended_writes(files, request.path, files.list(request.path));
    const DirectoryLock lock(files, request.path);
    staying = find_old(files, lock);
  }
  publication_.require_empty(staying);
  examine(files, staying);
  const auto permissions = narrowest_permissions(files, request.path, old_.names);
  preparation.is_private = permissions && permissions->is_private();
  publication_.begin(files);
  files.make_directories(publication_.hidden().path(kStagingSuffix));
}

std::vector<std::string> DirectoryWriter::find_old(Store& files, const DirectoryLock& lock) {
  std::vector<std::string> names = without_bookkeeping(settled_names(files, lock));
  if (names != names_) old_ = replaced_checkpoint(files, request, format_, names);
  names_ = names;
  if (!old_.names.empty() && !request.overwrite) publication_.refuse_existing();
  const std::set<std::string> old(old_.names.begin(), old_.names.end());
  std::erase_if(names, [&](const std::string& name) { return old.contains(name); });
  refuse_rivals(names);
  return names;
}

// A reader that is given the directory must find the new checkpoint in it.
void DirectoryWriter::refuse_rivals(const std::vector<std::string>& staying) const {
  // PyTorch saves over a DCP checkpoint whatever lies beside it, and none of that is made worse.
  if (format_ == "dcp" && old_.format == "dcp") return;
  const bool is_in_place = is_same_file(request.source, request.path);
  // A conversion in place cannot replace weights of another name, and their owner goes on reading
  // them. Mistral's folders are meant to have both.
  std::vector<std::string> unreplaced;
  if (is_in_place && old_.names.empty()) unreplaced = checkpoint_names(staying);
  std::erase(unreplaced, "consolidated.safetensors");
  const auto misleads_owner = [&](const std::string& name) {
    // from_pretrained() applies the adapter to whatever weights lie beside it.
    if (name == "adapter_config.json") return !is_in_place || old_.names.empty();
    return std::ranges::count(unreplaced, name) > 0 ||
           (is_other_model_weights(name) &&
            (request.weights_dtype || !is_same_file(request.source, final_path(name))));
  };
  std::vector<std::string> rivals;
  for (const std::string& name : staying) {
    const bool is_index = name == "index.h5" || name == ".metadata" ||
                          name == "model.safetensors" || name.ends_with(".safetensors.index.json");
    if (is_index || (format_ == "hf" && misleads_owner(name))) rivals.push_back(name);
  }
  if (old_.format != format_) {
    for (const SavedStep& step : steps_among(staying)) rivals.push_back(step.name);
  }
  refuse_beside(rivals);
}

void DirectoryWriter::refuse_beside(const std::vector<std::string>& names) const {
  if (names.empty()) return;
  fail<UsageError>(
      "{}: holds {}, which would be read with the new checkpoint or in its place; move that away, "
      "or write to a new path",
      printable(request.path), list_briefly(names));
}

// The index comes last. A listing may not show yet what other hosts have written.
std::vector<std::string> DirectoryWriter::staged_names(
    Store& files, const std::vector<std::string>& data_files) const {
  std::set<std::string> all(data_files.begin(), data_files.end());
  for (std::string& name :
       without_bookkeeping(files.list(publication_.hidden().path(kStagingSuffix))))
    all.insert(std::move(name));
  std::vector<std::string> names(all.begin(), all.end());
  std::stable_partition(names.begin(), names.end(), std::not_fn(is_index_name));
  return names;
}

// For a file that has the name of a new one, though the old checkpoint's index does not list it.
void DirectoryWriter::require_replaceable(Store& files, const std::string& name,
                                          bool is_data) const {
  if (!request.overwrite) publication_.refuse_existing();
  const bool is_model_folder = old_.format == "hf" || old_.format == "bin" ||
                               is_model_config(files, final_path("config.json"));
  if ((is_data || is_model_folder) && (files.kind(final_path(name)) != PathKind::directory ||
                                       renews_folder(files, path_of(name), final_path(name))))
    return;
  fail<UsageError>(
      "{}: holds {}, which is no part of a checkpoint, but the new one has a file of that name; "
      "move it away, or write to a new path",
      printable(request.path), quote(name));
}

Replacement DirectoryWriter::plan(Store& files, const std::vector<std::string>& data_files) const {
  const std::set<std::string> old(old_.names.begin(), old_.names.end());
  const std::set<std::string> data(data_files.begin(), data_files.end());
  Replacement plan{.leaving = old_.names};
  if (!old.empty()) plan.old_index = old_.names.front();
  bool reuses_a_name = false;
  for (std::string& name : staged_names(files, data_files)) {
    const bool exists = std::ranges::binary_search(names_, name);
    if (exists && !old.contains(name)) {
      if (!data.contains(name) && have_equal_bytes(files, path_of(name), final_path(name)))
        continue;
      require_replaceable(files, name, data.contains(name));
      plan.leaving.push_back(name);
    }
    reuses_a_name = reuses_a_name || (exists && name != plan.old_index);
    plan.arriving.push_back(std::move(name));
  }
  // One rename does it if there is one file, or if the old data files can stay until afterwards.
  const bool has_one_file = plan.leaving.size() == 1 && plan.arriving.size() == 1;
  const bool has_own_names =
      format_ == "dcp" && !reuses_a_name && !old.empty() &&
      std::all_of(old_.names.begin() + 1, old_.names.end(), is_dcp_rank_file);
  if (plan.old_index == plan.arriving.back() && (has_one_file || has_own_names)) {
    plan.data_files.assign(old_.names.begin() + 1, old_.names.end());
    plan.leaving.clear();
  }
  return plan;
}

void DirectoryWriter::pass_on_permissions(Store& files,
                                          const std::vector<std::string>& arriving) const {
  const auto of_old = narrowest_permissions(files, request.path, old_.names);
  for (const std::string& name : arriving) {
    std::optional<Permissions> permissions;
    if (std::ranges::binary_search(names_, name))
      permissions = narrowest_permissions(files, request.path, {name});
    if (!permissions) permissions = of_old;
    if (!permissions) continue;
    const std::string path = path_of(name);
    if (files.kind(path) != PathKind::directory) {
      files.set_permissions(path, *permissions);
      continue;
    }
    for (const std::string& inner : files.list(path))
      files.set_permissions(path_inside(path, inner, path), *permissions);
  }
}

void DirectoryWriter::commit(Store& files, const std::vector<std::string>& receipts) {
  std::vector<std::string> data_files;
  for (std::size_t index = 0; index < file_count(); ++index) {
    std::string name = file_name(index, receipts[index]);
    if (name.empty()) continue;
    if (files.kind(path_of(name)) != PathKind::file) {
      fail<IoError>("{}: {} was written but is not there: the ranks do not share this directory",
                    printable(request.path), quote(name));
    }
    data_files.push_back(std::move(name));
  }
  complete(files, receipts);

  HiddenFiles& hidden = publication_.hidden();
  std::optional<DirectoryLock> lock(std::in_place, files, request.path);
  find_old(files, *lock);  // Another job may have saved here meanwhile.
  Replacement replacement = plan(files, data_files);
  const std::vector<std::string> obsolete = replacement.data_files;
  replacement.data_files.insert(replacement.data_files.end(), data_files.begin(), data_files.end());
  pass_on_permissions(files, replacement.arriving);
  publication_.sync_made_directories(files);
  replacement.carry_out(files, hidden, request.sync);
  try {
    for (const std::string& name : obsolete) files.remove(final_path(name));
    lock.reset();
    hidden.remove_all(files);
  } catch (const IoError&) {
    return;  // The checkpoint stands, and the next write tries again.
  }
}

void DirectoryWriter::abandon(Store& files) noexcept { publication_.abandon(files); }

}  // namespace shardwright
