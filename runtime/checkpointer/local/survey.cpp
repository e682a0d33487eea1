#include "runtime/checkpointer/local/survey.h"

#include <algorithm>

#include "formats/native/tables.h"
#include "formats/store/urls.h"
#include "runtime/checkpointer/local/host_files.h"
#include "runtime/checkpointer/local/hosts.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

struct HeldFile {
  std::int64_t size = 0;
  /// Of that size. A shorter one has been cut off.
  int copies = 0;
};

// A step's directory on some hosts.
struct HeldStep {
  /// What a commit mark says.
  std::optional<std::int64_t> committed_files;
  bool is_locked = false;
  /// It stays if the save does not return.
  bool has_lock_file = false;
  std::int64_t time = 0;
  std::map<std::string, HeldFile> files;
};

struct Holdings {
  std::map<std::string, HeldStep> steps;
  std::vector<std::string> faults;
  std::int64_t newest_unreadable = -1;

  static void merge(Holdings& all, const Holdings& later) {
    std::ranges::copy(later.faults, std::back_inserter(all.faults));
    all.newest_unreadable = std::max(all.newest_unreadable, later.newest_unreadable);
    for (const auto& [name, more] : later.steps) {
      HeldStep& step = all.steps[name];
      step.committed_files = std::max(step.committed_files, more.committed_files);
      step.is_locked = step.is_locked || more.is_locked;
      step.has_lock_file = step.has_lock_file || more.has_lock_file;
      step.time = std::max(step.time, more.time);
      for (const auto& [file, other] : more.files) {
        HeldFile& known = step.files[file];
        if (other.size > known.size) known = {other.size};
        if (other.size == known.size) known.copies += other.copies;
      }
    }
  }
};

HeldStep look_at_step(Store& files, const std::string& path) {
  HeldStep step;
  for (const std::string& name : files.list(path)) {
    const std::string file = path_inside(path, name, path);
    if (is_host_lock_name(name)) {
      step.has_lock_file = true;
      step.is_locked |= files.lock(file, /*creates=*/false).state == Lock::State::busy;
      continue;
    }
    const std::optional<std::int64_t> committed = files_in_commit_mark(name);
    if (!committed && name != native::kIndexName && !native::is_data_file_name(name)) continue;
    const PathStatus status = files.examine(file);
    step.time = std::max(step.time, status.modified);
    if (committed) {
      step.committed_files = committed;
    } else {
      step.files[name] = {status.size, 1};
    }
  }
  return step;
}

Holdings look_at_host(Store& files, const std::string& directory, const std::string& host) {
  Holdings own;
  const auto attempt = [&](const std::string& path, const auto& look) {
    // A job that is still running may remove a file between the listing and the look at it.
    for (const bool is_last_try : {false, true}) {
      try {
        if (files.kind(path) == PathKind::directory) look();
        return;
      } catch (const IoError& error) {
        if (is_last_try)
          own.faults.push_back(fmt::format("on {}, {}", printable(host), error.what()));
      }
    }
  };
  attempt(directory, [&] {
    for (const std::string& name : files.list(directory)) {
      const std::string path = path_inside(directory, name, directory);
      const std::optional<LocalName> step = LocalName::parse(name);
      if (!step) continue;
      const std::size_t faults = own.faults.size();
      attempt(path, [&] { own.steps[name] = look_at_step(files, path); });
      if (own.faults.size() > faults)
        own.newest_unreadable = std::max(own.newest_unreadable, step->number);
    }
  });
  return own;
}

LocalStep sum_up(const std::string& directory, const LocalName& name, const HeldStep& held,
                 const Lineage& lineage) {
  using State = LocalStep::State;
  LocalStep step{path_inside(directory, name.text(), directory), name.branch, name.number,
                 State::whole, held.is_locked};
  step.time = held.time;
  step.files = held.committed_files.value_or(0) + 1;  // With the index.
  step.files_found = std::ssize(held.files);
  for (const auto& [file, found] : held.files) {
    step.bytes += found.size;
    step.copies = step.copies == 0 ? found.copies : std::min(step.copies, found.copies);
  }
  const std::optional<std::size_t> position = lineage.position_of(name.branch);
  if (!held.committed_files || (!position && held.has_lock_file)) {
    step.state = State::unfinished;
  } else if (!position) {
    step.state = State::unrecorded;
  } else if (lineage.is_stale(*position, name.number)) {
    step.state = State::stale;
  } else if (step.files_found < step.files) {
    step.state = State::partial;
  }
  if (!held.committed_files || step.files_found < step.files) step.copies = 0;
  return step;
}

}  // namespace

LocalSurvey survey_hosts(Communicator& group, Store& files, const std::string& directory,
                         const Lineage& lineage) {
  const bool leads = leads_host(group);
  const auto look = [&] {
    return leads ? look_at_host(files, directory, group.host()) : Holdings();
  };
  return group.reduce("looking at the hosts' disks", look, Holdings::merge, [&](Holdings&& all) {
    std::vector<LocalName> names;
    for (const auto& [name, held] : all.steps) names.push_back(LocalName::parse(name).value());
    std::ranges::sort(names, std::greater(), [&](const LocalName& name) {
      return std::tuple(name.number, lineage.position_of(name.branch), name.sequence);
    });
    LocalSurvey survey{{}, std::move(all.faults), all.newest_unreadable};
    for (const LocalName& name : names)
      survey.steps.push_back(sum_up(directory, name, all.steps[name.text()], lineage));
    return survey;
  });
}

bool LocalSurvey::misses_last_job(const Lineage& lineage) const {
  if (lineage.branches.empty() || lineage.branches.back().local.empty()) return false;
  return std::ranges::none_of(steps, [&](const LocalStep& step) {
    return step.was_committed() && step.branch == lineage.branches.back().id;
  });
}

bool may_be_hosts_own(Store& files, const std::string& folder) {
  // Only network and FUSE mounts may lack locks.
  return !is_url(folder) && !files.mount_of(folder).may_lack_locks;
}

Lineage read_lineage_together(Communicator& group, Store& files, const std::string& folder) {
  const bool leads = leads_host(group);
  const auto read = [&] {
    const bool looks = group.rank() == 0 || (leads && may_be_hosts_own(files, folder));
    return looks ? read_lineage(files, folder) : Lineage();
  };
  return group.reduce("reading the run's record", read, [&](Lineage& newest, Lineage&& later) {
    if (!newest.name.empty() && !later.name.empty() && newest.name != later.name) {
      fail<UsageError>(
          "{}: the hosts each have a folder at this path, and those belong to different runs; "
          "remove the ones of the earlier run",
          printable(folder));
    }
    if (later.revision > newest.revision) newest = std::move(later);
  });
}

}  // namespace shardwright
