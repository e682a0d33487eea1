#include "runtime/jobs/save/save_policy.h"

#include <algorithm>
#include <map>
#include <utility>

#include "runtime/jobs/open/apply_policy.h"
#include "runtime/names/export/export.h"
#include "shard/any_tensor.h"
#include "shard/balancer.h"
#include "shard/binary.h"
#include "shard/fail.h"
#include "shard/geometry.h"
#include "shard/held_entry.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

// The boxes of a tensor that lie in this rank's memory.
class OwnBoxes final : public Entry {
 public:
  OwnBoxes(const Entry& form, std::vector<Chunk> chunks)
      : Entry(form.dtype, form.shape, form.role), chunks_(std::move(chunks)) {}

  void append_pieces(const Box& box, const Destination& destination,
                     std::vector<Piece>& pieces) const override {
    for (const Chunk& chunk : chunks_) append_overlap(chunk, dtype, box, destination, pieces);
  }

 private:
  std::vector<Chunk> chunks_;
};

// What a piece copies, if that is a box of a row-major tensor with these `strides`, in which the
// piece starts at byte `start`.
std::optional<Chunk> chunk_of(const Piece& piece, std::int64_t start, const Shape& shape,
                              const Strides& strides) {
  Chunk chunk{
      Box{Shape(), Shape(shape.size(), 1)},
      StoredView{.source = piece.source, .offset = piece.offset, .strides = Strides(shape.size())}};
  for (std::size_t d = 0; d < shape.size(); ++d)
    chunk.box.offset.push_back(start / strides[d] % shape[d]);
  for (const Axis& axis : piece.axes) {
    if (axis.extent == 1) continue;
    // Of several dimensions with one stride, only the first can be longer than one.
    const std::size_t d = std::ranges::find(strides, axis.target_stride) - strides.begin();
    if (d == shape.size() || chunk.box.shape[d] > 1 || chunk.box.offset[d] + axis.extent > shape[d])
      return std::nullopt;
    chunk.box.shape[d] = axis.extent;
    chunk.view.strides[d] = axis.source_stride;
  }
  return chunk;
}

// How a tensor of the result is written.
struct Placed {
  EntryPtr entry;
  Sharding sharding;
  bool is_replicated = false;
};

// For a view of held shards: which rank holds which of its boxes, and an entry for this rank's.
// Nothing if it casts or pads, or takes from a shard what is no box.
std::optional<Placed> place_with_holders(const EntryPtr& view, int rank,
                                         const std::function<void(Piece&)>& find_held) {
  if (numel(view->shape) == 0) return Placed{view, Balancer::only(0)};
  // Nothing is copied. The pieces' addresses only tell where in the tensor they belong.
  static std::byte origin;
  const Strides strides = row_major_strides(view->shape, size_of(view->dtype));
  std::vector<Piece> pieces;
  view->append_pieces(Box::whole(view->shape), {&origin, strides}, pieces);
  std::vector<RankBox> shards;
  std::vector<Chunk> own;
  for (Piece& piece : pieces) {
    if (!piece.source.held || !piece.conversion.is_identity()) return std::nullopt;
    const int holder = piece.source.held->rank;
    const std::optional<Chunk> held = chunk_of(piece, piece.target - &origin, view->shape, strides);
    if (!held) return std::nullopt;
    shards.push_back({holder, held->box});
    if (holder != rank) continue;
    find_held(piece);
    own.push_back(chunk_of(piece, piece.target - &origin, view->shape, strides).value());
  }
  return Placed{std::make_shared<OwnBoxes>(*view, std::move(own)), Sharding(std::move(shards))};
}

void replace_entries(Value& root, const std::function<EntryPtr(const EntryPtr&)>& replacement) {
  walk(root, [&](const std::string&, Value& node) {
    if (is_tensor(node)) node = StoredTensor(replacement(entry_of(node)));
    return true;
  });
}

// A digest of the result's names and forms, and of the names that they were made from.
std::string digest_of_result(const Catalog& catalog) {
  BinaryWriter out;
  walk(catalog.root, [&](const std::string& name, const Value& node) {
    out.text(name);
    if (is_tensor(node)) {
      out.fixed(dtype_of(node));
      out.shape(shape_of(node));
    }
    if (const Origin* origin = catalog.origin_of(name)) {
      out.text(origin->stored_name);
      out.number(origin->earlier_rules.size());
      for (const std::string& other : origin->other_sources) out.text(other);
    }
    return true;
  });
  return digest_of(out.take());
}

}  // namespace

void apply_policies(const SaveTask& task, SavePlan& plan, Job& job) {
  if (!task.has_policy()) return;
  Communicator& group = job.group();
  WriteRequest& request = plan.request;
  Catalog& catalog = request.catalog;

  // The rules see each tensor as shards that ranks hold. All ranks have the same tree, so its order
  // numbers the tensors alike. `placed` starts with those that no rule has changed.
  const auto own = std::make_shared<std::vector<EntryPtr>>();
  std::map<EntryPtr, EntryPtr> held;
  std::map<EntryPtr, Placed> placed;
  replace_entries(catalog.root, [&](const EntryPtr& entry) {
    EntryPtr& made = held[entry];
    if (made) return made;
    const EntryPtr& written =
        own->emplace_back(task.implied_policy ? make_role_entry(entry, Role::plain) : entry);
    const Sharding& sharding = request.shardings.at(entry.get());
    made = make_held_entry(*written, sharding, own->size() - 1, group.rank());
    placed.emplace(made, Placed{written, sharding, request.replicated.contains(entry.get())});
    return made;
  });
  const auto find_held = [own](Piece& piece) {
    find_in_memory(piece, *own->at(piece.source.held->tensor));
  };

  Policy policy;
  group.together("reading the policy", [&] {
    catalog.surroundings.folder = task.options.assets;
    if (!task.implied_policy) return;
    catalog.root.as<Dict>().attributes() = Dict();
    catalog.root.as<Dict>().set_kind(Dict().kind());
    policy = task.implied_policy(catalog);
  });
  job.find_held = find_held;
  if (task.implied_policy) apply_and_check(policy, catalog, job);
  catalog.equalities.clear();
  if (task.options.policy) apply_and_check(*task.options.policy, catalog, job);
  catalog.equalities.clear();
  job.find_held = nullptr;

  bool has_holders = true;
  const auto place_all = [&] {
    require_scales_follow(catalog);
    for (const auto& [name, entry] : stored_tensors(catalog.root)) {
      require_readable(*entry, name);
      if (placed.contains(entry)) continue;
      std::optional<Placed> found = place_with_holders(entry, group.rank(), find_held);
      has_holders = has_holders && found;
      const Sharding rows =
          entry->shape.empty() ? Balancer::only(0) : Sharding(Mesh::line(group.size()), {Shard{0}});
      placed.emplace(entry, found ? *std::move(found) : Placed{entry, rows});
    }
    return digest_of_result(catalog) + (has_holders ? "direct" : "exchanged");
  };
  group.agree("planning the output", place_all, [](const auto&, int rank, const auto&) {
    fail<UsageError>(
        "ranks 0 and {} would write different checkpoints; a save needs the same policy on every "
        "rank",
        rank);
  });

  request.shardings.clear();
  request.replicated.clear();
  replace_entries(catalog.root, [&](const EntryPtr& entry) {
    const Placed& place = placed.at(entry);
    const EntryPtr& written = has_holders ? place.entry : entry;
    request.shardings.emplace(written.get(), place.sharding);
    if (place.is_replicated) request.replicated.insert(written.get());
    return written;
  });
  if (has_holders) return;
  plan.holders = Holders::any_rank;
  plan.find_held = find_held;
  report_computed(catalog, plan.report);
  report_casts(catalog.root, plan.report);
}

}  // namespace shardwright
