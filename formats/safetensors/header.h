#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "formats/store/store.h"
#include "shard/byte_chain.h"
#include "shard/entry.h"

// The JSON of safetensors files.
namespace shardwright::safetensors {

/// The owner's limit on a header.
inline constexpr std::int64_t kMaxHeaderSize = 100'000'000;
inline constexpr std::string_view kMetadataKey = "__metadata__";
/// Where torch.distributed.checkpoint notes which slices a file holds.
inline constexpr std::string_view kShardingKey = "DCP_SHARDING_INFO";

struct TensorRecord {
  std::string name;
  DType dtype = DType::uint8;
  Shape shape;
  std::int64_t begin = 0;  ///< From the start of the data.
  std::int64_t end = 0;
  std::string defect;  ///< Why it cannot be read, if no dtype of ours fits.
};

struct Header {
  std::vector<TensorRecord> tensors;
  std::map<std::string, std::string> metadata;
  std::int64_t data_offset = 0;
};

/// Checks what the owner checks: every range has its tensor's size, and together they tile the
/// data.
Header read_header(const File& file);
/// The bytes before the data. `tree_entry`, unless it is empty, joins the metadata. Throws a
/// FormatError for what safetensors cannot hold.
ByteChain encode_header(const Header& header, const ByteChain& tree_entry, const std::string& path);

/// In quotes. Throws a FormatError, naming `path`, if it is not UTF-8.
std::string json_string(std::string_view text, const std::string& path);

/// Removes kShardingKey from the metadata, and gives where each tensor's slice starts.
std::map<std::string, Shape> take_saved_offsets(Header& header, const std::string& path);

}  // namespace shardwright::safetensors
