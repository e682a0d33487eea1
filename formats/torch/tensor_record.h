#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>

#include <shardwright/tensor.h>

#include "formats/common/pickle/graph.h"
#include "shard/piece.h"

namespace shardwright::torch_save {

// What PyTorch's pickles say about tensors. Sizes count bytes, and faults are Malformed.

/// A pickle's reference to a storage.
struct StorageId {
  std::string_view key;
  DType dtype = DType::uint8;
  std::int64_t size = 0;
  /// The part of the storage that is meant. Only the oldest files mean less than all of it.
  std::int64_t view_offset = 0;
  std::int64_t view_size = 0;
  /// What it holds, if that is not plain elements, such as "a quantised tensor".
  std::string_view unreadable;
};

/// Where a storage is in its file.
struct StoredRange {
  std::int64_t offset = 0;
  std::int64_t size = 0;
  Checksum checksum;
  bool big_endian = false;
  /// If set, `offset` and the checksum are of the decoded bytes.
  std::optional<Encoding> encoding;
};

struct TensorRecord {
  DType dtype = DType::uint8;
  Shape shape;
  Role role = Role::plain;
  /// What the tensor is, such as "a sparse tensor", if it is no strided array in a storage. The
  /// fields below then mean nothing.
  std::string unreadable;

  StorageId storage;
  std::int64_t offset = 0;  ///< In elements, as the strides are.
  Strides strides;
  ElementOps ops;
  /// The dtype it had on an accelerator that PyTorch saves through a copy.
  std::optional<DType> cast;
  /// Whether it was found inside a subclass that holds nothing but these elements.
  bool is_unwrapped = false;
};

/// The tensors and storages that the tar form's pickle refers to by number.
using KeyedTensors = std::unordered_map<std::int64_t, TensorRecord>;

/// What a class such as `torch.FloatStorage` says about a storage.
StorageId parse_storage_class(const pickle::Graph& graph, pickle::Ref ref);
/// Parses the argument of a persistent value.
StorageId parse_storage_id(const pickle::Graph& graph, pickle::Ref id);
/// The tensor, parameter or bare storage that `ref` is; nothing for any other value.
std::optional<TensorRecord> parse_tensor(const pickle::Graph& graph, pickle::Ref ref,
                                         const KeyedTensors& keyed = {});
/// The numbers in a tuple, list or torch.Size.
std::span<const pickle::Ref> index_items(const pickle::Graph& graph, pickle::Ref ref);
/// The same as integers, none negative. `what` names them in messages.
Shape parse_indices(const pickle::Graph& graph, pickle::Ref ref, std::string_view what);
/// The dtype that a global such as `torch.float32` names.
std::optional<DType> parse_torch_dtype(const pickle::Graph& graph, pickle::Ref ref);

/// The class of a storage of this dtype, such as "FloatStorage", or empty if there is none.
std::string_view typed_storage_name(DType dtype);

/// Where the elements of a readable tensor are, once it is certain that all lie in `storage`. The
/// source's file is left unset.
StoredView locate(const TensorRecord& tensor, const StoredRange& storage);

}  // namespace shardwright::torch_save
