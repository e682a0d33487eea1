#pragma once

// runtime/jobs/write/ is what saves and conversions share: the ranks fill the files that a format
// has laid out, and rank 0 commits them. It may use all below jobs/. Start with WriteJob::write().

#include <shardwright/checkpoint.h>

#include "formats/common/publish/open_uploads.h"
#include "formats/store/paths.h"
#include "runtime/jobs/write/rank_writer.h"
#include "runtime/jobs/write/upload_files.h"

namespace shardwright {

using MakeWriter = std::function<std::unique_ptr<Writer>(const WriteRequest&)>;

/// Writes and commits a checkpoint, or leaves the destination as it was, apart from the hidden
/// files from which a large conversion can go on (resumer.h). It sets the request's options, and
/// its id unless it has one; every rank passes an otherwise equal one. What it refers to must
/// outlive it.
class WriteJob {
 public:
  /// Without `make_writer`, the options' format decides. `head` is what the report starts from.
  /// Relative paths start from the working directory of this moment.
  WriteJob(Job& job, WriteRequest& request, SaveOptions options, Holders holders,
           MakeWriter make_writer, SaveReport head);

  /// Collective, on any thread. SIGINT and SIGTERM end the process only once it has tidied up.
  SaveReport run();

 private:
  std::optional<std::int64_t> start(Communicator& group);
  void make_own_writer();
  void prepare(Communicator& group);
  void prepare_to_resume(Communicator& group, std::int64_t step);
  std::string tidy_up(bool may_pass);
  std::vector<std::int64_t> lay_out_files(RankLayouts& layouts, RankWriter& own, bool creates_them);
  void take_uploads(FinishedUploads uploads);
  void write(Communicator& group);

  Job& job_;
  // With a cache of its own, since a commit must look afresh, and the source's versions stay
  // pinned.
  Stores stores_;
  PendingUploads files_;
  WriteRequest& request_;
  SaveOptions options_;
  Holders holders_;
  MakeWriter make_writer_;
  SaveReport report_;
  std::string working_directory_ = working_directory();
  Resumer resumer_{job_, files_, request_};
  std::unique_ptr<Writer> writer_;
  std::optional<RankLayouts> layouts_;
  /// On rank 0, by file.
  std::vector<FileDescription> descriptions_;
};

}  // namespace shardwright
