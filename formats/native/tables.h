#pragma once

#include <map>
#include <string>

#include "formats/native/arrangement.h"
#include "shard/binary.h"
#include "shard/byte_chain.h"
#include "shard/piece.h"

// The names and stored tables of the native format, which docs/reference/formats/native.md
// specifies.
namespace shardwright::native {

inline constexpr std::uint32_t kVersion = 1;
inline constexpr std::int64_t kBlockSize = 16 << 10;
inline constexpr const char* kIndexName = "index.h5";
/// Every file of a checkpoint has this group; only the index has kTablesName in it.
inline constexpr const char* kReservedGroup = ".shardwright";
inline constexpr const char* kTablesName = "tables";

std::string data_file_name(std::uint64_t id, std::size_t shard);
bool is_data_file_name(std::string_view name);

/// Where a data file has the elements of one dtype, and their checksums.
struct DatasetRange {
  std::int64_t offset = 0;
  std::int64_t size = 0;
  std::int64_t checksums_offset = 0;
};

/// Empty for a shard that has no file.
using FileRow = std::map<DType, DatasetRange>;

void encode_file_row(const FileRow& row, BinaryWriter& out);
FileRow decode_file_row(BinaryReader& in);
Checksum checksum_of(const DatasetRange& dataset, std::uint64_t id, std::size_t shard,
                     std::int64_t block_size);

struct Tables {
  std::uint64_t id = 0;
  std::int64_t block_size = kBlockSize;
  std::vector<FileRow> files;
  std::vector<Sharding> shardings;  ///< No two are equal.
  std::vector<TensorRow> tensors;
  std::map<std::string, std::string> metadata;
  std::string tree;  ///< Encoded, with the tensors by their number.
  /// Of shortened tables only, whose `files` are all distinct: each shard's position among those.
  std::vector<std::uint32_t> file_numbers;
};

/// The row of each shard, from tables of either form.
class FileRows {
 public:
  /// Takes them out of `tables`.
  explicit FileRows(Tables& tables)
      : rows_(std::move(tables.files)), numbers_(std::move(tables.file_numbers)) {}

  std::size_t size() const { return numbers_.empty() ? rows_.size() : numbers_.size(); }
  const FileRow& operator[](std::size_t shard) const {
    return rows_[numbers_.empty() ? shard : numbers_[shard]];
  }

 private:
  std::vector<FileRow> rows_;
  std::vector<std::uint32_t> numbers_;
};

enum class TablesForm {
  stored,
  /// For passing between ranks, and never stored. Shards with equal rows share one, so the tables
  /// of a regular sharding do not grow with its ranks.
  shortened,
};

/// `tree` takes the place of the tables' own, and its large values are not copied.
ByteChain encode_tables(const Tables& tables, const ByteChain& tree);
std::string encode_tables(const Tables& tables);
/// Checks the version, the checksum, and that the files have as many bytes as the tensors need.
Tables decode_tables(std::string_view bytes, const std::string& path,
                     TablesForm form = TablesForm::stored);
/// From the stored form. Checks the version and the checksum.
std::string shorten_tables(std::string bytes, const std::string& path);

}  // namespace shardwright::native
