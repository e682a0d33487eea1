#pragma once

#include <vector>

#include "runtime/engine/local/ledger.h"

namespace shardwright {

/// Segments join up only where one ends just as another begins. So slices that overlap, or that
/// leave out a little padding, do not verify their range by themselves.
///
/// Returns the segments that would settle them all, without their sums, and each with a rank that
/// sees the file. Returns none if much of the range is unread, since a slice must not cost the
/// reading of its whole tensor.
std::vector<Segment> missing_sums(const Checksum& checksum, std::vector<Segment> segments);

}  // namespace shardwright
