#pragma once

#include "formats/store/stores.h"
#include "runtime/engine/local/engine.h"

namespace shardwright {

/// Reads the headers of a few small frames, and throws if one holds no plain tensor.
///
/// A small frame's header is otherwise read with its payload, when the target has begun to change.
/// Reading every header first would double the requests. But what wraps a plain tensor has nearly
/// the same size throughout a checkpoint, and a tensor subclass takes more, so it is enough to try
/// one frame for each size of wrapping.
void probe_small_frames(Engine& engine, Stores stores, const std::vector<Piece>& pieces);

}  // namespace shardwright
