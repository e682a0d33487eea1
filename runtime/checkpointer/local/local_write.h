#pragma once

#include "formats/common/writer.h"
#include "runtime/checkpointer/local/hosts.h"
#include "runtime/engine/job.h"

namespace shardwright {

/// Writes a save into one directory on each host's own disk. Until this goes, the step counts as
/// being written, and no other job removes it. What it refers to must outlive it.
class LocalWrite {
 public:
  LocalWrite(Job& job, WriteRequest& request, const Hosts& hosts, int copies, std::string path);
  LocalWrite(const LocalWrite&) = delete;
  LocalWrite& operator=(const LocalWrite&) = delete;
  ~LocalWrite();

  /// Collective. Returns once all copies are synced, and every host has the commit mark.
  void run(SaveReport& report);
  /// Once the step's branch is in the run's record. Without this, the host's lock file stays, and
  /// shows that the save never returned.
  void finish();

 private:
  class HostWriter;

  void require_own_disk();
  void write_own_shards(SaveReport& report);
  void write_copies(std::int64_t bytes_of_step);

  Job& job_;
  Communicator& group_ = job_.group();
  Store& files_ = job_.stores().files();
  WriteRequest& request_;
  const Hosts& hosts_;
  int copies_;
  std::string path_;
  std::unique_ptr<HostWriter> writer_;
};

}  // namespace shardwright
