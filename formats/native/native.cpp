#include "formats/native/native.h"

#include <algorithm>

#include "formats/common/publish/checkpoint_files.h"
#include "formats/hdf5/hdf5_file.h"
#include "formats/native/tables.h"
#include "shard/crc.h"
#include "shard/fail.h"
#include "shard/limits.h"

namespace shardwright {
namespace native {
namespace {

// The names of the data files that an index lists. The tables are verified a little at a time,
// since they hold all of the checkpoint's plain values. Throws FormatError unless the index is
// sound.
std::vector<std::string> listed_data_files(const File& index) {
  constexpr std::int64_t kStep = 1 << 20;
  constexpr std::int64_t kSumSize = sizeof(std::uint32_t);
  const auto place = locate_in_hdf5(index, kReservedGroup, kTablesName).range;
  if (!place || place->size < 2 * kSumSize)
    fail<FormatError>("{}: not a native index", printable(index.path()));
  index.require_range(place->offset, place->size);
  const std::int64_t end = place->offset + place->size - kSumSize;
  const auto read_from = [&](std::int64_t at) {
    return index.read_string(at, std::min(kStep, end - at));
  };

  std::uint32_t sum = 0;
  for (std::int64_t at = place->offset; at < end; at += kStep)
    sum = crc32_of(bytes_of(read_from(at)), sum);
  const std::string head = read_from(place->offset);
  BinaryReader in(head, index.path());
  if (index.read_string(end, kSumSize) != encode_fixed(sum))
    in.corrupt("the checksum of its tables is wrong");
  if (in.fixed<std::uint32_t>() != kVersion) in.corrupt("its tables are of another version");
  const auto id = in.fixed<std::uint64_t>();
  in.number();  // The block size.
  std::vector<std::string> names(in.index(limits::kRanks + 1));
  for (std::size_t shard = 0; shard < names.size(); ++shard)
    names[shard] = data_file_name(id, shard);
  return names;
}

}  // namespace
}  // namespace native

bool is_native_index(const File& file) try {
  return is_hdf5_file(file) &&
         locate_in_hdf5(file, native::kReservedGroup, native::kTablesName).range;
} catch (const FormatError&) {
  return false;
}

CheckpointFiles find_native_checkpoint(const Directory& directory) {
  FileCollector found(directory);
  found.add_index(native::kIndexName, [&](const File& index) {
    for (const std::string& name : native::listed_data_files(index)) found.add(name);
  });
  return found.take();
}

std::vector<Format> native_formats() {
  const auto open_index = [](const OpenContext&, const File& file) {
    const std::optional<std::string> tables = read_native_tables(file);
    return tables ? std::optional(open_native_tables(*tables, file.path())) : std::nullopt;
  };
  const auto entry_point = [](std::string_view name) {
    return name == native::kIndexName ? EntryPoint::index : EntryPoint::no;
  };
  return {Format{.name = native::kFormatName,
                 .recognize = recognize_hdf5,
                 .open_file = open_index,
                 .entry_point = entry_point,
                 .is_data_file = native::is_data_file_name,
                 .find_checkpoints =
                     [](const Directory& in) { return std::vector{find_native_checkpoint(in)}; },
                 .make_writer = make_native_writer,
                 .is_sharded = true}};
}

}  // namespace shardwright
