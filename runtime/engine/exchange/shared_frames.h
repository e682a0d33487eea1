#pragma once

#include <set>

#include "runtime/engine/exchange/order.h"
#include "runtime/engine/local/engine.h"
#include "runtime/group/communicator.h"

namespace shardwright {

/// Collective. Gives the `pieces` that have large frames in shared files their real layouts, so
/// that they can be cut where their bytes really are. One rank that sees the file reads each
/// header, for all that need it. `hidden` has the files that some rank cannot see.
void resolve_frames_together(Communicator& group, Stores stores, Engine& engine,
                             OrderReader& reader, const std::set<std::string>& hidden,
                             std::vector<Piece>& pieces,
                             const std::function<bool(const std::string&)>& is_shared);

}  // namespace shardwright
