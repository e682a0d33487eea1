#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <shardwright/sharded_tensor.h>

#include "shard/piece.h"

// An entry describes where a tensor's elements are stored. Formats make entries with the functions
// at the end of this file, and the engine asks them for pieces.
namespace shardwright {

struct Selection;

/// The memory that receives a box: the address of its first element, and strides in bytes.
struct Destination {
  std::byte* data = nullptr;
  Strides strides;
  Device device;
};

/// The whole of `target` as a destination.
Destination destination_in(const Tensor& target);

/// A tensor of a catalog. Immutable, safe to share between threads, and never does I/O. Its
/// address is its identity: tied names share one entry.
class Entry {
 public:
  Entry(DType dtype, Shape shape, Role role) : dtype(dtype), shape(std::move(shape)), role(role) {}
  virtual ~Entry() = default;

  /// Appends pieces that fill each element of `box`, which is not empty, exactly once.
  virtual void append_pieces(const Box& box, const Destination& destination,
                             std::vector<Piece>& pieces) const = 0;
  /// The same for a selection, which is how views ask. The default works through append_pieces().
  /// An entry that wraps another must override it, and pass the selection on.
  virtual void append_selected(const Selection& selection, std::vector<Piece>& pieces) const;
  /// The non-empty boxes in which the tensor is stored.
  virtual std::vector<Box> stored_boxes() const;
  /// Why the tensor cannot be read, or empty if it can. The rest of its checkpoint still loads.
  virtual std::string defect() const { return {}; }

  const DType dtype;
  const Shape shape;
  const Role role;
};

using EntryPtr = std::shared_ptr<const Entry>;

/// Throws FormatError, naming the tensor, if the entry has a defect.
void require_readable(const Entry& entry, std::string_view name);

/// The piece for its first element. An entry that has no elements, or a defect, has none.
std::optional<Piece> first_piece_of(const Entry& entry);

/// The casts that lead from the stored dtype to the entry's, judged by its first element. An entry
/// that has no elements, or a defect, has no casts.
Conversion conversion_of(const Entry& entry);

/// A box of a tensor and where it is stored.
struct Chunk {
  Box box;
  StoredView view;
};

/// A box whose elements are a tensor in memory, which the chunk keeps alive.
Chunk memory_chunk(const Box& box, const Tensor& tensor);

/// Appends the piece, if any, that `chunk` gives to `box`. For entries that compute their chunks.
void append_overlap(const Chunk& chunk, DType dtype, const Box& box, const Destination& destination,
                    std::vector<Piece>& pieces);

/// A tensor stored in one place.
EntryPtr make_entry(DType dtype, Shape shape, StoredView view, Role role = Role::plain);
/// A tensor stored in chunks. If they leave a hole or overlap, the entry has that defect, prefixed
/// with `origin`, the file that lists them.
EntryPtr make_chunked_entry(DType dtype, Shape shape, std::vector<Chunk> chunks,
                            std::string_view origin, Role role = Role::plain);
/// A tensor that is listed but refused when read. `defect` names the file and the cause.
EntryPtr make_defective_entry(DType dtype, Shape shape, std::string defect);
/// A tensor in memory, which the entry keeps alive.
EntryPtr make_memory_entry(const Tensor& tensor);
/// This rank's shards in memory. Asking for an element of another rank is an error.
EntryPtr make_memory_entry(const ShardedTensor& tensor);
/// `base` with its values cast; `base` itself if it has that dtype. Requires can_cast().
EntryPtr make_cast_entry(EntryPtr base, DType dtype, CastLoss loss = CastLoss::rounding);
/// `base` with another role; `base` itself if it has that one.
EntryPtr make_role_entry(EntryPtr base, Role role);
/// A new entry for the same stored values, which is not tied to `base`.
EntryPtr make_untied_entry(const EntryPtr& base);

}  // namespace shardwright
