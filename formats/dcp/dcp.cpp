#include "formats/dcp/dcp.h"

#include <algorithm>
#include <tuple>

#include "formats/common/annex/annex.h"
#include "formats/common/codec/decoder.h"
#include "formats/common/pickle/machine.h"
#include "formats/common/publish/checkpoint_files.h"
#include "formats/common/ranks/rank_files.h"
#include "formats/common/ranks/unite.h"
#include "formats/common/recognize/recognize.h"
#include "formats/dcp/chunk_frame.h"
#include "formats/dcp/metadata.h"
#include "formats/torch/state_tree.h"
#include "shard/binary.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

using dcp::Item;
using dcp::kMetadataName;

// Values this small and this near are read together. Larger ones hold tensors' payload.
constexpr std::int64_t kSmallValue = 64 << 10;
constexpr std::int64_t kNearValue = 4 << 10;
constexpr std::int64_t kLongestRun = 1 << 20;
// Empty dicts vanish when a state is flattened, and leave gaps in their lists.
constexpr std::int64_t kMostGaps = 1 << 16;

bool is_rank_metadata(std::string_view name) { return without_numbers(name) == "__*.metadata"; }

// One rank's data or metadata.
bool is_dcp_rank_file(std::string_view name) {
  return name.ends_with(".distcp") || is_rank_metadata(name);
}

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

// Limits on the memory and work that the plain values of one checkpoint may still take, so that a
// small file cannot expand without bound. Each compressed value raises them by its stored size.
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
  const std::shared_ptr<const SourceFile> index = file->as_source();
  for (const std::shared_ptr<SourceFile>& listed : metadata.files) listed->index = index;
  std::vector<Value> values = read_values(files, metadata);
  Catalog catalog{List(), dcp::kFormatName};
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
Value read_ranks(const OpenContext& context, const std::string& directory) {
  Store& files = context.files;
  const std::vector<std::string> names = files.list(directory);
  std::vector<std::string> own = names_where(names, is_rank_metadata);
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
  return unite_ranks(context, roots, directory);
}

// The metadata is a bare pickle, and a data file starts as any torch.save file does.
Recognized recognize_by_name(const File& file, std::string_view /*head*/) {
  const std::string_view name = base_name(file.path());
  return name == kMetadataName || is_dcp_rank_file(name) ? Recognized::maybe : Recognized::no;
}

std::optional<Catalog> open_metadata(const OpenContext& context, const File& file) {
  if (base_name(file.path()) == kMetadataName)
    return open_dcp(context, parent_directory(file.path()));
  fail<FormatError>(
      "{}: this is one rank's shard of a torch.distributed.checkpoint; give the directory with all "
      "the ranks' files",
      printable(file.path()));
}

}  // namespace

bool is_dcp_directory(Store& files, const std::string& directory) {
  if (files.kind(path_inside(directory, kMetadataName, directory)) == PathKind::file) return true;
  return files.kind(directory) == PathKind::directory &&
         std::ranges::any_of(files.list(directory), is_dcp_rank_file);
}

Catalog open_dcp(const OpenContext& context, const std::string& directory) {
  const std::string path = path_inside(directory, kMetadataName, directory);
  return context.files.kind(path) == PathKind::missing
             ? Catalog{read_ranks(context, directory), dcp::kFormatName}
             : read_tree(context.files, directory, path, false);
}

CheckpointFiles find_dcp_checkpoint(const Directory& directory) {
  FileCollector found(directory);
  for (const std::string& name : directory.names) {
    if (name != kMetadataName && !is_rank_metadata(name)) continue;
    found.add_index(name, [&](const File& index) {
      pickle::require_size(index.size());
      const std::string bytes = index.read_string(0, index.size());
      const pickle::Graph graph = pickle::parse(bytes);
      for (const auto& file :
           dcp::parse_metadata(graph, "", index.path(), name != kMetadataName).files) {
        if (is_dcp_rank_file(file->path)) found.add(file->path);
      }
      // Megatron describes its checkpoint in this file, and then common.pt is its own too.
      if (directory.has("metadata.json") &&
          read_head(*directory.open("metadata.json")).find("\"sharded_backend\"") !=
              std::string::npos) {
        found.add("metadata.json");
        found.add("common.pt");
      }
    });
  }
  CheckpointFiles files = found.take();
  if (!files.names.empty() && directory.has("common.pt") &&
      std::ranges::count(files.names, "common.pt") == 0)
    files.also_read = {"common.pt"};
  return files;
}

std::vector<Format> dcp_formats() {
  const auto open_directory = [](const OpenContext& context, const Directory& directory) {
    const bool is_dcp = is_dcp_directory(context.files, directory.path);
    return is_dcp ? std::optional(open_dcp(context, directory.path)) : std::nullopt;
  };
  const auto entry_point = [](std::string_view name) {
    return name == kMetadataName ? EntryPoint::index : EntryPoint::no;
  };
  return {Format{
      .name = dcp::kFormatName,
      .recognize = recognize_by_name,
      .open_file = open_metadata,
      .open_directory = open_directory,
      .rank_files = [](const auto& names) { return names_where(names, is_dcp_rank_file); },
      .decode_frame = dcp::ChunkFrame::decode,
      .entry_point = entry_point,
      .is_data_file = is_dcp_rank_file,
      .find_checkpoints = [](const Directory& in) { return std::vector{find_dcp_checkpoint(in)}; },
      .make_writer = make_dcp_writer,
      .is_sharded = true,
      .expects_bare_names = true}};
}

}  // namespace shardwright
