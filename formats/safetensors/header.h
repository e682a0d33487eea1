#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "formats/io/file_system.h"
#include "shard/entry.h"

// The JSON of safetensors files and of their indexes.
namespace shardwright::safetensors {

/// The owner's limit on a header.
inline constexpr std::int64_t kMaxHeaderSize = 100'000'000;
inline constexpr std::string_view kMetadataKey = "__metadata__";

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
/// The bytes before the data. Throws a FormatError for what safetensors cannot hold.
std::string encode_header(const Header& header, const std::string& path);

struct WeightPlace {
  std::string tensor;
  std::string file;
};

/// The "weight_map" of an index, in order.
std::vector<WeightPlace> read_weight_map(const File& index);

}  // namespace shardwright::safetensors
