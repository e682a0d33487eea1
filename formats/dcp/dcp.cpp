#include "formats/dcp/dcp.h"

#include <algorithm>
#include <tuple>

#include "formats/common/annex/annex.h"
#include "formats/common/codec/decoder.h"
#include "formats/common/pickle/machine.h"
#include "formats/common/ranks/rank_files.h"
#include "formats/common/ranks/unite.h"
#include "formats/common/recognize/recognize.h"
#include "formats/dcp/metadata.h"
#include "formats/frameworks/frameworks.h"
#include "formats/torch/state_tree.h"
#include "shard/binary.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

using dcp::Item;

constexpr std::string_view kMetadataName = ".metadata";
// Values this small and this near are read together. Larger ones hold tensors' payload.
constexpr std::int64_t kSmallValue = 64 << 10;
constexpr std::int64_t kNearValue = 4 << 10;
constexpr std::int64_t kLongestRun = 1 << 20;
// Empty dicts vanish when a state is flattened, and leave gaps in their lists.
constexpr std::int64_t kMostGaps = 1 << 16;

bool is_rank_metadata(std::string_view name) { return without_numbers(name) == "__*.metadata"; }

// A file with one range of it in memory.
class ReadAhead final : public ByteSource {
 public:
  explicit ReadAhead(const File& file) : file_(file) {}

  bool holds(std::int64_t offset, std::int64_t size) const {
    return offset >= offset_ && offset + size <= offset_ + std::ssize(bytes_);
  }
  void hold(std::int64_t offset, std::int64_t size) {
    bytes_ = file_.read_string(offset, size);
    offset_ = offset;
  }
  void read(std::int64_t offset, std::span<std::byte> out) const override {
    if (!holds(offset, std::ssize(out))) return file_.read(offset, out);
    std::copy_n(bytes_of(bytes_).begin() + (offset - offset_), out.size(), out.begin());
  }

 private:
  const File& file_;
  std::int64_t offset_ = 0;
  std::string bytes_;
};

struct PendingValue {
  const Item* item;
  Value* value;
  const dcp::ItemRange& range() const { return item->value; }
};

// How far one read that starts at the first of these values should reach.
std::int64_t end_of_run(std::span<const PendingValue> values) {
  const std::int64_t begin = values[0].range().offset;
  std::int64_t end = begin;
  for (const PendingValue& next : values) {
    const dcp::ItemRange& range = next.range();
    if (range.size > kSmallValue || range.offset - end > kNearValue || end - begin > kLongestRun)
      break;
    end = range.offset + range.size;
  }
  return end;
}

// What the values of one checkpoint may still take. Each compressed one adds its share.
struct Allowance {
  pickle::CopyBudget copies;
  std::int64_t pickles = most_expanded(0);
  std::int64_t decoded = 256 << 20;
};

Value read_zstd_value(const ByteSource& bytes, const dcp::ItemRange& range, const SourceFile& file,
                      Allowance& allowance, int depth) {
  allowance.pickles += most_expanded(range.size) - most_expanded(0);
  allowance.decoded += kHighestDeflateRatio * range.size;
  const DecodedBytes decoded(bytes, range.offset, range.size, allowance.decoded);
  const torch_save::ZipContainer container(decoded, 0, decoded.encoding().size, allowance.pickles);
  allowance.decoded -= decoded.encoding().size;
  allowance.pickles -= static_cast<std::int64_t>(container.graph().size());
  return torch_save::build_state_tree(container, encoded_source(file, decoded.encoding()),
                                      allowance.copies, depth);
}

void read_values_of(const File& file, const std::shared_ptr<const SourceFile>& source,
                    std::span<const PendingValue> values, Allowance& allowance) {
  ReadAhead bytes(file);
  for (std::size_t i = 0; i < values.size(); ++i) {
    const Item& item = *values[i].item;
    const dcp::ItemRange& range = item.value;
    file.require_range(range.offset, range.size);
    if (!bytes.holds(range.offset, range.size)) {
      bytes.hold(range.offset, end_of_run(values.subspan(i)) - range.offset);
    }
    try {
      const int depth = static_cast<int>(item.path.size());
      *values[i].value = range.is_zstd
                             ? read_zstd_value(bytes, range, *source, allowance, depth)
                             : torch_save::build_state_tree(
                                   torch_save::ZipContainer(bytes, range.offset, range.size),
                                   source, allowance.copies, depth);
    } catch (const Malformed& fault) {
      fail<FormatError>("{}: the item {}: {}", printable(file.path()), quote(item.key),
                        fault.what());
    }
  }
}

// A value for each item, in their order. Opens only the files that hold more than tensors.
std::vector<Value> read_values(Store& files, const dcp::Metadata& metadata) {
  std::vector<Value> values(metadata.items.size());
  std::vector<PendingValue> pending;
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (const Item& item = metadata.items[i]; item.tensor) {
      values[i] = StoredTensor(item.tensor);
    } else {
      pending.push_back({&item, &values[i]});
    }
  }
  std::sort(pending.begin(), pending.end(), [](const PendingValue& a, const PendingValue& b) {
    return std::tie(a.range().file, a.range().offset) < std::tie(b.range().file, b.range().offset);
  });
  Allowance allowance;
  for (auto first = pending.begin(); first != pending.end();) {
    const std::size_t number = first->range().file;
    const auto last = std::find_if(first, pending.end(), [&](const PendingValue& next) {
      return next.range().file != number;
    });
    const std::shared_ptr<SourceFile>& source = metadata.files[number];
    const auto file = files.open(source->path);
    source->version = file->version();
    read_values_of(*file, source, {first, last}, allowance);
    first = last;
  }
  return values;
}

// Undoes the flattening. A place that is still None has not been taken.
Value unflatten(std::span<const Item> items, std::vector<Value> values) {
  Value root = Dict();
  std::int64_t positions_left = kMostGaps;
  for (const Item& item : items) positions_left += std::ssize(item.path);
  for (std::size_t i = 0; i < items.size(); ++i) {
    const auto require = [&](bool free) {
      if (!free) fail<Malformed>("corrupt: {} has no place of its own", quote(items[i].key));
    };
    Value* place = &root;
    for (const dcp::PathStep& step : items[i].path) {
      if (const auto* key = std::get_if<std::string_view>(&step)) {
        if (place->is<None>()) *place = Dict();
        require(place->is<Dict>());
        place = &place->as<Dict>()[std::string(*key)];
        continue;
      }
      if (place->is<None>()) *place = List();
      require(place->is<List>());
      List& list = place->as<List>();
      const std::int64_t position = std::get<std::int64_t>(step);
      if (const std::int64_t gap = position - std::ssize(list); gap >= 0) {
        if (gap >= positions_left) {
          fail<Malformed>("corrupt: {} lies far past the end of its list", quote(items[i].key));
        }
        positions_left -= gap + 1;
        list.resize(position + 1);
      }
      place = &list[position];
    }
    require(place->is<None>());
    *place = std::move(values[i]);
  }
  return root;
}

Catalog read_tree(Store& files, const std::string& directory, const std::string& path,
                  bool is_of_rank) try {
  const auto file = files.open(path);
  if (const std::string head = read_head(*file); is_no_checkpoint(head))
    refuse_unknown_file(*file, "DCP's metadata");
  pickle::require_size(file->size());
  const std::string bytes = file->read_string(0, file->size());
  const pickle::Graph graph = pickle::parse(bytes);
  const dcp::Metadata metadata = dcp::parse_metadata(graph, directory, path, is_of_rank);
  std::vector<Value> values = read_values(files, metadata);
  Catalog catalog{List(), "dcp"};
  if (!metadata.annex.empty()) {
    std::ranges::copy_if(values, std::back_inserter(catalog.root.as<List>()), is_tensor);
    if (restore_from_annex(catalog, metadata.annex, dcp::outline_of_keys(metadata.items), path))
      return catalog;
  }
  catalog.root = unflatten(metadata.items, std::move(values));
  return catalog;
} catch (const Malformed& fault) {
  fault.blame(path);
}

// With use_collectives=False, each rank lists its own part.
Value read_ranks(Store& files, const std::string& directory) {
  const std::vector<std::string> names = files.list(directory);
  std::vector<std::string> own;
  std::copy_if(names.begin(), names.end(), std::back_inserter(own), is_rank_metadata);
  if (own.empty()) {
    fail<FormatError>(
        "{}: has no {} file: the save did not finish, or the copy left out hidden files",
        printable(directory), kMetadataName);
  }
  own = in_rank_order(own, directory);
  const std::string next = fmt::format("__{}_0.distcp", own.size());
  if (std::binary_search(names.begin(), names.end(), next)) {
    fail_missing_rank(directory, std::ssize(own), quote(next) + " has no metadata");
  }
  std::vector<Value> roots;
  roots.reserve(own.size());
  for (const std::string& name : own) {
    roots.push_back(
        read_tree(files, directory, path_inside(directory, name, directory), true).root);
  }
  return unite_ranks(files, roots, directory);
}

}  // namespace

bool is_dcp_directory(Store& files, const std::string& directory) {
  if (files.kind(path_inside(directory, kMetadataName, directory)) == PathKind::file) return true;
  if (files.kind(directory) != PathKind::directory) return false;
  const std::vector<std::string> names = files.list(directory);
  return std::any_of(names.begin(), names.end(), is_dcp_rank_file);
}

Catalog open_dcp(Store& files, const std::string& directory) {
  const std::string path = path_inside(directory, kMetadataName, directory);
  Catalog catalog = files.kind(path) == PathKind::missing
                        ? Catalog{read_ranks(files, directory), "dcp"}
                        : read_tree(files, directory, path, false);
  complete_torch_dist(files, directory, catalog);
  return catalog;
}

bool is_dcp_rank_file(std::string_view name) {
  return name.ends_with(".distcp") || is_rank_metadata(name);
}

}  // namespace shardwright
