#pragma once

// runtime/jobs/convert/ opens a checkpoint, lets the policy rename and reshape its catalog, and
// writes that catalog as a save would. No tensor is ever whole in memory. It may use the jobs that
// open, load and write. Start with convert_checkpoint().

#include <shardwright/checkpoint.h>

#include "formats/common/writer.h"
#include "formats/store/stores.h"
#include "runtime/jobs/open/apply_policy.h"

namespace shardwright {

/// Collective. convert() through given stores.
SaveReport convert_checkpoint(Stores stores, const std::string& source,
                              const std::string& destination, const ConvertOptions& options);

/// The two halves of a conversion, for a job that writes what it has made of several sources. All
/// calls are collective. The options must outlive it.
class ConversionJob {
 public:
  ConversionJob(Stores stores, std::vector<std::string> sources, std::string destination,
                const ConvertOptions& options);

  Job& job() { return job_; }
  /// The source's catalog, after the policy and the adapter.
  Catalog open(const std::string& source);
  /// `source` is the one whose configuration and tokenizer go along.
  SaveReport write(Catalog catalog, const std::string& source);

  /// For a job of one rank: what open() and write() would ask the format to write, short of all
  /// that reads payload. Adds their warnings to `head`.
  WriteRequest rehearse(const std::string& source, SaveReport& head);

 private:
  Catalog open_as_stored(const std::string& source);
  WriteRequest request_for(Catalog catalog, const std::string& source, SaveReport& head);

  Stopwatch stopwatch_;
  std::string destination_;
  const ConvertOptions& options_;
  Job job_;
  /// The tensors of ConvertOptions::like.
  Dict like_;
  Target like_target_{&like_};
  Additions additions_;
  std::vector<std::string> warnings_;
  /// Of the source that was opened last.
  bool unwraps_ = false;
};

}  // namespace shardwright
