#pragma once

#include "runtime/engine/local/engine.h"
#include "runtime/jobs/write/file_filler.h"
#include "runtime/jobs/write/stretches.h"

// On a file system, a write notes a CRC-32 with each stretch of payload, and syncs nothing for it.
// The write that resumes it reads each stretch back. That finds whatever a power cut has lost or
// anybody has damaged, and it gives the checksums that the format stores for those bytes.
namespace shardwright {

/// Sums up the runs that are written to one file. The layout must outlive it.
class StretchRecorder {
 public:
  StretchRecorder(const FileLayout& layout, std::int64_t longest)
      : payload_(layout), longest_(longest) {}

  /// Passes each run on to `write`, and then counts it. This must outlive the result.
  WriteRun behind(WriteRun write);
  /// Those since the last call. Not while runs are written.
  std::vector<SummedRange> take() { return std::exchange(stretches_, {}).in_order(); }

 private:
  PayloadMap payload_;
  std::int64_t longest_;
  std::mutex mutex_;
  Stretches stretches_;
};

/// Writes zeros wherever the file has neither payload nor a literal.
void clear_gaps(const FileLayout& layout, OutputFile& file);

/// Reads stretches back, and writes the checksums that lie wholly within one to `file`. Those are
/// wrong if the stretch is, and are then written again with it. `keep` gets each stretch that is
/// right, with its parts of the other checksums.
void check_stretches(Store& files, const EngineOptions& options, const FileLayout& layout,
                     std::span<const SummedRange> stretches, OutputFile& file,
                     const std::function<void(ByteRange, const SumParts&)>& keep);

}  // namespace shardwright
