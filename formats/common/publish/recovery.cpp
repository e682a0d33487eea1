// What becomes of a replacement (replacement.h) whose write did not get to the end of it.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <ctime>
#include <map>
#include <set>

#include "formats/common/publish/open_uploads.h"
#include "formats/common/publish/publication.h"
#include "formats/common/publish/replacement.h"
#include "formats/common/publish/replacement_places.h"
#include "formats/common/recognize/recognize.h"
#include "formats/store/urls.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

// Another program may have saved here since, so this goes by which index the directory has now.
bool is_half_done(const Replacement& plan, const ReplacementPlaces& places) {
  if (plan.arriving.empty()) return false;
  const std::string& new_index = plan.arriving.back();
  const std::set<std::string> home = places.names_in(places.home);
  if (home.contains(plan.old_index)) return false;
  if (!is_url(places.home) && !places.names_in(places.staging).contains(new_index)) return false;
  return !home.contains(new_index) || (std::ranges::count(plan.leaving, new_index) > 0 &&
                                       !places.names_in(places.aside).contains(new_index));
}

// What somebody has put into the directory since its replacement was left half done, and undo()
// would remove or would put another checkpoint beside.
std::vector<std::string> newcomers(const Formats& formats, const Replacement& plan,
                                   const ReplacementPlaces& places) {
  const std::set<std::string> aside = places.names_in(places.aside);
  const std::set<std::string> leaving(plan.leaving.begin(), plan.leaving.end());
  const std::set<std::string> arriving(plan.arriving.begin(), plan.arriving.end());
  const std::set<std::string> bystanders(plan.bystanders.begin(), plan.bystanders.end());
  std::vector<std::string> found;
  std::vector<std::string> in_the_way;
  for (const std::string& name : places.names_in(places.home)) {
    if (leaving.contains(name) ? aside.contains(name) : arriving.contains(name)) {
      in_the_way.push_back(name);
    } else if (!leaving.contains(name) && !bystanders.contains(name) &&
               formats.entry_point(name) != EntryPoint::no) {
      found.push_back(name);
    }
  }
  // A plan of version 0.1 knows no file, and goes by names alone.
  if (plan.known.empty()) return found;
  // Where a move is a copy, a file may be in two places, and its copy may be unfinished.
  const auto is_aside = [&](std::string_view name) { return aside.contains(std::string(name)); };
  KnownFiles known = plan.known;
  known.add(places.files, places.aside, names_where(in_the_way, is_aside));
  const bool may_be_unfinished = !places.files.abilities(places.home).renames_files;
  for (std::string& name : known.strangers_among(places.files, places.home, in_the_way)) {
    if (!may_be_unfinished ||
        !is_copy_of(places.files, path_inside(places.home, name, places.home),
                    path_inside(places.staging, name, places.home), /*exactly=*/false))
      found.push_back(std::move(name));
  }
  return found;
}

// It passes through the same states as carry_out(), so it may be interrupted as well.
void undo(const Replacement& plan, const ReplacementPlaces& places) {
  const std::set<std::string> home = places.names_in(places.home);
  const std::set<std::string> staged = places.names_in(places.staging);
  const std::set<std::string> aside = places.names_in(places.aside);
  // Where a move is a copy, a file may be in both places, or be an upload and in neither.
  const bool moves_by_copy =
      is_url(places.home) || !places.files.abilities(places.home).renames_files;
  const std::set<std::string> leaving(plan.leaving.begin(), plan.leaving.end());
  for (const std::string& name : plan.arriving) {
    if (!home.contains(name)) continue;
    if (!moves_by_copy) {
      if (!staged.contains(name)) places.move(name, places.home, places.staging);
    } else if (!leaving.contains(name) || aside.contains(name)) {
      places.files.remove(path_inside(places.home, name, places.home));
    }
  }
  for (auto name = plan.leaving.rbegin(); name != plan.leaving.rend(); ++name) {
    if (*name == plan.old_index) places.files.sync_directory(places.home);
    if (aside.contains(*name)) places.move(*name, places.aside, places.home, moves_by_copy);
  }
}

// Removes those data files, of the plan's and of those named after the write, that no index
// lists. Any file stays while some index cannot be read.
void remove_unlisted(const Formats& formats, Store& files, const HiddenFiles& hidden,
                     const Replacement& plan) {
  const Directory directory{files, hidden.directory(), files.list(hidden.directory())};
  const std::set<std::string> candidates(plan.data_files.begin(), plan.data_files.end());
  const std::string id = id_text(hidden.id());
  std::set<std::string> unlisted;
  for (const std::string& name : directory.names) {
    if ((candidates.contains(name) || name.find(id) != name.npos) && formats.is_data_file(name))
      unlisted.insert(name);
  }
  if (unlisted.empty()) return;
  for (const CheckpointFiles& present : formats.indexed_checkpoints(directory)) {
    if (present.is_damaged) return;
    for (const std::string& name : present.names) unlisted.erase(name);
  }
  for (const std::string& name :
       plan.known.strangers_among(files, directory.path, {unlisted.begin(), unlisted.end()}))
    unlisted.erase(name);
  remove_files(files, directory.paths_of({unlisted.begin(), unlisted.end()}));
}

std::string how_to_keep(const HiddenFiles& hidden) {
  return fmt::format(
      "To give up the old and the new checkpoint for what has been put here since, remove {}*",
      printable(hidden.path("")));
}

// Leaves the directory with one whole checkpoint, old or new, or else with what somebody has put
// there since, and without the plan. The caller holds the DirectoryLock.
void settle(const Formats& formats, Store& files, const HiddenFiles& hidden,
            const Replacement& plan) {
  if (const ReplacementPlaces places(files, hidden); is_half_done(plan, places)) {
    const std::vector<std::string> others = newcomers(formats, plan, places);
    if (others.empty()) {
      undo(plan, places);
    } else if (!plan.leaving.empty()) {
      abort_uploads(files, hidden);
      fail<UsageError>(
          "{}: a write was interrupted while it moved the old checkpoint into {}, and {} came "
          "later. Neither is touched. {}; or move that away, and the next write puts the old "
          "checkpoint back",
          printable(places.home), printable(places.aside), list_briefly(others),
          how_to_keep(hidden));
    }
  }
  // Otherwise a power cut could bring back an index whose files are gone.
  files.sync_directory(hidden.directory());
  remove_unlisted(formats, files, hidden, plan);
  // A large file is copied in parts.
  std::vector<std::string> copied;
  for (const std::string& name : plan.leaving) {
    for (const std::string& place : {hidden.directory(), hidden.path(kAsideSuffix)})
      copied.push_back(path_inside(place, name, place));
  }
  if (!copied.empty()) abort_uploads(files, hidden, copied);
  files.remove(hidden.path(kPlanSuffix));
}

// By id, whether the write has another hidden file than its lock.
std::map<std::uint64_t, bool> writes_among(const std::vector<std::string>& names) {
  std::map<std::uint64_t, bool> writes;
  for (const std::string& name : names) {
    if (const auto id = HiddenFiles::owner_of(name)) writes[*id] |= !name.ends_with(".lock");
  }
  return writes;
}

std::optional<Replacement> half_done_replacement(Store& files, const HiddenFiles& hidden) try {
  std::optional<Replacement> plan = Replacement::stored(files, hidden);
  return plan && is_half_done(*plan, ReplacementPlaces(files, hidden)) ? plan : std::nullopt;
} catch (const IoError&) {
  files.refresh();
  if (is_url(hidden.directory()) && files.kind(hidden.path(kPlanSuffix)) != PathKind::missing)
    throw;
  return std::nullopt;  // The write has just finished.
}

[[noreturn]] void refuse_half_done(const HiddenFiles& hidden, const Replacement& plan,
                                   const std::vector<std::string>& names) {
  if (is_url(hidden.directory())) {
    fail<FormatError>(
        "{}: a write was interrupted while it moved its files into place, or is doing so now. {}. "
        "{}",
        printable(hidden.directory()),
        plan.leaving.empty()
            ? "Nothing was here before it; write it again"
            : fmt::format("The old checkpoint is not lost. To recover it, copy all files of {} "
                          "into this folder, {} last; or write again, which first puts it back",
                          printable(hidden.path(kAsideSuffix)), quote(plan.leaving.front())),
        how_to_keep(hidden));
  }
  std::vector<std::string> stale;
  for (const std::string& name : plan.leaving) {
    if (std::ranges::binary_search(names, name) && std::ranges::count(plan.arriving, name) == 0)
      stale.push_back(quote(name));
  }
  fail<FormatError>(
      "{}: a write was interrupted while it moved its files into place, or is doing so now. "
      "Nothing is lost. To recover the new checkpoint, {}move all files of {} into this "
      "directory; or write it again, which first puts back what was here. {}",
      printable(hidden.directory()),
      stale.empty() ? "" : fmt::format("remove the old {}, and ", fmt::join(stale, ", ")),
      printable(hidden.path(kStagingSuffix)), how_to_keep(hidden));
}

// Moving files takes moments. So even where locks do not reach, a write that stops at it has died.
bool stays_half_done(Store& files, const HiddenFiles& hidden) {
  constexpr std::int64_t kLongestMoveSeconds = 600;
  return !is_url(hidden.directory()) && half_done_replacement(files, hidden) &&
         std::time(nullptr) - files.examine(hidden.path(kPlanSuffix)).modified >
             kLongestMoveSeconds;
}

}  // namespace

void tidy_up_after(const Formats& formats, Store& files, HiddenFiles& hidden) noexcept try {
  // A write in a bucket may only seem to have ended. Under this lock it has either committed, or
  // will find its files gone before it does.
  std::optional<DirectoryLock> lock;
  if (is_url(hidden.directory()) || files.kind(hidden.path(kPlanSuffix)) == PathKind::file)
    lock.emplace(files, hidden.directory());
  // Another write may have settled it while this one waited.
  if (lock && files.kind(hidden.path(kPlanSuffix)) == PathKind::file) {
    settle(formats, files, hidden, Replacement::stored(files, hidden).value_or(Replacement()));
  } else {
    remove_unlisted(formats, files, hidden, {});
  }
  if (!abort_uploads(files, hidden)) return hidden.give_up();
  hidden.remove_all(files);
} catch (const std::exception&) {
  hidden.give_up();  // The next write takes over.
}

void clear_ended_writes(const Formats& formats, Store& files, const std::string& directory,
                        const std::vector<std::string>& names) {
  for (const auto& [id, has_more_than_lock] : writes_among(names)) {
    try {
      HiddenFiles hidden(directory, id);
      if (id == DirectoryLock::kId) {
        const DirectoryLock removed_when_free(files, directory);
      } else if (hidden.take_over(files, has_more_than_lock) || stays_half_done(files, hidden)) {
        tidy_up_after(formats, files, hidden);
      }
    } catch (const Error&) {
      continue;  // They are another user's, or another write is clearing them too.
    }
  }
  for (const Format& format : formats) {
    if (std::ranges::count(names, format.inner_folder) == 0) continue;
    try {
      const std::string inner = path_inside(directory, format.inner_folder, directory);
      const std::vector<std::string> hidden = HiddenFiles::names_in(files, inner);
      if (hidden.empty()) continue;
      clear_ended_writes(formats, files, inner, hidden);
      files.refresh();
      if (files.list(inner).empty() && !is_url(inner)) files.remove(inner);
    } catch (const Error&) {
      continue;  // It is something else of that name.
    }
  }
}

// A write holds the directory's lock from its first move to its last. So if that lock reaches it,
// one that is half done now has stopped moving.
std::vector<std::string> settled_names(const Formats& formats, Store& files,
                                       const DirectoryLock& lock) {
  std::vector<std::string> names = files.list(lock.directory());
  for (const auto& [id, has_more_than_lock] : writes_among(names)) {
    const HiddenFiles hidden(lock.directory(), id);
    // In a bucket a plan is judged by the index alone, so none may be left when that moves again.
    const std::optional<Replacement> plan = is_url(lock.directory())
                                                ? Replacement::stored(files, hidden)
                                                : half_done_replacement(files, hidden);
    if (!plan || plan->arriving.empty()) continue;
    if (!lock.is_by_claim() && !hidden.shares_locks(files)) refuse_half_done(hidden, *plan, names);
    settle(formats, files, hidden, *plan);
    names = files.list(lock.directory());
  }
  return names;
}

void refuse_interrupted_replacement(const Directory& directory) {
  for (const auto& [id, has_more_than_lock] : writes_among(directory.names)) {
    const HiddenFiles hidden(directory.path, id);
    const std::optional<Replacement> plan = half_done_replacement(directory.files, hidden);
    if (plan) refuse_half_done(hidden, *plan, directory.names);
  }
}

}  // namespace shardwright
