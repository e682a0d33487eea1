#pragma once

#include <atomic>

#include "runtime/jobs/write/resumer.h"

namespace shardwright {

/// Uploads that have all their parts, by the path that the file has in its layout.
using FinishedUploads = std::map<std::string, Upload>;

/// Collective. Writes the files into a bucket. `sizes` are those of all files, and are needed only
/// if the ranks fill each other's. `uploaded` counts this rank's bytes as they arrive.
///
/// A file's owner begins its upload. The parts of all files are then dealt out to the ranks in even
/// runs, or else each owner keeps its own. Last, the ranks pass each other the checksums that lie
/// in others' parts. Rank 0 gets the uploads that are still open, and any that may have a twin,
/// without their receipts if they are complete.
///
/// A resumed write goes on with the earlier uploads, and deals out the parts that they lack.
FinishedUploads upload_files(RankLayouts& layouts, Resumer& resumer, Uploads& uploads,
                             const std::vector<std::int64_t>& sizes,
                             std::atomic<std::int64_t>& uploaded);

}  // namespace shardwright
