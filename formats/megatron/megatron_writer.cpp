// The folder that Megatron's --load takes: a `torch_dist` checkpoint named "release", and the
// tracker file that points to it. From a release, Megatron starts at iteration 0 and asks for no
// optimizer or random state.
#include <algorithm>

#include "formats/common/publish/file_writer.h"
#include "formats/common/publish/replacement.h"
#include "formats/common/publish/step_names.h"
#include "formats/common/recognize/recognize.h"
#include "formats/megatron/megatron.h"
#include "formats/megatron/torch_dist_writer.h"
#include "shard/fail.h"

namespace shardwright::megatron {
namespace {

// The request's options without its state, for something inside its directory.
WriteRequest request_inside(const WriteRequest& request, std::string_view name) {
  WriteRequest inside;
  inside.path = path_inside(request.path, name, request.path);
  inside.id = request.id;
  inside.overwrite = request.overwrite;
  inside.sync = request.sync;
  inside.source = request.source;
  if (name == kRelease) inside.resumed = request.resumed;  // The tracker is always made anew.
  return inside;
}

class MegatronWriter final : public Writer {
 public:
  MegatronWriter(const WriteRequest& request, const Formats& formats)
      : request_(request),
        formats_(formats),
        release_request_(request_inside(request, kRelease)),
        tracker_request_(request_inside(request, kTrackerName)),
        release_(request, release_request_, formats) {}

  bool is_sharded() const override { return release_.is_sharded(); }
  std::size_t file_count() const override { return release_.file_count(); }
  FileLayout file(std::size_t index) const override {
    return release_.lay_out(index, preparation.generation);
  }
  std::string upload_path(const std::string& path) const override {
    return release_.upload_path(path);
  }
  std::string directory() const override { return release_.directory(); }
  std::vector<std::string> warnings() const override { return release_.warnings(); }

  void prepare(Store& files) override {
    // A write in another format may have been killed here.
    if (files.kind(request_.path) == PathKind::directory) {
      std::vector<std::string> names = files.list(request_.path);
      std::erase(names, kRelease);
      clear_ended_writes(formats_, files, request_.path, names);
    }
    examine(files);
    release_.preparation = preparation;
    release_.prepare(files);
    preparation = release_.preparation;
  }

  // The tracker is made first, so that only its rename can fail once the release is there.
  void commit(Store& files, const std::vector<std::string>& receipts) override {
    files.refresh();
    if (!examine(files)) {
      FileLayout layout;
      layout.append(kRelease);
      tracker_.emplace(tracker_request_, formats_, std::move(layout)).prepare(files);
      write_file(files, tracker_->file(0), preparation.is_private, request_.sync);
    }
    release_request_.has_stray_uploads = request_.has_stray_uploads;
    release_.commit(files, receipts);
    if (tracker_) tracker_->commit(files, {});
  }

  void abandon(Store& files) noexcept override {
    if (tracker_) tracker_->abandon(files);
    release_.abandon(files);
  }

 private:
  // Refuses a destination that may not be written to. Returns whether it has the right tracker.
  bool examine(Store& files) const {
    const Publication publication(request_, formats_, request_.path, {});
    const PathKind kind = files.kind(request_.path);
    if (kind == PathKind::missing) return false;
    if (kind != PathKind::directory) {
      fail<UsageError>("{}: already exists, and is not the directory that this format needs",
                       printable(request_.path));
    }
    const Directory run{files, request_.path, without_bookkeeping(files.list(request_.path))};
    if (run.has(kTrackerName) && read_tag(*run.open(kTrackerName)) != kRelease) {
      fail<UsageError>(
          "{}: is the folder of a training run, which would start again from iteration 0, and "
          "overwrite its own steps; write to a new path",
          printable(request_.path));
    }
    std::vector<std::string> rivals = formats_.checkpoint_names(run.names);
    for (const SavedStep& step : steps_among(run.names)) rivals.push_back(step.name);
    if (run.has("latest")) rivals.emplace_back("latest");
    if (!rivals.empty()) {
      fail<UsageError>(
          "{}: holds {}, which would be read in place of the new checkpoint; move that away, or "
          "write to a new path",
          printable(request_.path), list_briefly(rivals));
    }
    if (run.has(kTrackerName) && !request_.overwrite) publication.refuse_existing();
    // The release's own writer tells a checkpoint from what a killed write has left there.
    publication.require_empty(names_where(run.names, [](auto name) { return name != kRelease; }));
    return run.has(kTrackerName);
  }

  const WriteRequest& request_;
  const Formats& formats_;
  WriteRequest release_request_;
  WriteRequest tracker_request_;
  TorchDistWriter release_;
  std::optional<FileWriter> tracker_;
};

}  // namespace

std::unique_ptr<Writer> make_writer(const WriteRequest& request, const Formats& formats) {
  return std::make_unique<MegatronWriter>(request, formats);
}

}  // namespace shardwright::megatron
