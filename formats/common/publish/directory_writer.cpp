#include "formats/common/publish/directory_writer.h"

#include <algorithm>
#include <set>

#include "formats/common/publish/step_names.h"
#include "formats/common/ranks/rank_files.h"
#include "formats/common/recognize/recognize.h"
#include "formats/store/urls.h"
#include "shard/binary.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

// Whether `staged` is a folder with a new file for everything in the folder `old`.
bool renews_folder(Store& files, const std::string& staged, const std::string& old) {
  return files.kind(staged) == PathKind::directory &&
         std::ranges::includes(files.list(staged), files.list(old));
}

// The files of a checkpoint without an index, such as model.safetensors or a set of ranks' files.
// Only having been opened as the source of a conversion shows that they belong together.
std::vector<std::string> unindexed_source(const Formats& formats,
                                          const std::vector<std::string>& names,
                                          const std::vector<CheckpointFiles>& indexed) {
  if (const std::vector<std::string> whole = formats.checkpoint_names(names); !whole.empty()) {
    const auto is_its_index = [&](const CheckpointFiles& one) { return one.names[0] == whole[0]; };
    const bool is_one_file = whole.size() == 1 && formats.by_extension(whole[0]) != nullptr &&
                             formats.entry_point(whole[0]) > EntryPoint::last_resort &&
                             std::ranges::none_of(indexed, is_its_index);
    return is_one_file ? whole : std::vector<std::string>();
  }
  const Format* format = formats.by_rank_files(names);
  if (format == nullptr) return {};
  const std::vector<std::string> set = format->rank_files(names);
  const bool is_one_set = std::ranges::all_of(set, [&](const std::string& name) {
    return without_numbers(name) == without_numbers(set[0]);
  });
  return is_one_set ? set : std::vector<std::string>();
}

}  // namespace

DirectoryWriter::DirectoryWriter(const WriteRequest& request, const Formats& formats)
    : request(request), formats(formats), publication_(request, formats, request.path, {}) {}

std::string DirectoryWriter::path_of(std::string_view name) const {
  return path_inside(publication_.hidden().path(kStagingSuffix), name, request.path);
}

std::string DirectoryWriter::final_path(std::string_view name) const {
  return path_inside(request.path, name, request.path);
}

void DirectoryWriter::write_small_file(Store& files, std::string_view name,
                                       const ByteChain& bytes) const {
  FileLayout layout{.path = path_of(name)};
  layout.append(bytes);
  write_file(files, layout, preparation.is_private, request.sync);
}

void DirectoryWriter::prepare(Store& files) {
  // Held for every look at the old files, which another job's commit would move or remove.
  std::unique_ptr<DirectoryLock> lock = publication_.lock_destination(files);
  if (lock) staying_ = find_old(files, *lock);
  publication_.require_empty(staying_);
  examine(files, staying_);
  const auto permissions = narrowest_permissions(files, request.path, old_names_);
  preparation.is_private = permissions && permissions->is_private();
  lock.reset();
  publication_.begin(files);
  files.make_directories(publication_.hidden().path(kStagingSuffix));
}

// A write replaces the checkpoint of its own format. Failing that, it replaces the one that is
// being converted, or else the only one that has an index.
void DirectoryWriter::choose_old(const Directory& destination) {
  CheckpointFiles old = find_own(destination);
  is_old_of_own_format_ = !old.names.empty();
  if (old.names.empty()) {
    std::vector<CheckpointFiles> indexed = formats.indexed_checkpoints(destination);
    if (is_in_place()) old.names = unindexed_source(formats, destination.names, indexed);
    if (old.names.empty() && indexed.size() == 1 && !indexed[0].is_damaged)
      old = std::move(indexed[0]);
  }
  old_names_ = std::move(old.names);
  // These were read as part of the source, and so are in the new checkpoint.
  if (is_in_place())
    old_names_.insert(old_names_.end(), old.also_read.begin(), old.also_read.end());
}

std::vector<std::string> DirectoryWriter::find_old(Store& files, const DirectoryLock& lock) {
  std::vector<std::string> names = without_bookkeeping(settled_names(formats, files, lock));
  if (names != names_) choose_old({files, request.path, names});
  names_ = names;
  if (!old_names_.empty()) publication_.require_replaceable(files);
  const std::set<std::string> old(old_names_.begin(), old_names_.end());
  std::erase_if(names, [&](const std::string& name) { return old.contains(name); });
  refuse_beside(rivals_among(names));
  return names;
}

std::vector<std::string> DirectoryWriter::rivals_among(
    const std::vector<std::string>& staying) const {
  std::vector<std::string> rivals = names_where(staying, [&](std::string_view name) {
    return formats.entry_point(name) == EntryPoint::index;
  });
  if (!is_old_of_own_format_) {
    for (const SavedStep& step : steps_among(staying)) rivals.push_back(step.name);
  }
  return rivals;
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
  if (!all.contains(index_name())) {
    fail<IoError>("{}: {} was written, but a listing does not show it", printable(request.path),
                  quote(index_name()));
  }
  std::vector<std::string> names(all.begin(), all.end());
  std::stable_partition(names.begin(), names.end(),
                        [index = index_name()](auto& name) { return name != index; });
  return names;
}

// For a file that has the name of a new one, though the old checkpoint's index does not list it.
void DirectoryWriter::require_replaceable(Store& files, const std::string& name,
                                          bool is_data) const {
  publication_.require_replaceable(files);
  if ((is_data || may_replace_unlisted(files)) &&
      (files.kind(final_path(name)) != PathKind::directory ||
       renews_folder(files, path_of(name), final_path(name))))
    return;
  fail<UsageError>(
      "{}: holds {}, which is no part of a checkpoint, but the new one has a file of that name; "
      "move it away, or write to a new path",
      printable(request.path), quote(name));
}

// A small file that is there already, with the same bytes, is left alone.
Replacement DirectoryWriter::plan(Store& files, const std::vector<std::string>& data_files) const {
  const std::set<std::string> old(old_names_.begin(), old_names_.end());
  const std::set<std::string> data(data_files.begin(), data_files.end());
  Replacement plan{.leaving = old_names_};
  if (!old.empty()) plan.old_index = old_names_.front();
  bool reuses_a_name = false;
  for (std::string& name : staged_names(files, data_files)) {
    const bool exists = std::ranges::binary_search(names_, name);
    if (exists && !old.contains(name)) {
      if (!data.contains(name) &&
          is_copy_of(files, path_of(name), final_path(name), /*exactly=*/true))
        continue;
      require_replaceable(files, name, data.contains(name));
      plan.leaving.push_back(name);
    }
    reuses_a_name = reuses_a_name || (exists && name != plan.old_index);
    plan.arriving.push_back(std::move(name));
  }
  // One rename does it if there is one file, or if the old data files can stay until afterwards.
  const bool has_one_file = plan.leaving.size() == 1 && plan.arriving.size() == 1;
  const auto is_data_file = [&](const std::string& name) { return formats.is_data_file(name); };
  const bool has_own_names = !reuses_a_name && !old.empty() &&
                             std::ranges::all_of(data_files, is_data_file) &&
                             std::all_of(old_names_.begin() + 1, old_names_.end(), is_data_file);
  if (plan.old_index == plan.arriving.back() && (has_one_file || has_own_names)) {
    plan.data_files.assign(old_names_.begin() + 1, old_names_.end());
    plan.leaving.clear();
  }
  return plan;
}

// A new file gets the permissions of the one whose name it takes, or else those of the old
// checkpoint.
void DirectoryWriter::pass_on_permissions(Store& files,
                                          const std::vector<std::string>& arriving) const {
  if (is_url(request.path)) return;
  const auto of_old = narrowest_permissions(files, request.path, old_names_);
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
  const DirectoryLock lock(files, request.path);
  // Another job may have saved here meanwhile.
  if (const auto staying = find_old(files, lock); staying != staying_) reexamine(files, staying);
  publication_.require_undisturbed(files);
  Replacement replacement = plan(files, data_files);
  std::vector<std::string> obsolete;
  for (const std::string& name : replacement.data_files) obsolete.push_back(final_path(name));
  replacement.data_files.insert(replacement.data_files.end(), data_files.begin(), data_files.end());
  pass_on_permissions(files, replacement.arriving);
  replacement.note_files(formats, files, hidden, names_);
  publication_.sync_made_directories(files);
  const auto move_files = [&] { replacement.carry_out(files, hidden, lock, request.sync); };
  // A replacement that has taken the old index away cannot be left as it is.
  replacement.leaving.empty() && !old_names_.empty() ? publication_.switch_by(move_files)
                                                     : move_files();
  publication_.finish(files, obsolete);
}

}  // namespace shardwright
