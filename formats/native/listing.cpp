#include "formats/native/listing.h"

#include <algorithm>

#include "formats/hdf5/hdf5_file.h"
#include "formats/native/tables.h"
#include "shard/crc.h"
#include "shard/fail.h"
#include "shard/limits.h"

namespace shardwright::native {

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

}  // namespace shardwright::native
