#include "formats/torch/shard_record.h"

#include <algorithm>

#include "formats/common/malformed.h"
#include "shard/entry.h"
#include "shard/geometry.h"

namespace shardwright::torch_save {
namespace {

using pickle::Graph;
using pickle::kAbsent;
using pickle::Kind;
using pickle::Ref;

constexpr std::size_t kMostAttributes = 64;

// Indices along one dimension of the whole tensor. A local tensor holds some of these, end to end.
struct Run {
  std::int64_t begin = 0;
  std::int64_t size = 0;
};
using Runs = std::vector<Run>;

std::int64_t total_of(const Runs& runs) {
  std::int64_t total = 0;
  for (const Run& run : runs) total += run.size;
  return total;
}

// Part `index` of torch.chunk.
Run chunk_of(Run whole, std::int64_t parts, std::int64_t index) {
  if (whole.size == 0) return whole;
  const std::int64_t step = (whole.size - 1) / parts + 1;
  if (index > (whole.size - 1) / step) return {whole.begin, 0};
  return {whole.begin + index * step, std::min(step, whole.size - index * step)};
}

class ShardParser {
 public:
  ShardParser(const Graph& graph, const Shape& shape, pickle::CopyBudget& budget)
      : graph_(graph), shape_(shape), budget_(budget) {}

  // The state is (local shards, metadata, process group, spec, init_rrefs).
  ShardRecord sharded_tensor(Ref state) {
    if (graph_.kind(graph_.item(state, 0)) != Kind::list) corrupt("a ShardedTensor has no shards");
    for (const Ref shard : graph_.items(graph_.item(state, 0))) {
      const Ref place = field(shard, "metadata");
      Box box{parse_indices(graph_, field(place, "shard_offsets"), "a shard's offset"),
              parse_indices(graph_, field(place, "shard_sizes"), "a shard's shape")};
      charge(1);
      if (box.empty()) continue;
      if (!fits(box, shape_)) {
        corrupt(fmt::format("a shard of shape {} at {} lies outside the shape {}",
                            to_string(box.shape), to_string(box.offset), to_string(shape_)));
      }
      record_.locals.push_back(
          {field(shard, "tensor"), box.shape, {{box, Shape(shape_.size(), 0)}}});
    }
    const Ref world_size = field(graph_.item(state, 2), "global_world_size");
    record_.least_ranks = graph_.integer(world_size).value_or(0);
    return std::move(record_);
  }

  // No offsets are stored: they follow from the placements and the rank's place in the mesh.
  ShardRecord dtensor(Ref state) {
    const Ref spec = in_state(state, "_spec");
    const Ref mesh = field(spec, "mesh");
    const Shape sizes = mesh_shape(mesh);
    const std::span<const Ref> placements = graph_.items(field(spec, "placements"));
    record_.is_parameter = in_state(state, "_is_param") == pickle::kTrue;
    record_.least_ranks = ranks_around(mesh);
    if (!is_left_to_right(field(spec, "shard_order")))
      return refuse("a DTensor with its own shard order");
    const Ref coordinate = field(mesh, "_coordinate_on_dim");
    if (coordinate == pickle::kNone) return std::move(record_);  // The rank is not in the mesh.
    const Shape at = parse_indices(graph_, coordinate, "a rank's place in its mesh");
    if (placements.size() != sizes.size() || !fits({at, Shape(at.size(), 1)}, sizes)) {
      corrupt("a DTensor's placements or coordinates do not fit its mesh");
    }

    std::vector<Runs> runs;
    for (const std::int64_t size : shape_) runs.push_back({{0, size}});
    for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
      const Ref placement = placements[axis];
      const std::string_view kind = graph_.type_of(placement).name;
      if (kind == "Replicate") continue;
      if (kind != "Shard" && kind != "_StridedShard") {
        return refuse(
            fmt::format("a DTensor with the placement {}{}", quote(kind.substr(0, 100)),
                        kind.ends_with("Partial") ? ", which still awaits its reduction" : ""));
      }
      const std::int64_t dimensions = std::ssize(shape_);
      const std::int64_t dim = graph_.integer(field(placement, "dim")).value_or(dimensions);
      const std::int64_t factor =
          kind == "Shard" ? 1 : graph_.integer(field(placement, "split_factor")).value_or(0);
      if (dim < -dimensions || dim >= dimensions || factor < 1)
        corrupt("a DTensor's placement is invalid");
      Runs& own = runs[(dim + dimensions) % dimensions];
      own = shard_of(own, factor, sizes[axis], at[axis]);
    }
    record_.locals.push_back(product_of(in_state(state, "_local_tensor"), runs));
    return std::move(record_);
  }

 private:
  [[noreturn]] static void corrupt(std::string_view cause) {
    fail<Malformed>("corrupt: {}", cause);
  }

  ShardRecord refuse(std::string what) {
    record_.unreadable = std::move(what);
    return std::move(record_);
  }

  void charge(std::int64_t boxes) const {
    const std::size_t each = sizeof(Chunk) + 6 * sizeof(std::int64_t) * (shape_.size() + 2);
    budget_.spend(static_cast<std::size_t>(std::min<std::int64_t>(boxes, 1 << 30)) * each);
  }

  // A class with slots has the state (dict or None, slots).
  Ref in_state(Ref state, std::string_view name) const {
    for (const Ref dict : {state, graph_.item(state, 0), graph_.item(state, 1)}) {
      if (graph_.kind(dict) != Kind::dict) continue;
      if (graph_.items(dict).size() > 2 * kMostAttributes) corrupt("a record has too many fields");
      if (const Ref found = graph_.find(dict, name); found != kAbsent) return found;
    }
    return kAbsent;
  }
  Ref field(Ref object, std::string_view name) const {
    return in_state(graph_.parts(object).state, name);
  }

  std::int64_t axis_size(Ref sizes) const {
    if (const auto size = graph_.integer(sizes)) return *size;
    return checked_nbytes(parse_indices(graph_, sizes, "a mesh's shape"), DType::uint8).value_or(0);
  }

  // A tensor of ranks up to PyTorch 2.9, then a layout with a shape, and later one with axes.
  Shape mesh_shape(Ref mesh) const {
    const Ref layout = field(mesh, "_layout");
    Shape sizes;
    if (layout == kAbsent) {
      const auto ranks = parse_tensor(graph_, field(mesh, "mesh"));
      if (!ranks) corrupt("a DTensor has no mesh");
      sizes = ranks->shape;
    } else if (const Ref axes = field(layout, "axes"); axes != kAbsent) {
      for (const Ref axis : index_items(graph_, axes))
        sizes.push_back(axis_size(field(axis, "shape")));
    } else if (const Ref shape = field(layout, "shape"); graph_.integer(shape)) {
      sizes.push_back(axis_size(shape));
    } else {
      for (const Ref axis : index_items(graph_, shape)) sizes.push_back(axis_size(axis));
    }
    if (checked_nbytes(sizes, DType::uint8).value_or(0) == 0)
      corrupt("a DTensor's mesh is invalid");
    return sizes;
  }

  // Even a part of a mesh lists all the ranks of the whole, except before PyTorch 2.10.
  std::int64_t ranks_around(Ref mesh) const {
    Ref listed = field(mesh, "_flatten_rank_map");
    if (listed == kAbsent) listed = field(mesh, "_flatten_mesh_list");
    return std::ssize(graph_.items(listed));
  }

  // Each entry is (tensor dimension, mesh dimensions).
  bool is_left_to_right(Ref order) const {
    if (graph_.items(order).empty()) return true;
    return std::ranges::all_of(index_items(graph_, order), [&](Ref entry) {
      const Ref axes = graph_.item(graph_.parts(entry).args, 1);
      return std::ranges::is_sorted(parse_indices(graph_, axes, "a DTensor's shard order"));
    });
  }

  // Cuts the local indices into `factor` parts, and takes part `index` of `parts` from each.
  Runs shard_of(const Runs& runs, std::int64_t factor, std::int64_t parts,
                std::int64_t index) const {
    const Run all{0, total_of(runs)};
    if (factor > 1) charge(std::min(factor, all.size));
    Runs taken;
    auto run = runs.begin();
    std::int64_t run_start = 0;
    for (std::int64_t i = 0; i < std::min(factor, all.size); ++i) {
      for (Run left = chunk_of(chunk_of(all, factor, i), parts, index); left.size > 0;) {
        while (left.begin >= run_start + run->size) run_start += run++->size;
        const std::int64_t skipped = left.begin - run_start;
        const std::int64_t size = std::min(left.size, run->size - skipped);
        taken.push_back({run->begin + skipped, size});
        left = {left.begin + size, left.size - size};
      }
    }
    return taken;
  }

  LocalRecord product_of(Ref tensor, const std::vector<Runs>& runs) const {
    LocalRecord local{tensor};
    for (const Runs& own : runs) local.shape.push_back(total_of(own));
    if (numel(local.shape) == 0) return local;
    std::int64_t count = 1;
    for (const Runs& own : runs) count *= std::ssize(own);
    charge(count);
    for (std::int64_t number = 0; number < count; ++number) local.boxes.emplace_back();
    std::int64_t repeats = count;
    for (const Runs& own : runs) {
      repeats /= std::ssize(own);
      Shape starts{0};
      for (const Run& run : own) starts.push_back(starts.back() + run.size);
      for (std::int64_t number = 0; number < count; ++number) {
        const std::int64_t i = number / repeats % std::ssize(own);
        LocalBox& box = local.boxes[number];
        box.box.offset.push_back(own[i].begin);
        box.box.shape.push_back(own[i].size);
        box.local_offset.push_back(starts[i]);
      }
    }
    return local;
  }

  const Graph& graph_;
  const Shape& shape_;
  pickle::CopyBudget& budget_;
  ShardRecord record_;
};

}  // namespace

std::optional<ShardRecord> parse_shards(const Graph& graph, Ref ref, const Shape& shape,
                                        pickle::CopyBudget& budget) {
  // _rebuild_from_type_v2(function, class, arguments, state)
  if (graph.type_of(ref).name != "_rebuild_from_type_v2") return std::nullopt;
  const Ref args = graph.parts(ref).args;
  const pickle::Global type = graph.global(graph.item(args, 1));
  if (!type.module.starts_with("torch.distributed.")) return std::nullopt;
  ShardParser parser(graph, shape, budget);
  if (type.name == "ShardedTensor") return parser.sharded_tensor(graph.item(args, 3));
  if (type.name != "DTensor") return std::nullopt;
  return parser.dtensor(graph.item(args, 3));
}

}  // namespace shardwright::torch_save
