#include "runtime/engine/differing_slots.h"

#include <algorithm>
#include <cstring>

#include "shard/geometry.h"

namespace shardwright {
namespace {

// Takes the pairs a bufferful at a time.
class Comparison {
 public:
  Comparison(Engine& engine, const std::vector<SlotPair>& pairs)
      : engine_(engine), pairs_(pairs), differs_(pairs.size()) {}

  bool is_over() const { return pair_ == pairs_.size(); }
  std::vector<bool> result() const { return differs_; }

  std::vector<Piece> collect_next() {
    const std::int64_t capacity = engine_.extent_size();
    buffer_ = memory_.take(2 * capacity);
    std::vector<Piece> pieces;
    for (std::int64_t used = 0; !is_over();) {
      const SlotPair& pair = pairs_[pair_];
      const DType dtype = pair.first->dtype;
      const std::int64_t count =
          std::min(numel(pair.box.shape) - done_, (capacity - used) / size_of(dtype));
      stretches_.push_back({pair_, used, count * size_of(dtype)});
      for (const Box& box : boxes_of_range(pair.box, done_, done_ + count)) {
        engine_.collect(*pair.first, box, Tensor::from_blob(&buffer_[used], box.shape, dtype),
                        pieces);
        engine_.collect(*pair.second, box,
                        Tensor::from_blob(&buffer_[capacity + used], box.shape, dtype), pieces);
        used += numel(box.shape) * size_of(dtype);
      }
      if ((done_ += count) < numel(pair.box.shape)) break;
      ++pair_;
      done_ = 0;
    }
    return pieces;
  }

  void compare_fetched() {
    for (const Stretch& stretch : stretches_) {
      const std::byte* first = buffer_.data() + stretch.offset;
      if (std::memcmp(first, first + buffer_.size() / 2, stretch.size) != 0)
        differs_[stretch.pair] = true;
    }
    stretches_.clear();
  }

 private:
  struct Stretch {
    std::size_t pair;
    std::int64_t offset;
    std::int64_t size;
  };

  Engine& engine_;
  const std::vector<SlotPair>& pairs_;
  std::vector<bool> differs_;
  std::size_t pair_ = 0;
  std::int64_t done_ = 0;  // Elements of that pair.
  Buffer memory_;
  std::span<std::byte> buffer_;
  std::vector<Stretch> stretches_;
};

}  // namespace

std::vector<bool> find_differing(Job& job, const std::vector<SlotPair>& pairs) {
  Comparison comparison(job.engine(), pairs);
  while (job.group().any("comparing tensors", !comparison.is_over())) {
    job.run(job.prepare([&] { return comparison.collect_next(); }));
    comparison.compare_fetched();
  }
  return comparison.result();
}

std::vector<bool> find_differing_together(Job& job, const std::vector<SlotPair>& pairs) {
  Communicator& group = job.group();
  std::vector<SlotPair> own;
  std::vector<std::size_t> pair_of;
  for (std::size_t i = 0; i < pairs.size(); ++i) {
    const std::int64_t count = numel(pairs[i].box.shape);
    const auto bound = [&](int rank) { return std::min(count, (count / group.size() + 1) * rank); };
    for (Box& box : boxes_of_range(pairs[i].box, bound(group.rank()), bound(group.rank() + 1))) {
      own.push_back({pairs[i].first, pairs[i].second, std::move(box)});
      pair_of.push_back(i);
    }
  }
  const std::vector<bool> own_differs = find_differing(job, own);
  const auto list_own = [&] {
    BinaryWriter out;
    for (std::size_t i = 0; i < own.size(); ++i) {
      if (own_differs[i]) out.number(pair_of[i]);
    }
    return out.take();
  };
  std::vector<bool> differs(pairs.size());
  for (const std::string& encoded : group.all_gather("comparing tensors", list_own)) {
    for (BinaryReader in(encoded); !in.done();) differs.at(in.number()) = true;
  }
  return differs;
}

}  // namespace shardwright
