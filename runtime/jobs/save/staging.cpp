#include "runtime/jobs/save/staging.h"

#include "shard/any_tensor.h"
#include "shard/balancer.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

// A cache line, which is also a multiple of every element's size.
constexpr std::int64_t kAlignment = 64;

struct Share {
  EntryPtr entry;
  Sharding sharding;
  std::vector<Box> boxes;
};

}  // namespace

std::int64_t room_for(const Shape& shape, DType dtype) {
  return (numel(shape) * size_of(dtype) + kAlignment - 1) / kAlignment * kAlignment;
}

void grow_staging(Tensor& staging, std::int64_t size) {
  if (size <= staging.nbytes()) return;
  staging = Tensor();  // The old and the new never take memory at once.
  staging = Tensor::empty({size}, DType::uint8);
}

void stage(WriteRequest& request, int rank, bool whole_replicas, Engine& engine, Tensor& staging) {
  std::vector<Share> shares;
  std::unordered_map<const Entry*, EntryPtr> copies;
  std::int64_t size = 0;
  for (const auto& [name, entry] : stored_tensors(request.catalog.root)) {
    if (!copies.emplace(entry.get(), nullptr).second) continue;
    const Sharding sharding = whole_replicas && request.replicated.contains(entry.get())
                                  ? Balancer::only(rank)
                                  : request.shardings.at(entry.get());
    shares.push_back({entry, sharding, sharding.boxes(entry->shape, rank)});
    for (const Box& box : shares.back().boxes) size += room_for(box.shape, entry->dtype);
  }
  grow_staging(staging, size);

  const auto owner = std::make_shared<Tensor>(staging);
  std::byte* next = staging.data();
  std::vector<Piece> pieces;
  WriteRequest staged;
  for (auto& [entry, sharding, boxes] : shares) {
    std::vector<Tensor> tensors;
    for (const Box& box : boxes) {
      tensors.push_back(Tensor::from_blob(next, box.shape, entry->dtype, {}, owner));
      next += room_for(box.shape, entry->dtype);
      if (!box.empty()) engine.collect(*entry, box, tensors.back(), pieces);
    }
    const auto copy = ShardedTensor::from_local(entry->shape, entry->dtype, std::move(sharding),
                                                rank, std::move(tensors));
    copy.set_role(entry->role);
    const Entry* made = (copies[entry.get()] = make_memory_entry(copy)).get();
    staged.shardings.emplace(made, request.shardings.at(entry.get()));
    if (request.replicated.contains(entry.get())) staged.replicated.insert(made);
  }
  engine.run(engine.prepare(std::move(pieces)));

  walk(request.catalog.root, [&](const std::string&, Value& node) {
    if (is_tensor(node)) node = StoredTensor(copies.at(entry_of(node).get()));
    return true;
  });
  request.shardings = std::move(staged.shardings);
  request.replicated = std::move(staged.replicated);
}

}  // namespace shardwright
