#pragma once

#include <map>
#include <set>

#include "formats/store/forwarding_store.h"
#include "runtime/group/communicator.h"

// Reading around damage, where several hosts have a copy of each file at the same path.
//
// The exchange already fetches a file from whichever rank sees it. So it is enough to hide the
// damaged copies. If every copy of a file is damaged, the best one stays in sight, and its bad
// blocks are replaced in memory by those of the others.
namespace shardwright {

/// The most bytes that are replaced in memory, over all files.
inline constexpr std::int64_t kMostMendedBytes = std::int64_t{64} << 20;

/// Bytes by their offsets in a file.
using Patches = std::map<std::int64_t, std::string>;

struct SoundCopies {
  /// A sentence for each copy that is damaged or cannot be read.
  std::vector<std::string> faults;
  /// Why some block is in no copy; empty if each is.
  std::string loss;
  /// Whether that may be only because a copy cannot be read for now.
  bool may_pass = false;
  /// By path: the hosts whose copies are not to be read.
  std::map<std::string, std::set<std::string>> hidden;
  std::map<std::string, Patches> patches;
};

/// Collective. Reads every copy of the files, which have these block checksums, by path. The
/// `ranks_on_host` ranks of a host share that work.
SoundCopies find_sound_copies(Communicator& group, Store& files, int ranks_on_host,
                              const std::map<std::string, std::vector<Checksum>>& checksums);

/// A host's files as `copies` would have them. Both arguments must outlive it.
class MendedStore final : public ForwardingStore {
 public:
  MendedStore(Store& behind, const SoundCopies& copies, std::string host)
      : ForwardingStore(behind), copies_(copies), host_(std::move(host)) {}

  PathKind kind(const std::string& path) override;
  std::unique_ptr<File> open(const std::string& path) override;

 private:
  const SoundCopies& copies_;
  std::string host_;
};

}  // namespace shardwright
