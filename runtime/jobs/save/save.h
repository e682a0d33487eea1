#pragma once

// runtime/jobs/save/ writes the state that the ranks hold. It may use all below jobs/, jobs/open/
// and jobs/write/. Start with save_now(): it plans who stores what, and hands that to a WriteJob.
// save_behind() first takes a Snapshot of this rank's share, and leaves the writing to a
// BackgroundSave.

#include <functional>

#include <shardwright/checkpoint.h>

#include "runtime/jobs/write/write_job.h"

namespace shardwright {

/// A save, with the stores and the writer that it goes through.
struct SaveTask {
  Stores stores;
  /// Called once, before the save's function returns.
  std::function<Dict()> state;
  std::string path;
  SaveOptions options;
  /// If none, that of the options' format.
  MakeWriter make_writer;
  /// Set if the state is a model that is to be written as its own library would: a flat dict of
  /// plain tensors. It gives the rules for that, which run before those of the options. It is
  /// called before the save's function returns, with the union of the ranks' states.
  std::function<Policy(const Catalog&)> implied_policy = nullptr;
  /// Collective. If set, it writes the request in the place of a WriteJob, and completes the report
  /// that it is given. Rank i then holds the boxes of shard i.
  std::function<SaveReport(Job&, WriteRequest&, SaveReport)> write = nullptr;

  bool has_policy() const { return options.policy || implied_policy; }
};

/// Collective. save() and async_save().
SaveReport save_now(const SaveTask& task);
PendingSave save_behind(const SaveTask& task);

}  // namespace shardwright
