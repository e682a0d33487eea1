#include "runtime/checkpointer/folder/step_writer.h"

#include <algorithm>

#include "formats/common/publish/lineage.h"
#include "formats/common/publish/publication.h"
#include "formats/common/publish/step_names.h"
#include "formats/native/native.h"
#include "formats/native/tables.h"
#include "formats/registry/open/open.h"
#include "formats/registry/registry.h"
#include "runtime/checkpointer/folder/leftovers.h"
#include "runtime/checkpointer/folder/marked_steps.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

// How a step joins its run.
//
// 1. It grows as a whole checkpoint in a hidden workspace, which no resume looks at.
// 2. With the folder locked, one rename makes that workspace `step_N`. From then on a restart finds
//    it.
// 3. Steps that it supersedes are renamed out of the way: an earlier save of the same step, and the
//    later steps of a run that has gone back in time. Only the first kind is ever deleted.
// 4. Steps beyond `keep` go to the trash, and the trash is emptied.
//
// Every change is one rename, so a kill at any point leaves only whole steps in sight. Where a
// directory cannot be renamed, the step's index takes that part: see marked_steps.h.
class StepWriter final : public Writer {
 public:
  StepWriter(const WriteRequest& request, std::int64_t step, std::shared_ptr<RunHistory> history)
      : step_(step),
        history_(std::move(history)),
        workspace_(history_->folder, request.id),
        given_(request),
        request_(request),
        publication_(request_, all_formats(), history_->folder, request.path) {}

  bool is_sharded() const override { return true; }
  std::size_t file_count() const override { return request_.shards; }
  FileLayout file(std::size_t index) const override { return native().file(index); }
  std::string directory() const override {
    return is_in_place() ? path_of(name_in_place()) : workspace_.path();
  }
  std::vector<std::string> warnings() const override { return warnings_; }

  void prepare(Store& files) override {
    publication_.make_directory(files);
    if (!history_->known) history_->remember(steps_among(list_run(files, history_->folder)));
    clear_leftovers(files, history_->folder);  // The clearing after the commit tells what stays.
    if (is_in_place()) {
      std::optional<DirectoryLock> lock;
      if (!preparation.abilities.renames_files) lock.emplace(files, history_->folder);
      choose_name_in_place(files);
      mark_.emplace(history_->folder, name_in_place(), request_.id).claim(files);
    } else {
      workspace_.claim(files);
    }
    native().prepare(files);
    preparation.is_private = native().preparation.is_private;
  }

  void commit(Store& files, const std::vector<std::string>& receipts) override {
    request_.has_stray_uploads = given_.has_stray_uploads;
    // Two jobs that save one step at once would otherwise set each other's aside.
    std::optional<DirectoryLock> lock;
    const auto [name, version] = is_in_place() ? commit_in_place(files, receipts, lock)
                                               : commit_by_rename(files, receipts, lock);
    if (!history_->is_of_drains && has_lineage(files.list(history_->folder)))
      note_durable_branch(files, *lock, history_->has_saved_base ? step_ : history_->base, step_);
    Retirement retirement(files, *lock, request_.id, is_in_place());
    retire_superseded(files, retirement, name);
    std::erase_if(*history_->known, [&](std::int64_t step) { return is_abandoned(step); });
    history_->known->insert(step_);
    history_->base = step_;
    history_->has_saved_base = true;
    history_->base_version = version;
    try {
      retirement.prune(history_->retention, step_);
      lock.reset();
      for (std::string& warning : clear_leftovers(files, history_->folder))
        warnings_.push_back(std::move(warning));
    } catch (const Error& error) {
      warnings_.push_back(fmt::format("older steps stay: {}", error.what()));
    }
  }

  void abandon(Store& files) noexcept override {
    if (!mark_) return workspace_.release(files);
    if (native_) native_->abandon(files);
    mark_->release(files);
  }

 private:
  // The step's name and its step_version().
  using Committed = std::pair<std::string, std::uint64_t>;

  bool is_in_place() const { return !preparation.abilities.renames_directories; }
  // Its path depends on the preparation, which the ranks get only after this writer is made.
  Writer& native() const {
    if (native_) return *native_;
    request_.path = directory();
    request_.overwrite = is_in_place();
    return *(native_ = make_native_writer(request_, all_formats()));
  }

  std::string path_of(const std::string& name) const {
    return path_inside(history_->folder, name, history_->folder);
  }

  void lock_to_publish(Store& files, std::optional<DirectoryLock>& lock) const {
    lock.emplace(files, history_->folder);
    if (history_->before_publishing) history_->before_publishing(files);
  }

  Committed commit_by_rename(Store& files, const std::vector<std::string>& receipts,
                             std::optional<DirectoryLock>& lock) {
    native().commit(files, receipts);
    Committed committed{"", step_version(files, workspace_.path())};
    lock_to_publish(files, lock);
    publication_.publish_by(files, [&] { committed.first = publish(files); });
    workspace_.release(files);
    return committed;
  }

  // The generation is the number of leading zeros.
  std::string name_in_place() const {
    std::string name = step_name(step_);
    return name.insert(name.find('_') + 1, preparation.generation, '0');
  }

  // Another save of the step is replaced where it is. If its index cannot be, the new one comes
  // beside it, and beside any that is being saved.
  void choose_name_in_place(Store& files) {
    std::vector<std::string> names = files.list(history_->folder);
    for (std::string& name : names) {
      if (const std::optional<StepMark> mark = StepMark::named(name)) name = mark->step;
    }
    for (const SavedStep& other : steps_among(names)) {
      if (other.number != step_) continue;
      preparation.generation = other.name.size() - step_name(step_).size() +
                               (preparation.abilities.renames_files ? 0 : 1);
    }
  }

  Committed commit_in_place(Store& files, const std::vector<std::string>& receipts,
                            std::optional<DirectoryLock>& lock) {
    const std::string name = name_in_place();
    lock_to_publish(files, lock);
    finish_departures(files, *lock);
    std::optional<Departure> earlier;
    if (std::ranges::count(files.list(directory()), native::kIndexName) > 0 &&
        !is_own_base(files, name)) {
      const std::string aside = set_aside_name(name, request_.id);
      warnings_.push_back(describe_set_aside(history_->folder, step_, name, aside));
      earlier.emplace(files, *lock, name, request_.id, aside);
      request_.keeps_replaced_files = true;
    }
    publication_.sync_made_directories(files);
    native().commit(files, receipts);
    if (earlier) earlier->finish();
    mark_->release(files);
    return {name, step_version(files, directory())};
  }

  bool is_abandoned(std::int64_t step) const {
    return !history_->is_of_drains && step != step_ && step > std::min(history_->base, step_) &&
           history_->known->contains(step);
  }

  // Where the step exists, the new one comes beside it under one more leading zero. So the folder
  // has a whole one at every moment, also where directories cannot be swapped.
  std::string publish(Store& files) const {
    while (true) {
      std::string name = step_name(step_);
      for (const SavedStep& other : steps_among(files.list(history_->folder))) {
        if (other.number == step_) (name = other.name).insert(name.find('_') + 1, "0");
      }
      if (rename_if_free(files, workspace_.path(), path_of(name))) return name;
    }
  }

  static bool rename_if_free(Store& files, const std::string& from, const std::string& to) {
    try {
      files.rename(from, to, false);
      return true;
    } catch (const IoError&) {
      if (files.kind(to) == PathKind::missing || files.kind(from) == PathKind::missing) throw;
      return false;
    }
  }

  // Oldest first, so that a restart finds the old run's newest step until the last rename, and
  // this one from then on.
  void retire_superseded(Store& files, Retirement& retirement, const std::string& name) {
    bool has_changed = false;
    for (const SavedStep& other : retirement.steps()) {
      const bool is_twin = other.number == step_ &&
                           (is_in_place() ? other.name != name : other.name.size() < name.size());
      if (!is_twin && !is_abandoned(other.number)) continue;
      has_changed = true;
      retirement.unless_gone(other.name, [&] {
        if (is_twin && is_own_base(files, other.name)) return retirement.remove(other.name);
        warnings_.push_back(retirement.set_aside(other.name, step_));
      });
    }
    if (const std::string plain = step_name(step_); name != plain && !is_in_place()) {
      has_changed = true;
      retirement.unless_gone(name, [&] { rename_if_free(files, path_of(name), path_of(plain)); });
    }
    if (has_changed) files.sync_directory(history_->folder);
  }

  bool is_own_base(Store& files, const std::string& name) const {
    return history_->base_version != 0 &&
           index_version(files, path_of(name)) == history_->base_version;
  }

  std::int64_t step_;
  std::shared_ptr<RunHistory> history_;
  Workspace workspace_;
  std::optional<SavingMark> mark_;
  const WriteRequest& given_;
  mutable WriteRequest request_;
  Publication publication_;
  mutable std::unique_ptr<Writer> native_;
  std::vector<std::string> warnings_;
};

}  // namespace

std::vector<std::string> list_run(Store& files, const std::string& folder) {
  const PathKind kind = files.kind(folder);
  if (kind == PathKind::missing) return {};
  if (kind != PathKind::directory) {
    fail<UsageError>(
        "{}: is a file, and no run folder. To start from a checkpoint, give it as init_from",
        printable(folder));
  }
  const std::vector<std::string> names =
      without_unfinished_steps({files, folder, files.list(folder)});
  return without_emptied_steps({files, folder, names});
}

void RunHistory::remember(const std::vector<SavedStep>& steps) {
  known.emplace();
  for (const SavedStep& step : steps) known->insert(step.number);
}

std::uint64_t step_version(Store& files, const std::string& path) try {
  return index_version(files, path);
} catch (const IoError&) {
  return 0;  // Another job has moved it.
}

std::unique_ptr<Writer> make_step_writer(const WriteRequest& request, std::int64_t step,
                                         std::shared_ptr<RunHistory> history) {
  return std::make_unique<StepWriter>(request, step, std::move(history));
}

}  // namespace shardwright
