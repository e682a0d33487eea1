#include "formats/native/tables.h"

#include <algorithm>

#include "formats/common/publish/publication.h"
#include "shard/crc.h"
#include "shard/dtype_traits.h"
#include "shard/fail.h"
#include "shard/geometry.h"
#include "shard/limits.h"
#include "shard/repetitive_list.h"
#include "shard/sharding_table.h"

namespace shardwright::native {
namespace {

constexpr std::string_view kDataPrefix = "shard-";
constexpr std::string_view kDataSuffix = ".h5";
// Low enough that a sum of two never overflows.
constexpr std::int64_t kSizeLimit = std::int64_t{1} << 62;
constexpr std::int64_t kMinBlockSize = 512;
constexpr std::int64_t kMaxBlockSize = 1 << 20;

std::int64_t decode_size(BinaryReader& in) {
  return static_cast<std::int64_t>(in.index(kSizeLimit));
}

DType decode_dtype(BinaryReader& in) {
  const std::uint64_t code = in.number();
  const auto dtype = dtype_from_code(code);
  if (!dtype) in.corrupt(fmt::format("dtype {} is unknown; a newer release may read it", code));
  return *dtype;
}

TensorRow decode_tensor(BinaryReader& in, std::size_t shardings) {
  TensorRow row{decode_dtype(in), in.shape(),
                static_cast<Role>(in.index(static_cast<std::size_t>(Role::buffer) + 1)),
                in.index(shardings)};
  if (checked_nbytes(row.shape, row.dtype).value_or(kSizeLimit) >= kSizeLimit) {
    in.corrupt(fmt::format("the shape {} is too large", to_string(row.shape)));
  }
  return row;
}

// Every version starts with its number and ends with the CRC-32 of all before that.
std::string_view open_envelope(std::string_view bytes, const std::string& path) {
  BinaryReader in(bytes, path);
  const auto version = in.fixed<std::uint32_t>();
  constexpr std::size_t kWord = sizeof(std::uint32_t);
  if (bytes.size() < 2 * kWord) in.corrupt("its tables end too early");
  const std::string_view summed = bytes.substr(0, bytes.size() - kWord);
  const bool intact = crc32_of(bytes_of(summed)) ==
                      BinaryReader(bytes.substr(summed.size())).fixed<std::uint32_t>();
  if (version > kVersion) {
    fail<FormatError>(
        "{}: has version {} of the native format, and this release reads up to version {}: a newer "
        "Shardwright wrote it{}",
        printable(path), version, kVersion, intact ? "" : ", or it is corrupt");
  }
  if (!intact || version == 0) in.corrupt("the checksum of its tables is wrong");
  return summed.substr(kWord);
}

// Also bounds every sum of sizes that is worked out later.
void check_totals(const Tables& tables, const BinaryReader& in) {
  struct Totals {
    std::int64_t needed = 0;
    std::int64_t held = 0;
  };
  std::map<DType, Totals> totals;
  const auto add = [&](std::int64_t& total, std::int64_t size) {
    total += size;
    if (total >= kSizeLimit) in.corrupt("its tensors are too large");
  };
  for (const TensorRow& row : tables.tensors) {
    add(totals[row.dtype].needed, numel(row.shape) * size_of(row.dtype));
  }
  std::vector<std::int64_t> uses(tables.files.size(), tables.file_numbers.empty() ? 1 : 0);
  for (const std::uint32_t number : tables.file_numbers) ++uses[number];
  for (std::size_t i = 0; i < uses.size(); ++i) {
    for (const auto& [dtype, dataset] : tables.files[i]) {
      const bool fits = dataset.size <= kSizeLimit / std::max<std::int64_t>(uses[i], 1);
      add(totals[dtype].held, fits ? dataset.size * uses[i] : kSizeLimit);
    }
  }
  for (const auto& [dtype, total] : totals) {
    if (total.needed != total.held) {
      in.corrupt(fmt::format("its tensors need {} bytes of {}, but its files hold {}", total.needed,
                             to_string(dtype), total.held));
    }
  }
}

}  // namespace

std::string data_file_name(std::uint64_t id, std::size_t shard) {
  return fmt::format("{}{:05}-{}{}", kDataPrefix, shard, id_text(id), kDataSuffix);
}

bool is_data_file_name(std::string_view name) {
  if (!name.starts_with(kDataPrefix) || !name.ends_with(kDataSuffix)) return false;
  name.remove_prefix(kDataPrefix.size());
  const std::size_t digits = name.find_first_not_of("0123456789");
  if (digits < 5 || name[digits] != '-') return false;
  name.remove_prefix(digits + 1);
  const std::size_t id_size = id_text(0).size();
  return name.find_first_not_of("0123456789abcdef") == id_size &&
         name.substr(id_size) == kDataSuffix;
}

void encode_file_row(const FileRow& row, BinaryWriter& out) {
  out.number(row.size());
  for (const auto& [dtype, dataset] : row) {
    out.number(static_cast<std::uint64_t>(dtype));
    out.number(dataset.offset);
    out.number(dataset.size);
    out.number(dataset.checksums_offset);
  }
}

FileRow decode_file_row(BinaryReader& in) {
  FileRow row;
  for (std::size_t left = in.count(); left > 0; --left) {
    const DType dtype = decode_dtype(in);
    const DatasetRange dataset{decode_size(in), decode_size(in), decode_size(in)};
    if (!row.emplace(dtype, dataset).second) in.corrupt("a file has two datasets of one dtype");
  }
  return row;
}

Checksum checksum_of(const DatasetRange& dataset, std::uint64_t id, std::size_t shard,
                     std::int64_t block_size) {
  return {.kind = Checksum::Kind::blocks,
          .begin = dataset.offset,
          .end = dataset.offset + dataset.size,
          .block_size = block_size,
          .table_offset = dataset.checksums_offset,
          .salt = id ^ shard};
}

ByteChain encode_tables(const Tables& tables, const ByteChain& tree) {
  BinaryWriter out;
  out.fixed(kVersion);
  out.fixed(tables.id);
  out.number(tables.block_size);
  out.number(tables.files.size());
  for (const FileRow& file : tables.files) encode_file_row(file, out);
  ShardingTable shardings;
  for (const Sharding& sharding : tables.shardings) shardings.add(sharding);
  shardings.encode(out);
  out.number(tables.tensors.size());
  for (const TensorRow& row : tables.tensors) {
    out.number(static_cast<std::uint64_t>(row.dtype));
    out.shape(row.shape);
    out.number(static_cast<std::uint64_t>(row.role));
    out.number(row.sharding);
  }
  out.number(tables.metadata.size());
  for (const auto& [key, text] : tables.metadata) {
    out.text(key);
    out.text(text);
  }
  out.number(tree.size());
  ByteChain all(out.take());
  all.append(tree);
  all.append(encode_fixed(all.crc32()));
  return all;
}

std::string encode_tables(const Tables& tables) {
  return encode_tables(tables, ByteChain(tables.tree)).joined();
}

std::string shorten_tables(std::string bytes, const std::string& path) {
  constexpr std::size_t kWord = sizeof(std::uint32_t);
  BinaryReader in(open_envelope(bytes, path), path);
  BinaryWriter stored;
  BinaryWriter shortened;
  const auto id = in.fixed<std::uint64_t>();
  const std::uint64_t block_size = in.number();
  for (BinaryWriter* out : {&stored, &shortened}) {
    out->fixed(id);
    out->number(block_size);
  }
  std::vector<std::string> rows(in.index(limits::kRanks + 1));
  stored.number(rows.size());
  std::string head = stored.take();
  for (std::string& row : rows) {
    BinaryWriter out;
    encode_file_row(decode_file_row(in), out);
    head += row = out.take();
  }
  if (bytes.compare(kWord, head.size(), head) != 0) in.corrupt("its rows are encoded unusually");
  RepetitiveList::of(std::move(rows)).encode(shortened);
  bytes.replace(kWord, head.size(), shortened.bytes());  // In place, since the tree may be large.
  bytes.resize(bytes.size() - kWord);
  bytes += encode_fixed(crc32_of(bytes_of(bytes)));
  return bytes;
}

Tables decode_tables(std::string_view bytes, const std::string& path, TablesForm form) {
  BinaryReader in(open_envelope(bytes, path), path);
  Tables tables{.id = in.fixed<std::uint64_t>(), .block_size = decode_size(in)};
  if (tables.block_size < kMinBlockSize || tables.block_size > kMaxBlockSize ||
      !std::has_single_bit(static_cast<std::uint64_t>(tables.block_size))) {
    in.corrupt(fmt::format("{} is not a valid block size", tables.block_size));
  }
  if (form == TablesForm::stored) {
    for (std::size_t left = in.index(limits::kRanks + 1); left > 0; --left)
      tables.files.push_back(decode_file_row(in));
  } else {
    RepetitiveList rows = RepetitiveList::decode(in);
    for (const std::string& encoded : rows.distinct) {
      BinaryReader row(encoded, path);
      tables.files.push_back(decode_file_row(row));
    }
    tables.file_numbers = std::move(rows.numbers);
  }
  tables.shardings = ShardingTable::decode(in);
  for (std::size_t left = in.count(); left > 0; --left) {
    tables.tensors.push_back(decode_tensor(in, tables.shardings.size()));
  }
  for (std::size_t left = in.count(); left > 0; --left) {
    const std::string key(in.text());
    tables.metadata[key] = in.text();
  }
  tables.tree = in.text();
  if (!in.done()) in.corrupt("bytes follow the state tree");
  check_totals(tables, in);
  return tables;
}

}  // namespace shardwright::native
