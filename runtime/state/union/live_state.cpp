#include "runtime/state/union/live_state.h"

#include <algorithm>

#include <shardwright/error.h>

#include "shard/geometry.h"

namespace shardwright {
namespace {

class HeldEntry final : public Entry {
 public:
  HeldEntry(std::size_t number, const UnitedTensor& tensor, int rank)
      : Entry(tensor.note->dtype, tensor.note->shape, tensor.note->role),
        number_(number),
        sharding_(tensor.note->sharding),
        rank_(rank) {
    // A buffer's replicas may differ, and then the lowest rank's count.
    if (role == Role::buffer) return;
    for (LocalShard& shard : tensor.own_shards()) own_replicas_.push_back(std::move(shard.box));
  }

  void append_pieces(const Box& box, const Destination& destination,
                     std::vector<Piece>& pieces) const override {
    for (const RankBox& shard : sharding_.overlapping(shape, box)) {
      const bool is_here =
          std::find(own_replicas_.begin(), own_replicas_.end(), shard.box) != own_replicas_.end();
      const auto held =
          std::make_shared<HeldShard>(HeldShard{is_here ? rank_ : shard.rank, number_, shard.box});
      append_overlap({shard.box,
                      {.source = Source{.held = held},
                       .strides = row_major_strides(shard.box.shape, size_of(dtype))}},
                     dtype, box, destination, pieces);
    }
  }

 private:
  std::size_t number_;
  Sharding sharding_;
  int rank_;
  std::vector<Box> own_replicas_;
};

}  // namespace

LiveState::LiveState(Job& job, const std::function<Dict()>& state)
    : job_(job),
      united_(job.group(), job.engine(), state,
              [&](std::size_t number, const UnitedTensor& tensor) {
                return std::make_shared<HeldEntry>(number, tensor, job.group().rank());
              }) {
  job.find_held = [this](Piece& piece) {
    const HeldShard& held = *piece.source.held;
    for (const LocalShard& shard : united_.tensors[held.tensor].own_shards()) {
      if (shard.box != held.box) continue;
      StoredView view = memory_chunk(shard.box, shard.tensor).view;
      apply_layout(piece, shard.box.shape, view);
      piece.source = std::move(view.source);
      return;
    }
    throw Error("internal error: a rank was asked for a shard that it does not hold");
  };
}

}  // namespace shardwright
