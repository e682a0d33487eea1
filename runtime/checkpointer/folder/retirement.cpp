#include "runtime/checkpointer/folder/retirement.h"

#include <algorithm>
#include <set>

#include "formats/native/native.h"
#include "formats/native/tables.h"
#include "formats/registry/open/open.h"
#include "formats/store/urls.h"
#include "runtime/checkpointer/folder/leftovers.h"
#include "runtime/checkpointer/folder/marked_steps.h"
#include "shard/fail.h"

namespace shardwright {

// Another tool may have a file of the index's name too, but not the data files or tables.
std::uint64_t index_version(Store& files, const std::string& path) {
  const std::string index = path_inside(path, native::kIndexName, path);
  if (is_url(path)) files.list(path);  // One request then answers all that follows.
  if (files.kind(index) != PathKind::file || files.examine(path).is_link) return 0;
  const auto file = files.open(index);
  const bool is_native =
      std::ranges::any_of(files.list(path), native::is_data_file_name) || is_native_index(*file);
  return is_native ? file->version() : 0;
}

std::string describe_set_aside(const std::string& folder, std::int64_t step,
                               const std::string& name, const std::string& aside) {
  return fmt::format("step {} supersedes {}, which is set aside as {}", step, name,
                     printable(path_inside(folder, aside, folder)));
}

std::vector<SavedStep> Retirement::steps() const {
  const std::string& folder = run_.directory();
  return steps_among(without_unfinished_steps({files_, folder, files_.list(folder)}));
}

std::string Retirement::set_aside(const std::string& name, std::int64_t superseding_step) {
  const std::string aside = set_aside_name(name, id_);
  take_away(name, aside);
  return describe_set_aside(run_.directory(), superseding_step, name, aside);
}

// Gives a step the name `aside`, or if that is empty, removes it.
void Retirement::take_away(const std::string& name, const std::string& aside) {
  if (is_in_place_ && files_.kind(path_of(name)) == PathKind::directory &&
      !files_.examine(path_of(name)).is_link) {
    Departure departure(files_, run_, name, id_, aside);
    departure.remove_index();
    departure.finish();
  } else if (aside.empty()) {
    move_to_trash(files_, run_.directory(), name, id_);
  } else {
    files_.rename(path_of(name), path_of(aside), false);
  }
}

void Retirement::prune(const Retention& retention, std::int64_t newest) {
  if (retention.keep == 0) return;
  std::vector<SavedStep> all = steps();
  std::ranges::reverse(all);
  std::set<std::int64_t> kept;
  bool has_changed = false;
  for (const SavedStep& step : all) {
    // A long run has many of these, and a look at each is a round trip.
    if (retention.is_milestone(step.number) && std::ssize(kept) == retention.keep) continue;
    unless_gone(step.name, [&] {
      if (step.number > newest || index_version(files_, path_of(step.name)) == 0) return;
      if (std::ssize(kept) < retention.keep) kept.insert(step.number);
      if (kept.contains(step.number)) return;
      remove(step.name);
      has_changed = true;
    });
  }
  // Otherwise a power cut could bring a step back without its files.
  if (has_changed) files_.sync_directory(run_.directory());
}

void Retirement::unless_gone(const std::string& name, const std::function<void()>& action) const
    try {
  action();
} catch (const IoError&) {
  if (files_.kind(path_of(name)) != PathKind::missing) throw;
}

}  // namespace shardwright
