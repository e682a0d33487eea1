#pragma once

#include "formats/store/forwarding_store.h"
#include "runtime/group/communicator.h"

namespace shardwright {

/// The phase of every round in opening.
inline constexpr std::string_view kOpening = "opening the checkpoint";

/// The files that any rank of a group sees, for reading. Every call, also on its files, is
/// collective, so all ranks must run the same code on it, on one thread. A file that differs
/// between the ranks that see it is a FormatError.
class PooledStore final : public ForwardingStore {
 public:
  PooledStore(Communicator& group, Store& own) : ForwardingStore(own), group_(group), own_(own) {}

  PathKind kind(const std::string& path) override;
  std::vector<std::string> list(const std::string& directory) override;
  std::unique_ptr<File> open(const std::string& path) override;

 private:
  Communicator& group_;
  Store& own_;
};

}  // namespace shardwright
