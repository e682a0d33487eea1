#pragma once

#include <shardwright/error.h>

#include "formats/store/stores.h"
#include "runtime/checkpointer/local/hosts.h"

namespace shardwright {

/// A local step is of no use for good, as when some of it is in no copy on the group's hosts. All
/// ranks throw it alike.
class LostStep : public FormatError {
 public:
  using FormatError::FormatError;
};

/// Collective. Runs a job on a local step. It gets the step's shortened tables, and must leave the
/// hosts' copies uncompared.
using ReadStep = std::function<void(const Stores&, const std::string& tables)>;

/// Collective. Calls `read` for the step at `path`. If that meets damage, it calls it once more,
/// through stores that lead around all damage. Returns a warning for each copy that has some.
std::vector<std::string> read_local_step(Communicator& group, const Stores& stores,
                                         const Hosts& hosts, const std::string& path,
                                         const ReadStep& read);

}  // namespace shardwright
