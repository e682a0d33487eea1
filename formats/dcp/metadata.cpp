#include "formats/dcp/metadata.h"

#include <algorithm>
#include <limits>
#include <map>
#include <utility>

#include "formats/common/annex/annex.h"
#include "formats/common/malformed.h"
#include "formats/common/pickle/tree_builder.h"
#include "formats/common/ranks/rank_part.h"
#include "formats/dcp/chunked_tensor.h"
#include "formats/store/store.h"
#include "formats/torch/tensor_record.h"
#include "shard/geometry.h"
#include "shard/hash_index.h"
#include "shard/huge_pages.h"
#include "shard/limits.h"
#include "shard/views.h"

namespace shardwright::dcp {
namespace {

using pickle::Graph;
using pickle::Kind;
using pickle::Ref;

// With kLongestKey, this keeps the work linear when a pickle uses one large value at every place.
constexpr std::size_t kMostFields = 64;

// An entry of `storage_data`.
struct Stored {
  std::size_t item = 0;
  std::span<const Ref> corner;  // The chunk's offset in its tensor.
  ItemRange range;
  Ref transform = pickle::kAbsent;  // One that cannot be undone.
  std::size_t previous = 0;         // The entry before it for the same item, or kNoEntry.
};
constexpr std::size_t kNoEntry = SIZE_MAX;

class MetadataParser {
 public:
  MetadataParser(const Graph& graph, const std::string& directory, const std::string& path,
                 bool is_of_rank)
      : graph_(graph),
        directory_(directory),
        path_(path),
        is_of_rank_(is_of_rank),
        chunks_left_(graph.size()) {}

  Metadata parse() {
    if (graph_.type_of(graph_.root()).name != "Metadata") {
      fail<Malformed>("is not the metadata of a torch.distributed.checkpoint");
    }
    const std::span<const Ref> described = dict_field("state_dict_metadata");
    list_items(described);
    read_paths();
    result_.annex = pickle::bytes_at(graph_, field(graph_.root(), kAnnexName));
    read_storage(dict_field("storage_data"));
    require_disjoint_ranges();
    files_ = std::make_shared<const DataFiles>(result_.files);
    std::vector<Stored> own;
    for (std::size_t i = 0; i < result_.items.size(); ++i) {
      own.clear();
      for (std::size_t at = last_stored_[i]; at != kNoEntry; at = stored_[at].previous)
        own.push_back(stored_[at]);
      std::ranges::reverse(own);
      std::ranges::sort(
          own, [&](const Stored& a, const Stored& b) { return precedes(a.corner, b.corner); });
      describe(result_.items[i], described[2 * i + 1], own);
    }
    restore_flattened_shapes();
    if (result_.annex.empty()) restore_order();
    return std::move(result_);
  }

 private:
  Ref field(Ref object, std::string_view name) const {
    const Ref state = graph_.parts(object).state;
    if (graph_.items(state).size() > 2 * kMostFields) {
      fail<Malformed>("corrupt: a record has over {} fields", kMostFields);
    }
    return graph_.find(state, name);
  }

  std::span<const Ref> dict_field(std::string_view name) const {
    const Ref dict = field(graph_.root(), name);
    if (graph_.kind(dict) != Kind::dict) fail<Malformed>("corrupt: {} is no dict", name);
    return graph_.items(dict);
  }

  std::string_view name(Ref text) const {
    if (graph_.kind(text) != Kind::text) fail<Malformed>("corrupt: a name is no text");
    if (graph_.text(text).size() > kLongestKey) {
      fail<Malformed>("a name has {} bytes; the limit is {}", graph_.text(text).size(),
                      kLongestKey);
    }
    return graph_.text(text);
  }

  bool precedes(std::span<const Ref> a, std::span<const Ref> b) const {
    return std::lexicographical_compare(a.begin(), a.end(), b.begin(), b.end(), [&](Ref x, Ref y) {
      return graph_.integer(x) < graph_.integer(y);
    });
  }

  void list_items(std::span<const Ref> described) {
    result_.items.reserve(described.size() / 2);
    item_numbers_ = NameIndex(described.size() / 2);
    for (std::size_t i = 0; i < described.size(); i += 2) {
      const std::string_view key = name(described[i]);
      if (!item_numbers_.add(key).second) {
        fail<Malformed>("corrupt: lists {} twice", quote(key));
      }
      result_.items.push_back({key, {key}});
    }
  }

  // A custom planner may keep anything in `planner_data`. A path that does not spell its key is
  // therefore passed over, and the key stays flat under the same name.
  void read_paths() {
    const Ref paths = field(graph_.root(), "planner_data");
    if (graph_.kind(paths) != Kind::dict) return;
    const std::span<const Ref> items = graph_.items(paths);
    for (std::size_t i = 0; i < items.size(); i += 2) {
      const auto found =
          item_numbers_.find(graph_.text(items[i]).substr(0, kLongestKey + 1), i / 2);
      if (!found) continue;
      Item& item = result_.items[*found];
      item.place = i;
      std::vector<PathStep> path = parse_path(graph_.items(items[i + 1]), item.key);
      if (!path.empty()) item.path = std::move(path);
    }
  }

  // Items are listed by the rank that wrote them, but `planner_data` has the state's own order. An
  // optimizer that goes by position depends on that.
  void restore_order() { std::ranges::stable_sort(result_.items, {}, &Item::place); }

  std::vector<PathStep> parse_path(std::span<const Ref> steps, std::string_view key) const {
    if (steps.size() >= limits::kNesting) {
      fail<Malformed>("{} is nested too deeply; the limit is {} levels", quote(key),
                      limits::kNesting);
    }
    std::vector<PathStep> path;
    path.reserve(steps.size());
    std::string spelled;
    for (const Ref step : steps) {
      if (!path.empty()) spelled += '.';
      if (const auto position = graph_.integer(step); position >= 0 && !path.empty()) {
        spelled += std::to_string(*position);
        path.emplace_back(*position);
      } else if (graph_.kind(step) == Kind::text && spelled.size() <= key.size()) {
        spelled += name(step);
        path.emplace_back(name(step));
      } else {
        return {};
      }
    }
    if (spelled != key) path.clear();
    return path;
  }

  std::size_t file_number(std::string_view relative_path) {
    if (!result_.files.empty() && file_numbers_.names()[last_file_] == relative_path)
      return last_file_;
    const auto [found, is_new] = file_numbers_.add(relative_path);
    if (is_new) {
      result_.files.push_back(
          std::make_shared<SourceFile>(SourceFile{path_inside(directory_, relative_path, path_)}));
    }
    return last_file_ = found;
  }

  void read_storage(std::span<const Ref> entries) {
    reserve_large(stored_, entries.size() / 2);
    last_stored_.assign(result_.items.size(), kNoEntry);
    for (std::size_t i = 0; i < entries.size(); i += 2) {
      const std::string_view key = name(field(entries[i], "fqn"));
      const auto item = item_numbers_.find(key, stored_.empty() ? 0 : stored_.back().item + 1);
      if (!item) continue;  // Tools drop a key by deleting its description.
      const Ref info = entries[i + 1];
      const std::int64_t offset = graph_.integer(field(info, "offset")).value_or(-1);
      const std::int64_t size = graph_.integer(field(info, "length")).value_or(-1);
      if (offset < 0 || size <= 0 || size > std::numeric_limits<std::int64_t>::max() / 2 - offset) {
        fail<Malformed>("corrupt: {} has no valid place in a data file", quote(key));
      }
      Stored& stored = stored_.emplace_back();
      stored.item = *item;
      stored.previous = std::exchange(last_stored_[*item], stored_.size() - 1);
      stored.range = {file_number(name(field(info, "relative_path"))), offset, size};
      const Ref transforms = field(info, "transform_descriptors");
      stored.range.is_zstd = graph_.text(graph_.item(transforms, 0)) == "stream.zstd/1";
      stored.transform = graph_.item(transforms, stored.range.is_zstd ? 1 : 0);
      const Ref corner = field(entries[i], "offset");
      if (corner != pickle::kAbsent && corner != pickle::kNone) {
        stored.corner = torch_save::index_items(graph_, corner);
      }
    }
  }

  // The metadata has no checksum. A damaged offset or file name that points at another chunk of
  // the same shape would pass every later check, but not this one.
  void require_disjoint_ranges() const {
    std::vector<const Stored*> in_order;
    in_order.reserve(stored_.size());
    for (const Stored& stored : stored_) in_order.push_back(&stored);
    const auto place = [](const Stored* one) {
      return std::pair(one->range.file, one->range.offset);
    };
    if (!std::ranges::is_sorted(in_order, {}, place)) std::ranges::sort(in_order, {}, place);
    for (std::size_t i = 1; i < in_order.size(); ++i) {
      const ItemRange& before = in_order[i - 1]->range;
      const ItemRange& range = in_order[i]->range;
      if (before.file == range.file && before.offset + before.size > range.offset) {
        fail<Malformed>("corrupt: {} and {} both claim byte {} of {}",
                        quote(result_.items[in_order[i - 1]->item].key),
                        quote(result_.items[in_order[i]->item].key), range.offset,
                        printable(result_.files[range.file]->path));
      }
    }
  }

  // Megatron Core 0.12 stores an optimizer's tensor as [its grid of shards..., a shard's elements].
  void restore_flattened_shapes() {
    const std::span<const Ref> notes = graph_.items(field(graph_.root(), "mcore_data"));
    for (std::size_t i = 0; i + 1 < notes.size(); i += 2) {
      const Ref original = graph_.find(notes[i + 1], "nd_reformulated_orig_global_shape");
      const auto item = item_numbers_.find(graph_.text(notes[i]).substr(0, kLongestKey + 1));
      if (original == pickle::kAbsent || !item) continue;
      EntryPtr& tensor = result_.items[*item].tensor;
      const Shape shape = torch_save::parse_indices(graph_, original, "a tensor's shape");
      if (!tensor || tensor->shape.size() != shape.size() + 1)
        fail<Malformed>("corrupt: mcore_data does not fit {}", quote(result_.items[*item].key));
      Shape by_shard(tensor->shape.begin(), tensor->shape.end() - 1);
      std::vector<std::size_t> order;
      for (std::size_t d = 0; d < shape.size(); ++d) {
        by_shard.push_back(shape[d] / std::max<std::int64_t>(by_shard[d], 1));
        order.insert(order.end(), {d, shape.size() + d});
      }
      try {
        tensor = views::reshape(views::permute(views::reshape(tensor, by_shard), order), shape);
      } catch (const UsageError& error) {
        fail<Malformed>("corrupt: mcore_data does not fit {}: {}", quote(result_.items[*item].key),
                        error.what());
      }
    }
  }

  std::string describe_transform(const Stored& stored) const {
    return "an item transformed by " + quote(name(stored.transform));
  }

  void describe(Item& item, Ref description, std::span<const Stored> stored) try {
    const std::string_view type = graph_.type_of(description).name;
    if (type == "TensorStorageMetadata") {
      item.tensor = tensor_entry(description, stored);
    } else if (type != "BytesStorageMetadata") {
      fail<Malformed>("corrupt: an item is neither a tensor nor bytes");
    } else if (stored.size() != 1) {
      fail<Malformed>("corrupt: a value is stored in {} places", stored.size());
    } else if (stored[0].transform != pickle::kAbsent) {
      fail<Malformed>("cannot read {}", describe_transform(stored[0]));
    } else {
      item.value = stored[0].range;
    }
  } catch (const Malformed& fault) {
    fail<Malformed>("{} (at {})", fault.what(), quote(item.key));
  }

  EntryPtr tensor_entry(Ref description, std::span<const Stored> stored) {
    Shape shape = torch_save::parse_indices(graph_, field(description, "size"), "a tensor's shape");
    // (dtype, layout, requires_grad, ...)
    const Ref properties = graph_.parts(field(description, "properties")).state;
    const auto known = torch_save::parse_torch_dtype(graph_, graph_.item(properties, 0));
    const DType dtype = known.value_or(DType::bits8);
    if (!checked_nbytes(shape, dtype)) {
      fail<Malformed>("corrupt: the shape {} is too large", to_string(shape));
    }
    const auto refuse = [&](const std::string& what) {
      return make_defective_entry(dtype, shape,
                                  fmt::format("{}: cannot read {}", printable(path_), what));
    };
    if (!known) {
      const std::string_view type = graph_.global(graph_.item(properties, 0)).name;
      return refuse("a tensor of the dtype " + quote(type.substr(0, 100)));
    }
    const Ref layout = graph_.item(graph_.parts(graph_.item(properties, 1)).args, 0);
    if (layout != pickle::kAbsent && name(layout) != "torch.strided") {
      return refuse("a tensor of the layout " + quote(name(layout)));
    }

    const std::span<const Ref> listed = graph_.items(field(description, "chunks"));
    if (listed.size() > chunks_left_) fail<Malformed>("corrupt: tensors share their chunks");
    chunks_left_ -= listed.size();
    const std::shared_ptr<const Chunking>& chunking = chunking_of(dtype, shape, listed);
    ranges_.clear();
    for (const Chunk& chunk : chunking->chunks) {
      const auto order_of = [&](const Stored& one) {
        return std::lexicographical_compare_three_way(
            one.corner.begin(), one.corner.end(), chunk.box.offset.begin(), chunk.box.offset.end(),
            [&](Ref index, std::int64_t wanted) {
              return graph_.integer(index).value_or(-1) <=> wanted;
            });
      };
      const auto found = std::ranges::partition_point(
          stored, [&](const Stored& one) { return std::is_lt(order_of(one)); });
      if (found == stored.end() || std::is_neq(order_of(*found)))
        return refuse("a tensor whose chunk " + to_string(chunk.box) + " is in no data file");
      if (found->transform != pickle::kAbsent) return refuse(describe_transform(*found));
      ranges_.push_back(found->range);
    }
    if (is_of_rank_) {
      return std::make_shared<RankPart>(dtype, std::move(shape), Role::plain,
                                        located_chunks(*chunking, *files_, ranges_), path_);
    }
    if (chunking->fault) {
      return make_defective_entry(dtype, std::move(shape),
                                  fmt::format("{}: {}", printable(path_), *chunking->fault));
    }
    return make_chunked_tensor(chunking, files_, ranges_);
  }

  const std::shared_ptr<const Chunking>& chunking_of(DType dtype, const Shape& shape,
                                                     std::span<const Ref> listed) {
    // All the numbers in a row. What is no index fails in parse_chunking(), and is never kept.
    numbers_.assign({static_cast<std::int64_t>(dtype), std::ssize(shape)});
    numbers_.insert(numbers_.end(), shape.begin(), shape.end());
    for (const Ref listing : listed) {
      for (const std::string_view part : {"offsets", "sizes"}) {
        const std::span<const Ref> indices = torch_save::index_items(graph_, field(listing, part));
        numbers_.push_back(std::ssize(indices));
        for (const Ref index : indices) numbers_.push_back(graph_.integer(index).value_or(-1));
      }
    }
    std::shared_ptr<const Chunking>& known = chunkings_[numbers_];
    if (!known) known = std::make_shared<Chunking>(parse_chunking(dtype, shape, listed));
    return known;
  }

  Chunking parse_chunking(DType dtype, const Shape& shape, std::span<const Ref> listed) const {
    Chunking chunking{dtype, shape};
    std::vector<Box> boxes;
    for (const Ref listing : listed) {
      Box box{torch_save::parse_indices(graph_, field(listing, "offsets"), "a chunk's offset"),
              torch_save::parse_indices(graph_, field(listing, "sizes"), "a chunk's shape")};
      if (box.empty()) continue;
      if (!fits(box, shape)) {
        fail<Malformed>("corrupt: a chunk of shape {} at {} lies outside the shape {}",
                        to_string(box.shape), to_string(box.offset), to_string(shape));
      }
      chunking.chunks.push_back(
          {box, {.source = Source{}, .strides = row_major_strides(box.shape, size_of(dtype))}});
      boxes.push_back(std::move(box));
    }
    if (!is_of_rank_) chunking.fault = find_coverage_fault(shape, boxes);
    return chunking;
  }

  const Graph& graph_;
  const std::string& directory_;
  const std::string& path_;
  bool is_of_rank_;
  std::size_t chunks_left_;
  Metadata result_;
  NameIndex item_numbers_;
  NameIndex file_numbers_;
  std::size_t last_file_ = 0;
  std::shared_ptr<const DataFiles> files_;
  std::vector<Stored> stored_;
  // For each item, its last entry in `stored_`.
  std::vector<std::size_t> last_stored_;
  std::map<std::vector<std::int64_t>, std::shared_ptr<const Chunking>> chunkings_;
  // Of the present tensor. They are members so that their memory is reused.
  std::vector<std::int64_t> numbers_;
  std::vector<ItemRange> ranges_;
};

}  // namespace

Metadata parse_metadata(const Graph& graph, const std::string& directory, const std::string& path,
                        bool is_of_rank) {
  return MetadataParser(graph, directory, path, is_of_rank).parse();
}

}  // namespace shardwright::dcp
