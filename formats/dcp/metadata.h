#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "formats/common/pickle/graph.h"
#include "shard/binary.h"
#include "shard/crc.h"
#include "shard/entry.h"

namespace shardwright::dcp {

inline constexpr std::size_t kLongestKey = 4096;

/// The bytes of one chunk or value in a data file.
struct ItemRange {
  std::size_t file = 0;  ///< A position in Metadata::files.
  std::int64_t offset = 0;
  std::int64_t size = 0;
  bool is_zstd = false;
};

/// A dict's key or a list's position.
using PathStep = std::variant<std::string_view, std::int64_t>;

/// One flattened key of the saved state.
struct Item {
  std::string_view key;
  /// Its place in the state before flattening. The steps, joined with dots, give the key.
  std::vector<PathStep> path;
  /// Null for any other value, which is a torch.save file at `value`.
  EntryPtr tensor;
  ItemRange value;
  /// Rises with the order of the saved state, where that is known.
  std::size_t place = 0;
};

struct Metadata {
  std::vector<std::shared_ptr<SourceFile>> files;
  std::vector<Item> items;
  /// Empty if there is none.
  std::string annex;
};

/// What an annex must have been made for: a checksum of the items' keys.
template <class Items>
std::uint32_t outline_of_keys(const Items& items) {
  BinaryWriter keys;
  for (const auto& item : items) keys.text(item.key);
  return crc32_of(bytes_of(keys.bytes()));
}

/// Interprets the `.metadata` at `path`, whose bytes the result refers to. Throws Malformed. If it
/// `is_of_rank`, it lists only that rank's chunks, and tensors are RankParts.
Metadata parse_metadata(const pickle::Graph& graph, const std::string& directory,
                        const std::string& path, bool is_of_rank);

}  // namespace shardwright::dcp
