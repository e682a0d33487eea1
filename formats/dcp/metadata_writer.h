#pragma once

#include <string>
#include <vector>

#include <shardwright/value.h>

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

std::string data_file_name(std::size_t shard);
/// The bytes of `.metadata`.
std::string encode_metadata(const std::vector<FlatItem>& items, const std::string& annex);

}  // namespace shardwright::dcp
