#pragma once

#include <string>
#include <vector>

#include <shardwright/value.h>

#include "shard/byte_chain.h"

namespace shardwright::dcp {

/// A tensor or plain value under its flattened key.
struct FlatItem {
  /// Where a chunk, or the value, has been put.
  struct Place {
    std::size_t shard = 0;
    std::int64_t offset = 0;
    std::int64_t size = 0;
    Box box;
  };

  std::string key;
  /// Text for each dict's key, and an integer for each list's position.
  Tuple path;
  const Value* value = nullptr;
  std::vector<Place> places;
};

/// The keys that PyTorch would give a state, except that tuples and objects that hold tensors are
/// entered too. `root` must outlive them. Throws FormatError, naming `path`, if two are equal.
std::vector<FlatItem> flatten(const Value& root, const std::string& path);

/// Data files of another `generation` have other names, so that they can lie beside these.
std::string data_file_name(std::size_t shard, std::uint64_t generation);
/// A generation above those of all data files among `names`; 0 if there is no such file.
std::uint64_t next_generation(const std::vector<std::string>& names);
/// The bytes of `.metadata`.
ByteChain encode_metadata(const std::vector<FlatItem>& items, const ByteChain& annex,
                          std::uint64_t generation);

}  // namespace shardwright::dcp
