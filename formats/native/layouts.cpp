#include "formats/native/layouts.h"

#include "formats/hdf5/skeleton.h"
#include "formats/native/view.h"
#include "shard/fail.h"
#include "shard/limits.h"
#include "shard/sharding_table.h"
#include "shard/tree.h"
#include "shard/tree_codec.h"

namespace shardwright::native {
namespace {

std::string reserved_name(std::string_view name) {
  return fmt::format("{}/{}", kReservedGroup, name);
}

// Takes the sizes from `row` and fills in its offsets.
FileLayout build_data_file(const std::string& path, std::int64_t payload, FileRow& row) {
  hdf5::Skeleton skeleton(path, payload + payload / kBlockSize * size_of(DType::uint32));
  skeleton.add_group(kReservedGroup);
  for (auto& [dtype, dataset] : row) {
    const std::string name(to_string(dtype));
    dataset.offset = skeleton.add_flat(name, dtype, dataset.size / size_of(dtype));
    dataset.checksums_offset = skeleton.add_flat(reserved_name(name + ".crc32"), DType::uint32,
                                                 (dataset.size + kBlockSize - 1) / kBlockSize);
  }
  return skeleton.finish();
}

}  // namespace

// The tensors of a request, numbered in the order of the tree, and the tree over those numbers.
struct Layouts::Contents {
  explicit Contents(const WriteRequest& request) {
    if (request.shards < 1 || request.shards > limits::kRanks) {
      fail<UsageError>("{}: a checkpoint has 1 to {} shards, not {}", printable(request.path),
                       limits::kRanks, request.shards);
    }
    tree = encode_tree(request.catalog.root,
                       [&](const Value& tensor) { return number(request, tensor); });
  }

  std::size_t number(const WriteRequest& request, const Value& tensor) {
    const auto* stored = tensor.get_if<StoredTensor>();
    if (stored == nullptr || !request.shardings.contains(stored->entry().get())) {
      fail<UsageError>("{}: a {} that is a dict's key or attribute cannot be written",
                       printable(request.path), repr(tensor));
    }
    const EntryPtr& entry = stored->entry();
    const auto [known, added] = numbers.emplace(entry.get(), entries.size());
    if (added) {
      entries.push_back(entry);
      rows.push_back({entry->dtype, entry->shape, entry->role,
                      sharding_number(request.shardings.at(entry.get()))});
    }
    return known->second;
  }

  std::size_t sharding_number(const Sharding& sharding) {
    // Encoding a mesh takes as long as it has ranks, and neighbours usually share theirs.
    if (!rows.empty() && shardings[rows.back().sharding] == sharding) return rows.back().sharding;
    const std::size_t found = sharding_table.add(sharding);
    if (found == shardings.size()) shardings.push_back(sharding);
    return found;
  }

  std::vector<EntryPtr> entries;
  std::unordered_map<const Entry*, std::size_t> numbers;
  std::vector<TensorRow> rows;
  ShardingTable sharding_table;
  std::vector<Sharding> shardings;
  ByteChain tree;
};

Layouts::Layouts(const WriteRequest& request, std::string directory)
    : request_(request),
      directory_(std::move(directory)),
      contents_(std::make_unique<Contents>(request)),
      arrangement_(contents_->rows, contents_->shardings, request.shards) {
  if (const auto fault = arrangement_.find_fault())
    fail<UsageError>("{}: cannot be sharded in this way: {}", printable(request.path), *fault);
}

Layouts::~Layouts() = default;

FileLayout Layouts::data_file(std::size_t shard) const {
  std::map<DType, Region> regions;
  FileRow row;
  std::int64_t payload = 0;
  for (PlacedBox& item : arrangement_.contents(shard)) {
    const EntryPtr& entry = contents_->entries[item.tensor];
    const std::int64_t size = numel(item.part.box.shape) * size_of(entry->dtype);
    row[entry->dtype].size += size;
    payload += size;
    regions[entry->dtype].slots.push_back({entry, std::move(item.part.box)});
  }
  FileLayout layout{.path = path_of(data_file_name(request_.id, shard))};
  if (!row.empty()) layout = build_data_file(layout.path, payload, row);
  for (auto& [dtype, region] : regions) {
    region.offset = row[dtype].offset;
    region.checksum = checksum_of(row[dtype], request_.id, shard, kBlockSize);
    layout.regions.push_back(std::move(region));
  }
  BinaryWriter receipt;
  encode_file_row(row, receipt);
  layout.receipt = receipt.take();
  return layout;
}

std::vector<FileRow> Layouts::rows_of(const std::vector<std::string>& receipts) {
  std::vector<FileRow> rows;
  for (const std::string& receipt : receipts) {
    BinaryReader in(receipt);
    rows.push_back(decode_file_row(in));
  }
  return rows;
}

FileLayout Layouts::index(const std::vector<FileRow>& rows) const {
  ByteChain tables = encode_tables({.id = request_.id,
                                    .files = rows,
                                    .shardings = contents_->shardings,
                                    .tensors = contents_->rows,
                                    .metadata = request_.catalog.metadata},
                                   contents_->tree);
  hdf5::Skeleton skeleton(path_of(kIndexName), tables.size());
  skeleton.add_group(kReservedGroup);
  const std::int64_t offset =
      skeleton.add_flat(reserved_name(kTablesName), DType::uint8, tables.size());
  add_view(skeleton, request_.catalog.root, contents_->numbers, arrangement_, rows, request_.id);
  FileLayout layout = skeleton.finish();
  layout.place(offset, std::move(tables));
  return layout;
}

}  // namespace shardwright::native
