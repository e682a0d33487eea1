#include "runtime/jobs/write/write_job.h"

#include <algorithm>
#include <thread>
#include <typeinfo>

#include "formats/common/publish/publication.h"
#include "formats/registry/registry.h"
#include "formats/store/paths.h"
#include "runtime/engine/join_accounts.h"
#include "runtime/group/waiting/deferred_signals.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

constexpr std::string_view kPreparing = "preparing the destination";

// Collective. Whether what the ranks write to one file in this directory is known to add up.
bool can_share_files(Communicator& group, Store& files, const std::string& directory) {
  if (group.size() == 1) return true;
  // An empty id stands for several mounts.
  const auto merge = [](Mount& all, const Mount& later) {
    all = {all.id == later.id ? all.id : "", all.is_coherent && later.is_coherent};
  };
  return group.reduce(
      "examining the destination", [&] { return files.mount_of(directory); }, merge,
      [](const Mount& all) { return all.is_coherent || !all.id.empty(); });
}

// Within a catch block: whether the same write could succeed another time, as after a signal, a
// lost rank or a failure of storage.
bool may_failure_pass() try { throw; } catch (const Error& error) {
  return typeid(error) == typeid(Error) || typeid(error) == typeid(IoError);
} catch (...) {
  return false;
}

// Within a catch block: throws the same, with a sentence more if it is a failure of storage.
[[noreturn]] void rethrow_with(const std::string& sentence) try {
  throw;
} catch (const IoError& error) {
  if (sentence.empty()) throw;
  fail<IoError>("{}. {}", error.what(), sentence);
}

}  // namespace

WriteJob::WriteJob(Job& job, WriteRequest& request, SaveOptions options, Holders holders,
                   MakeWriter make_writer, SaveReport head)
    : job_(job),
      stores_(job.stores().with_new_cache()),
      files_(stores_.files()),
      request_(request),
      options_(std::move(options)),
      holders_(holders),
      make_writer_(std::move(make_writer)),
      report_(std::move(head)) {
  request.overwrite = options_.overwrite;
  request.sync = options_.sync;
  request.model.max_shard_size = options_.max_shard_size;
  request.model.assets = options_.assets;
  request.model.whole_snapshot = options_.whole_snapshot;
}

SaveReport WriteJob::run() {
  Communicator& group = job_.group();
  const DeferredSignals deferred;
  const PatienceScope while_tidying_up = group.lend_patience();
  try {
    write(group);
  } catch (...) {
    layouts_.reset();
    if (group.rank() == 0) rethrow_with(tidy_up(may_failure_pass()));
    if (DeferredSignals::has_arrived()) {
      // A launcher kills all ranks as soon as one has gone, and rank 0 is still tidying up.
      std::this_thread::sleep_for(std::chrono::milliseconds(500));
    }
    throw;
  }
  layouts_.reset();
  return report_;
}

// On rank 0, after a failure. Returns what to say of the files that stay.
std::string WriteJob::tidy_up(bool may_pass) {
  files_.abort_all();
  // A mistake in the options, such as a missing --overwrite, must not cost an earlier write's work.
  bool stays = resumer_.has_progress() && (may_pass || resumer_.is_undecided());
  try {
    if (!stays) resumer_.forget();
  } catch (const Error&) {
    stays = resumer_.has_progress();
  }
  if (stays) {
    writer_.reset();
    return resumer_.leave();
  }
  if (writer_) writer_->abandon(files_);
  return "";
}

// The ranks compare the path as it was given, since their working directories may be spelt
// differently. This also draws the id of the write. For a conversion that is worth resuming, it
// returns the step of its legs.
std::optional<std::int64_t> WriteJob::start(Communicator& group) {
  std::vector<NamedEntry> tensors;
  const auto resolve = [&] {
    const Format& format = format_to_write(options_.format, request_.path);
    report_.format = format.name;
    const std::string destination = fmt::format(
        "{} as {}", printable(request_.path),
        format.is_model_folder
            ? fmt::format("{} in files of {} bytes", format.name, options_.max_shard_size)
            : printable(report_.format));
    for (std::string* path : {&request_.path, &request_.model.assets, &request_.source}) {
      if (!path->empty()) *path = absolute_path(*path, working_directory_);
    }
    tensors = stored_tensors(request_.catalog.root);
    for (const NamedEntry& tensor : tensors) job_.engine().set_name(*tensor.entry, tensor.name);
    report_.tensors = std::ssize(tensors);
    return destination;
  };
  const auto refuse = [](const std::string& own, int rank, const std::string& other) {
    fail<UsageError>("all ranks write one checkpoint, but rank 0 names {} and rank {} names {}",
                     own, rank, other);
  };
  const auto [id, step] = group.agree("starting to write", resolve, refuse, [&] {
    std::optional<std::int64_t> wished;
    if (!request_.source.empty()) wished = Resumer::wished_step();
    if (wished && !Resumer::is_worthwhile(tensors, *wished)) wished.reset();
    return std::pair(request_.id != 0 ? request_.id : random_id(), wished);
  });
  request_.id = id;
  return step;
}

void WriteJob::make_own_writer() {
  if (writer_) return;
  // Each rank loads what the destination needs here, where a failure is all ranks'.
  files_.uploads(request_.path);
  writer_ = make_writer_ ? make_writer_(request_) : make_writer(report_.format, request_);
}

// Only rank 0 looks at the destination before it is made, since a network file system may remember
// for a while that a name is missing.
void WriteJob::prepare(Communicator& group) {
  const auto make = [&] { make_own_writer(); };
  const Preparation preparation = group.together(kPreparing, make, [&] {
    writer_->preparation.abilities = files_.abilities(request_.path);
    // Only this rank may look at the destination, so format_to_write() cannot decide this.
    if (options_.format.empty() && !make_writer_) refuse_misleading_name(files_, request_.path);
    writer_->prepare(files_);
    return writer_->preparation;
  });
  writer_->preparation = preparation;
  layouts_.emplace(job_, request_, *writer_, holders_);
}

// What the files are made from shows only once the destination is prepared, and that has to be done
// under the id of the earlier write.
void WriteJob::prepare_to_resume(Communicator& group, std::int64_t step) {
  group.together(kPreparing, [&] { make_own_writer(); });
  if (resumer_.take_over(writer_->directory(), report_.format)) writer_.reset();
  prepare(group);
  if (resumer_.begin(*layouts_, step)) return;
  request_.id = group.on_root(kPreparing, [&] {
    resumer_.forget();
    writer_->abandon(files_);
    request_.resumed.reset();
    return random_id();
  });
  layouts_.reset();
  writer_.reset();
  prepare(group);
  resumer_.begin(*layouts_, step);
}

// Returns the size of each file's payload, or in a bucket of each file, if the ranks need that.
std::vector<std::int64_t> WriteJob::lay_out_files(RankLayouts& layouts, RankWriter& own,
                                                  bool creates_them) {
  struct Sizes {
    std::int64_t total = 0;
    std::int64_t files = 0;
    std::vector<std::int64_t> by_file;
  };
  const auto keep_descriptions = [&](std::vector<std::vector<FileDescription>>&& by_rank) {
    Sizes sizes;
    const bool is_uploaded = files_.uploads(request_.path) != nullptr;
    std::vector<std::string> upload_paths;
    for (std::size_t index = 0; index < writer_->file_count(); ++index) {
      descriptions_.push_back(
          std::move(by_rank[index % by_rank.size()].at(index / by_rank.size())));
      const FileDescription& file = descriptions_.back();
      sizes.total += file.payload;
      sizes.files += file.payload > 0 ? 1 : 0;
      if (layouts.fills_others_files())
        sizes.by_file.push_back(is_uploaded ? file.size : file.payload);
      if (is_uploaded && file.size > 0)
        upload_paths.push_back(writer_->upload_path(own.path_of(file, index)));
    }
    if (is_uploaded) record_uploads(files_, {writer_->directory(), request_.id}, upload_paths);
    return sizes;
  };
  Sizes sizes = job_.group().gather(
      "creating the files", [&] { return own.describe_files(creates_them); }, keep_descriptions);
  report_.bytes_written += sizes.total;
  report_.files += sizes.files;
  return std::move(sizes.by_file);
}

// On rank 0. The writer completes those under final names as it commits.
void WriteJob::take_uploads(FinishedUploads uploads) {
  std::vector<Upload> hidden;
  for (auto& [path, upload] : uploads) {
    request_.has_stray_uploads = request_.has_stray_uploads || upload.may_have_twin;
    if (upload.receipts.empty()) continue;
    upload.path == path ? hidden.push_back(std::move(upload)) : files_.add(path, std::move(upload));
  }
  overlap_requests(request_.path, hidden.size(), [&](std::size_t i) {
    files_.uploads(request_.path)->complete(hidden[i], /*replace=*/true);
  });
}

// The files grow under hidden names, so that the destination reads as before until the commit. That
// is the last act of the last round: rank 0 makes it only once every rank has reported its bytes
// written, and every checksum of the source has been found right.
void WriteJob::write(Communicator& group) {
  const std::optional<std::int64_t> step = start(group);
  step ? prepare_to_resume(group, *step) : prepare(group);
  const Abilities::Writes writes = writer_->preparation.abilities.writes;
  const bool shares_files =
      writes == Abilities::Writes::anywhere && can_share_files(group, files_, writer_->directory());
  RankLayouts& layouts = *layouts_;
  RankWriter own(layouts, resumer_, files_);
  if (!shares_files) layouts.gather_through_exchange();
  const std::vector<std::int64_t> sizes = lay_out_files(layouts, own, shares_files);

  const bool is_uploaded = writes == Abilities::Writes::in_parts;
  const std::int64_t kept =
      resumer_.stretches().empty() ? 0 : own.keep_whole_stretches(shares_files);
  std::atomic<std::int64_t> uploaded = 0;
  const ProgressBoard::Meter meter(group.progress(), "writing", report_.bytes_written - kept, [&] {
    return is_uploaded ? uploaded.load() : job_.engine().bytes_streamed();
  });
  FinishedUploads uploads;
  if (is_uploaded)
    uploads = upload_files(layouts, resumer_, *files_.uploads(request_.path), sizes, uploaded);
  struct Accounts {
    WriteAccount written;
    ReadAccount read;
    std::int64_t bytes_kept = 0;
  };
  const auto fill = [&] {
    WriteAccount written;
    if (shares_files) {
      written = own.fill_shared_files(sizes);
    } else if (!is_uploaded) {
      own.write_own_files();
    }
    return Accounts{std::move(written), resumer_.finish_reading(), resumer_.bytes_kept};
  };
  const auto merge = [](Accounts& all, Accounts& later) {
    WriteAccount::merge(all.written, later.written);
    all.bytes_kept += later.bytes_kept;
  };
  const auto commit = [&](Accounts&& all) {
    all.read.count_unverified();
    resumer_.forget();
    own.complete_sums(all.written);
    if (!shares_files && !is_uploaded) own.require_whole(descriptions_);
    take_uploads(std::move(uploads));
    std::vector<std::string> receipts;
    for (FileDescription& file : descriptions_) receipts.push_back(std::move(file.receipt));
    writer_->commit(files_, receipts);
    return std::tuple(all.read.total, all.bytes_kept, writer_->warnings());
  };
  const auto [total, bytes_kept, warnings] =
      join_accounts(job_, group, "writing", fill, merge, commit);
  report_.bytes_resumed = bytes_kept;
  report_.bytes_read = total.bytes_read;
  report_.bytes_unverified = total.bytes_unverified;
  report_.warnings.insert(report_.warnings.end(), warnings.begin(), warnings.end());
}

}  // namespace shardwright
