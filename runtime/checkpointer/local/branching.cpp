#include "runtime/checkpointer/local/branching.h"

#include <algorithm>
#include <cctype>

#include "formats/common/publish/publication.h"
#include "formats/store/paths.h"
#include "formats/store/urls.h"
#include "runtime/checkpointer/folder/marked_steps.h"
#include "runtime/checkpointer/folder/retirement.h"
#include "runtime/checkpointer/folder/step_writer.h"
#include "runtime/checkpointer/local/host_files.h"
#include "runtime/checkpointer/local/hosts.h"
#include "runtime/checkpointer/local/survey.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

constexpr std::string_view kRecording = "writing the run's record";

// Only so that a person can tell the runs in a scratch folder apart.
std::string stem_for(const std::string& folder) {
  constexpr std::size_t kLongest = 40;
  std::string stem(base_name(without_last_slash(folder)).substr(0, kLongest));
  std::ranges::replace_if(
      stem, [](unsigned char letter) { return letter > 'z' || std::isalnum(letter) == 0; }, '_');
  return stem + '-';
}

// Where the hosts have no folder in common, the record must outlive any one of them too.
void copy_record_to_hosts(Communicator& group, Store& files, const Lineage& lineage) {
  const std::string& folder = lineage.folder;
  group.together(kRecording, [&] {
    if (!leads_host(group) || !may_be_hosts_own(files, folder)) return;
    const auto has_it = [&] { return read_lineage(files, folder).revision >= lineage.revision; };
    if (has_it()) return;
    make_lasting_directory(files, folder);
    const DirectoryLock lock(files, folder);
    if (!has_it()) write_lineage(files, lock, lineage);
  });
}

// The record names these steps until the last has gone. So the run goes back in one move, however
// many renames or copies this takes.
void set_aside_left_behind(Store& files, const DirectoryLock& lock, ChangedRecord& changed) {
  Lineage& lineage = changed.lineage;
  if (lineage.left_behind.empty() || lineage.branches.empty()) return;
  const bool is_in_place = !files.abilities(lineage.folder).renames_directories;
  if (is_in_place) finish_departures(files, lock);
  Retirement retirement(files, lock, random_id(), is_in_place);
  const std::vector<SavedStep> steps = steps_among(list_run(files, lineage.folder));
  std::size_t leaving = 0;
  for (const SavedStep& step : steps) {
    if (std::ranges::count(lineage.left_behind, step.name) == 0) continue;
    changed.calls_for_drain |=
        ++leaving == steps.size() || step.number == lineage.branches.back().first_step;
    retirement.unless_gone(step.name, [&] {
      changed.warnings.push_back(
          retirement.set_aside(step.name, lineage.branches.back().first_step));
    });
  }
  files.sync_directory(lineage.folder);
  lineage.left_behind.clear();
  ++lineage.revision;
  write_lineage(files, lock, lineage);
}

// Collective. Rank 0 runs `change` with the folder locked.
ChangedRecord change_record(Communicator& group, Store& files, const std::string& folder,
                            const Lineage& known,
                            const std::function<void(const DirectoryLock&, Lineage&)>& change) {
  ChangedRecord changed = group.on_root(kRecording, [&] {
    list_run(files, folder);  // It refuses what is no folder.
    make_lasting_directory(files, folder);
    const DirectoryLock lock(files, folder);
    // Another job may have changed it since it was read.
    ChangedRecord made{read_lineage(files, folder)};
    if (made.lineage.revision < known.revision) made.lineage = known;
    change(lock, made.lineage);
    set_aside_left_behind(files, lock, made);
    return made;
  });
  copy_record_to_hosts(group, files, changed.lineage);
  return changed;
}

}  // namespace

bool is_local_name_for(std::string_view name, const std::string& folder) {
  const std::string stem = stem_for(folder);
  return name.starts_with(stem) && name.size() == stem.size() + id_text(0).size();
}

ChangedRecord prepare_record(Communicator& group, Store& files, const std::string& folder) {
  Lineage known = read_lineage_together(group, files, folder);
  if (!known.name.empty() && known.left_behind.empty()) return {known};
  return change_record(
      group, files, folder, known, [&](const DirectoryLock& lock, Lineage& lineage) {
        if (!lineage.name.empty()) return;
        lineage = {lineage.revision + 1, stem_for(folder) + id_text(random_id()), folder};
        write_lineage(files, lock, lineage);
      });
}

ChangedRecord add_branch(Communicator& group, Store& files, const Lineage& known,
                         const Branch& branch, std::int64_t base) {
  const std::string& folder = known.folder;
  return change_record(
      group, files, folder, known, [&](const DirectoryLock& lock, Lineage& lineage) {
        if (lineage.name != known.name)
          fail<IoError>("{}: another run has begun in it during this save", printable(folder));
        for (const SavedStep& step : steps_among(list_run(files, folder))) {
          // A step that is saved again stays until a drain replaces it.
          const bool is_saved_again = step.number == base && base == branch.first_step;
          if (step.number > branch.inherits_up_to && !is_saved_again)
            lineage.left_behind.push_back(step.name);
        }
        lineage.branches.push_back(branch);
        ++lineage.revision;
        write_lineage(files, lock, lineage);
      });
}

}  // namespace shardwright
