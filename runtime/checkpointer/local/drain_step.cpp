#include "runtime/checkpointer/local/drain_step.h"

#include <algorithm>

#include "formats/common/publish/lineage.h"
#include "formats/common/publish/publication.h"
#include "formats/native/native.h"
#include "formats/native/tables.h"
#include "formats/store/paths.h"
#include "runtime/checkpointer/folder/damage.h"
#include "runtime/checkpointer/local/host_files.h"
#include "runtime/checkpointer/local/local_read.h"
#include "runtime/jobs/save/background_save.h"
#include "shard/crc.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

constexpr std::string_view kStartingDrain = "starting to drain";

// The upper half of a drained checkpoint's id tells where it came from. The rest is random, so that
// a drain's files differ from those that an earlier try has left.
std::uint32_t origin_tag(const std::string& local) { return crc32_of(bytes_of(base_name(local))); }

// Why the step must never join the run folder; empty if it may.
std::string find_objection(Store& files, const std::string& folder, const std::string& local) {
  const Lineage lineage = read_lineage(files, folder);
  if (lineage.revision == 0)
    fail<IoError>("{}: is no longer there, or has lost the run's record", printable(folder));
  if (lineage.name != base_name(parent_directory(local))) return "another run has begun there";
  const LocalName name = LocalName::parse(base_name(local)).value();
  const std::optional<std::size_t> position = lineage.position_of(name.branch);
  if (!position) return "the run's record no longer lists this job";
  return lineage.is_stale(*position, name.number) ? "another job has taken the run over" : "";
}

// Only the same branch can have saved the step later, since another makes this save stale. The tag
// does not give away the count of the save, so the next counts are tried.
bool is_drained_from_later_save(Store& files, const std::string& durable,
                                const std::string& local) {
  constexpr int kMostSavesOfAStep = 1024;
  const std::optional<std::uint64_t> id = id_of_whole_step(files, durable);
  LocalName later = LocalName::parse(base_name(local)).value();
  for (int tries = 0; id && tries < kMostSavesOfAStep; ++tries) {
    ++later.sequence;
    if (*id >> 32 == origin_tag(later.text())) return true;
  }
  return false;
}

}  // namespace

void mark_replaced_saves(Communicator& group, Store& files, const std::string& folder,
                         LocalSurvey& survey) {
  if (survey.steps.empty()) return;
  survey = group.on_root("listing the steps", [&] {
    for (const SavedStep& twin : steps_among(list_run(files, folder))) {
      for (LocalStep& step : survey.steps) {
        if (step.number != twin.number || !step.was_committed()) continue;
        try {
          if (is_drained_from_later_save(files, path_inside(folder, twin.name, folder), step.path))
            step.state = LocalStep::State::stale;
        } catch (const IoError&) {
          // A durable copy that cannot be read must not keep the run from its local one.
        }
      }
    }
    return survey;
  });
}

bool is_drained_from(Store& files, const std::string& durable, const std::string& local) {
  const std::optional<std::uint64_t> id = id_of_whole_step(files, durable);
  return id && *id >> 32 == origin_tag(local);
}

// A conversion that keeps every shard as it is. So each file is written by a rank that has it on
// its own disk, and each byte is verified on its way.
std::vector<std::string> StepCopier::operator()(Communicator& group,
                                                const std::string& path) const {
  const std::string& folder = history->folder;
  const std::int64_t number = LocalName::parse(base_name(path)).value().number;
  const auto [objection, is_there] = group.on_root(kStartingDrain, [&] {
    const Stores listing_once = stores.with_new_cache();
    Store& files = listing_once.files();
    std::pair found(find_objection(files, folder, path), false);
    if (!found.first.empty()) *is_superseded = true;
    for (const SavedStep& step : steps_among(list_run(files, folder))) {
      if (step.number == number)
        found.second = is_drained_from(files, path_inside(folder, step.name, folder), path);
    }
    // The try that put it there may have failed just before this.
    if (found.second) files.sync_directory(folder);
    history->before_publishing = [folder, path](Store& locked) {
      if (const std::string late = find_objection(locked, folder, path); !late.empty())
        throw IoError(late);
    };
    return found;
  });
  if (is_there) return {};
  if (!objection.empty()) throw LostStep(objection);

  const MakeWriter make_writer = [&](const WriteRequest& request) {
    return make_step_writer(request, number, history);
  };
  JobOptions own = options;
  own.threads = BackgroundSave::threads_for(group, options.threads);
  SaveReport report;
  const auto copy = [&](const Stores& sound, const std::string& tables) {
    Job job(group, sound, own);
    job.compares_copies = false;
    WriteRequest request;
    const auto open = [&] {
      request = request_for_native_copy(tables, path_inside(path, native::kIndexName, path));
    };
    const std::uint64_t random = group.together(kStartingDrain, open, random_id);
    request.id = std::uint64_t{origin_tag(path)} << 32 | random >> 32;
    request.path = path_inside(folder, step_name(number), folder);
    report = WriteJob(job, request, {.format = std::string(native::kFormatName)}, Holders::any_rank,
                      make_writer, {})
                 .run();
  };
  std::vector<std::string> warnings = read_local_step(group, stores, hosts, path, copy);
  std::ranges::move(report.warnings, std::back_inserter(warnings));
  return warnings;
}

}  // namespace shardwright
