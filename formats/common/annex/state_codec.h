#pragma once

#include <functional>
#include <string>
#include <vector>

#include "shard/binary.h"
#include "shard/byte_chain.h"
#include "shard/catalog.h"

// The encoding of a state tree that is stored beside a format's own tensors. The annex and
// safetensors' tree entry are two wrappings of it. Checkpoints hold it, so it must not change.
//
// The tensors are numbered, a tied one once for each of its names. A table has the role of each,
// and how many places back the first name that it is tied to stands. The tree refers to the
// numbers.
namespace shardwright {

enum class TensorOrder { as_in_tree, by_name };

struct EncodedState {
  std::size_t tensors = 0;
  std::string table;
  ByteChain tree;
};

/// Throws FormatError, naming `path`, for a tensor that is a dict's key or attribute.
EncodedState encode_state(const Value& root, TensorOrder order, const std::string& path);

/// Reads a table of `count` tensors, of which number i is `make_tensor(i, role)`. Each name keeps
/// its own bytes, since another tool may have changed one copy of a tied tensor. So a tie between
/// different entries is only added to `former_ties`.
std::vector<Value> decode_tensor_table(
    BinaryReader& in, std::size_t count,
    const std::function<EntryPtr(std::size_t, Role)>& make_tensor,
    decltype(Catalog::former_ties)& former_ties);

/// The CRC-32 of `fields`, and then the fields.
ByteChain with_checksum(const ByteChain& fields);
/// A reader of those fields. Throws a FormatError that starts with `origin` if the sum is wrong.
BinaryReader checked_fields(std::string_view bytes, std::string origin);

}  // namespace shardwright
