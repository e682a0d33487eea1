#include "runtime/checkpointer/folder/marked_steps.h"

#include <algorithm>

#include "formats/common/publish/name_lists.h"
#include "formats/common/publish/publication.h"
#include "formats/common/publish/replacement.h"
#include "formats/native/native.h"
#include "formats/native/tables.h"
#include "formats/registry/registry.h"
#include "shard/binary.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

Directory listed(Store& files, const std::string& path) {
  return {files, path,
          files.kind(path) == PathKind::directory ? files.list(path) : std::vector<std::string>()};
}

std::string index_in(const std::string& step) {
  return path_inside(step, native::kIndexName, step);
}

// A step's files but for its index, and but for what running writes have there.
std::vector<std::string> settled_files(const Directory& step) {
  const std::vector<std::string> own = find_native_checkpoint(step).names;
  std::vector<std::string> names = without_bookkeeping(step.names);
  std::erase(names, native::kIndexName);
  for (const std::string& hidden : step.names) {
    const std::optional<std::uint64_t> id = HiddenFiles::owner_of(hidden);
    if (!id) continue;
    std::erase_if(names, [&](const std::string& name) {
      return name.find(id_text(*id)) != name.npos && std::ranges::count(own, name) == 0;
    });
  }
  // Another tool's checkpoint must lose its index first too.
  std::stable_partition(names.begin(), names.end(), [](const std::string& name) {
    return all_formats().entry_point(name) != EntryPoint::no;
  });
  return names;
}

void remove_if_empty(Store& files, const std::string& directory) {
  if (listed(files, directory).names.empty()) files.remove(directory + '/');
}

}  // namespace

SavingMark::SavingMark(std::string folder, std::string step, std::uint64_t id)
    : step_path_(path_inside(folder, step, folder)),
      id_(id),
      lock_(path_inside(folder, StepMark{StepMark::Kind::saving, id, std::move(step)}.name(),
                        folder)) {}

bool SavingMark::has_hidden_files(Store& files) const {
  return std::ranges::any_of(listed(files, step_path_).names, [&](const std::string& name) {
    const std::optional<std::uint64_t> owner = HiddenFiles::owner_of(name);
    return owner == id_ || DirectoryLock::is_abandoned_claim(name) ||
           (owner == DirectoryLock::kId && files.kind(index_in(step_path_)) == PathKind::missing);
  });
}

void SavingMark::release(Store& files) noexcept {
  try {
    if (lock_.is_own() && !has_hidden_files(files)) {
      remove_if_empty(files, step_path_);
      lock_.remove(files);
    }
  } catch (const std::exception&) {
    // What stays is a leftover for the next save.
  }
  lock_.give_up();
}

void SavingMark::clear_if_ended(Store& files) {
  if (!lock_.take_over(files, false, [&] { return last_change_in(files, step_path_); })) return;
  if (const Directory step = listed(files, step_path_); !step.names.empty()) {
    HiddenFiles hidden(step_path_, id_);
    // Where the index is copied into place, the write may have died halfway through that.
    if (!files.abilities(step_path_).renames_files &&
        files.kind(hidden.path("tmp")) == PathKind::file && find_native_checkpoint(step).is_damaged)
      files.remove(index_in(step_path_));
    tidy_up_after(all_formats(), files, hidden);
    clear_ended_writes(all_formats(), files, step_path_, listed(files, step_path_).names);
  }
  if (has_hidden_files(files)) return;
  remove_if_empty(files, step_path_);
  lock_.remove(files);
}

Departure::Departure(Store& files, const DirectoryLock& run, const std::string& step,
                     std::uint64_t id, const std::string& aside)
    : files_(files),
      run_(run),
      mark_path_(
          path_inside(run.directory(), StepMark{StepMark::Kind::leaving, id, step}.name(), step)),
      step_path_(path_inside(run.directory(), step, step)),
      // What a user has put into a step outlives it.
      target_(aside.empty() ? fmt::format("{}.extras-{}", step, id_text(id)) : aside) {
  const Directory directory = listed(files, step_path_);
  for (std::string& name : settled_files(directory))
    (aside.empty() && native::is_data_file_name(name) ? removed_ : moved_)
        .push_back(std::move(name));
  BinaryWriter out;
  out.text(target_);
  encode_names(out, moved_);
  encode_names(out, removed_);
  write_new_file(files, mark_path_, out.bytes(), /*sync=*/true);
  files.sync_directory(run.directory());
  if (aside.empty() || !directory.has(native::kIndexName)) return;
  const std::string target = path_inside(run.directory(), target_, mark_path_);
  files.make_directories(target);
  copy_file(files, index_in(step_path_), index_in(target), /*sync=*/true);
}

Departure::Departure(Store& files, const DirectoryLock& run, const StepMark& mark)
    : files_(files),
      run_(run),
      mark_path_(path_inside(run.directory(), mark.name(), mark.step)),
      step_path_(path_inside(run.directory(), mark.step, mark.step)) {
  const auto file = files.open(mark_path_);
  const std::string bytes = file->read_string(0, file->size());
  try {
    BinaryReader in(bytes, mark_path_);
    target_ = in.text();
    moved_ = decode_names(in);
    removed_ = decode_names(in);
  } catch (const FormatError&) {
    target_.clear();  // Nothing is touched before the mark is whole.
  }
}

void Departure::remove_index() {
  run_.require_held();
  files_.remove(index_in(step_path_));
  files_.sync_directory(step_path_);
}

// Whether the step's index is the one whose files the mark lists. One without data files has
// nothing to lose either way.
bool Departure::is_still_standing() const {
  std::vector<std::string> own = find_native_checkpoint(listed(files_, step_path_)).names;
  std::ranges::sort(own);
  const auto is_own = [&](const std::string& name) {
    return std::ranges::binary_search(own, name);
  };
  return std::ranges::any_of(moved_, is_own) || std::ranges::any_of(removed_, is_own);
}

void Departure::finish() {
  if (target_.empty()) return files_.remove(mark_path_);
  const std::string target = path_inside(run_.directory(), target_, mark_path_);
  if (is_still_standing()) {
    files_.remove(index_in(target));
    remove_if_empty(files_, target);
    return files_.remove(mark_path_);
  }
  const Directory step = listed(files_, step_path_);
  const auto is_there = [&](std::string_view name) { return step.has(name); };
  const std::vector<std::string> moved = names_where(moved_, is_there);
  if (!moved.empty()) files_.make_directories(target);
  overlap_requests(target, moved.size(), [&](std::size_t i) {
    const std::string to = path_inside(target, moved[i], mark_path_);
    // Where a move is a copy, an earlier one may have got as far as that.
    if (files_.kind(to) == PathKind::file) files_.remove(to);
    files_.rename(step.path_of(moved[i]), to, /*replace=*/true);
  });
  remove_files(files_, step.paths_of(names_where(removed_, is_there)));
  if (without_bookkeeping(step.names).size() < step.names.size())
    clear_ended_writes(all_formats(), files_, step_path_, step.names);
  // Until the directory is gone it would pass for a damaged step.
  const Directory rest = listed(files_, step_path_);
  if (!rest.has(native::kIndexName) && !rest.names.empty() &&
      without_bookkeeping(rest.names).empty())
    return;
  remove_if_empty(files_, step_path_);
  files_.remove(mark_path_);
}

void finish_departures(Store& files, const DirectoryLock& run) {
  for (const std::string& name : files.list(run.directory())) {
    const std::optional<StepMark> mark = StepMark::named(name);
    if (mark && mark->kind == StepMark::Kind::leaving) Departure(files, run, *mark).finish();
  }
}

void clear_marks(Store& files, const std::string& folder, const std::vector<std::string>& names) {
  bool has_departure = false;
  for (const std::string& name : names) {
    const std::optional<StepMark> mark = StepMark::named(name);
    if (mark && mark->kind == StepMark::Kind::saving)
      SavingMark(folder, mark->step, mark->id).clear_if_ended(files);
    has_departure = has_departure || (mark && mark->kind == StepMark::Kind::leaving);
  }
  if (has_departure) finish_departures(files, DirectoryLock(files, folder));
}

}  // namespace shardwright
