#include "runtime/checkpointer/step_writer.h"

#include <algorithm>

#include "formats/common/publish/publication.h"
#include "formats/common/publish/step_names.h"
#include "formats/native/native.h"
#include "formats/native/tables.h"
#include "formats/registry/registry.h"
#include "runtime/checkpointer/leftovers.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

// 0 unless the directory is a native checkpoint, and no link to one: only those are ever removed.
// Another tool may have a file of the index's name too, but not the data files or tables.
std::uint64_t index_version(Store& files, const std::string& path) {
  const std::string index = path_inside(path, native::kIndexName, path);
  if (files.kind(index) != PathKind::file || files.examine(path).is_link) return 0;
  const auto file = files.open(index);
  const bool is_native =
      std::ranges::any_of(files.list(path), native::is_data_file_name) || is_native_index(*file);
  return is_native ? file->version() : 0;
}

// How a step joins its run.
//
// 1. It grows as a whole checkpoint in a hidden workspace, which no resume looks at.
// 2. With the folder locked, one rename makes that workspace `step_N`. From then on a restart finds
// it.
// 3. Steps that it supersedes are renamed out of the way: an earlier save of the same step, and the
//    later steps of a run that has gone back in time. Only the first kind is ever deleted.
// 4. Steps beyond `keep` go to the trash, and the trash is emptied.
//
// Every change is one rename, so a kill at any point leaves only whole steps in sight.
class StepWriter final : public Writer {
 public:
  StepWriter(const WriteRequest& request, std::int64_t step, std::shared_ptr<RunHistory> history)
      : step_(step),
        history_(std::move(history)),
        workspace_(history_->folder, request.id),
        request_(request),
        publication_(request_, all_formats(), history_->folder, request.path) {
    request_.path = workspace_.path();
    native_ = make_native_writer(request_, all_formats());
  }

  bool is_sharded() const override { return native_->is_sharded(); }
  std::size_t file_count() const override { return native_->file_count(); }
  FileLayout file(std::size_t index) const override { return native_->file(index); }
  std::vector<std::string> warnings() const override { return warnings_; }

  void prepare(Store& files) override {
    publication_.make_directory(files);
    if (!history_->known) {
      history_->known.emplace();
      for (const SavedStep& step : steps(files)) history_->known->insert(step.number);
    }
    clear_leftovers(files, history_->folder);  // The clearing after the commit tells what stays.
    workspace_.claim(files);
    native_->prepare(files);
  }

  void commit(Store& files, const std::vector<std::string>& receipts) override {
    native_->commit(files, receipts);
    const std::uint64_t version = step_version(files, workspace_.path());
    // Two jobs that save one step at once would otherwise set each other's aside.
    std::optional<DirectoryLock> lock(std::in_place, files, history_->folder);
    std::string name;
    publication_.publish_by(files, [&] { name = publish(files); });
    workspace_.release(files);
    retire_superseded(files, name);
    std::erase_if(*history_->known, [&](std::int64_t step) { return is_abandoned(step); });
    history_->known->insert(step_);
    history_->base = step_;
    history_->base_version = version;
    try {
      prune(files);
      lock.reset();
      for (std::string& warning : clear_leftovers(files, history_->folder))
        warnings_.push_back(std::move(warning));
    } catch (const Error& error) {
      warnings_.push_back(fmt::format("older steps stay: {}", error.what()));
    }
  }

  void abandon(Store& files) noexcept override { workspace_.release(files); }

 private:
  std::string path_of(const std::string& name) const {
    return path_inside(history_->folder, name, history_->folder);
  }
  std::vector<SavedStep> steps(Store& files) const {
    return steps_among(files.list(history_->folder));
  }
  bool is_abandoned(std::int64_t step) const {
    return step != step_ && step > std::min(history_->base, step_) &&
           history_->known->contains(step);
  }

  // Where the step exists, the new one comes beside it under one more leading zero. So the folder
  // has a whole one at every moment, also where directories cannot be swapped.
  std::string publish(Store& files) const {
    while (true) {
      std::string name = step_name(step_);
      for (const SavedStep& other : steps(files)) {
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
  void retire_superseded(Store& files, const std::string& name) {
    bool has_changed = false;
    for (const SavedStep& other : steps(files)) {
      const bool is_twin = other.number == step_ && other.name.size() < name.size();
      if (!is_twin && !is_abandoned(other.number)) continue;
      has_changed = true;
      unless_gone(files, other.name, [&] { retire(files, other); });
    }
    if (const std::string plain = step_name(step_); name != plain) {
      has_changed = true;
      unless_gone(files, name, [&] { rename_if_free(files, path_of(name), path_of(plain)); });
    }
    if (has_changed) files.sync_directory(history_->folder);
  }

  void retire(Store& files, const SavedStep& step) {
    if (step.number == step_ && history_->base_version != 0 &&
        index_version(files, path_of(step.name)) == history_->base_version) {
      return move_to_trash(files, history_->folder, step.name, request_.id);
    }
    const std::string aside = set_aside_name(step.name, request_.id);
    files.rename(path_of(step.name), path_of(aside), false);
    warnings_.push_back(fmt::format("step {} supersedes {}, which is set aside as {}", step_,
                                    step.name, printable(path_of(aside))));
  }

  void prune(Store& files) const {
    if (history_->keep == 0) return;
    std::vector<SavedStep> all = steps(files);
    std::ranges::reverse(all);
    std::set<std::int64_t> newest;
    bool has_changed = false;
    for (const SavedStep& step : all) {
      unless_gone(files, step.name, [&] {
        if (step.number > step_ || index_version(files, path_of(step.name)) == 0) return;
        if (std::ssize(newest) < history_->keep) newest.insert(step.number);
        if (newest.contains(step.number)) return;
        if (history_->keep_every > 0 && step.number % history_->keep_every == 0) return;
        move_to_trash(files, history_->folder, step.name, request_.id);
        has_changed = true;
      });
    }
    // Otherwise a power cut could bring a step back without its files.
    if (has_changed) files.sync_directory(history_->folder);
  }

  // Another job may move or remove a step at any time.
  void unless_gone(Store& files, const std::string& name, const std::function<void()>& action) const
      try {
    action();
  } catch (const IoError&) {
    if (files.kind(path_of(name)) != PathKind::missing) throw;
  }

  std::int64_t step_;
  std::shared_ptr<RunHistory> history_;
  Workspace workspace_;
  WriteRequest request_;
  Publication publication_;
  std::unique_ptr<Writer> native_;
  std::vector<std::string> warnings_;
};

}  // namespace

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
