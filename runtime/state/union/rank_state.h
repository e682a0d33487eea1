#pragma once

#include <string>
#include <vector>

#include <shardwright/value.h>

#include "shard/catalog.h"

namespace shardwright {

/// A tensor as ranks tell each other of it: everything but its values.
class TensorNote final : public Entry {
 public:
  TensorNote(DType dtype, Shape shape, Role role, Sharding sharding)
      : Entry(dtype, std::move(shape), role), sharding(std::move(sharding)) {}
  /// None: the values are elsewhere.
  void append_pieces(const Box&, const Destination&, std::vector<Piece>&) const override {}

  /// What a rank holds, or in the union of all ranks' states, what each stores. A rank that holds
  /// a whole plain Tensor says so by a mesh of no dimensions.
  Sharding sharding;
  /// In the union: whether several ranks hold some element, so that their values must be compared.
  bool has_replicas = false;
};

const TensorNote& note_of(const Value& tensor);

/// The state of one rank as a plain tree of live tensors: Stateful objects are replaced by their
/// state dicts, and PerRank values by per-rank dicts that hold this rank's alone. Large
/// plain values are packed if it `packs`, and else none is.
Value flatten_state(Value state, int rank, int world_size, bool packs);

/// What `node`, which may be null, has under a key or position; or null.
const Value* child_of(const Value* node, const Value& key);

/// Encodes a tree whose tensors are live ones of `rank`, or TensorNotes.
std::string encode_notes(const Value& tree, int rank);
/// A tree of StoredTensors whose entries are TensorNotes.
Value decode_notes(std::string_view encoded);

}  // namespace shardwright
