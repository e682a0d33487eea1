#include "runtime/engine/exchange/schedule.h"

#include <algorithm>
#include <span>

namespace shardwright {
namespace {

bool same_stripe(const Duty& a, const Duty& b) {
  return a.order.stripe == b.order.stripe && a.order.path == b.order.path;
}

class Scheduler {
 public:
  Scheduler(int rank, std::int64_t stripe, std::int64_t buffer)
      : rank_(rank), stripe_(stripe), buffer_(buffer) {}

  void place_stripe(std::span<Duty> duties) {
    std::int64_t sent = 0;
    std::int64_t wanted = 0;
    for (const Duty& duty : duties) {
      wanted += duty.order.size;
      if (duty.peer != rank_ && offsets_.emplace(key_of(duty), 0).second)
        sent += padded(duty.order.size);
    }
    offsets_.clear();
    // Counting what is read keeps the rounds of different ranks about equally long.
    const std::int64_t read = std::min(wanted, stripe_);
    if (read_ > 0 && (read_ + read > buffer_ || used_[0] + used_[1] + sent > buffer_)) next_round();
    read_ += read;
    for (Duty& duty : duties) place(duty);
    offsets_.clear();
  }

  Sizes most_used() const { return most_used_; }

 private:
  using Key = std::pair<bool, std::string_view>;
  static Key key_of(const Duty& duty) { return {duty.order.by_nccl, duty.order.items}; }

  void next_round() {
    ++round_;
    read_ = 0;
    used_ = {};
    offsets_.clear();
  }

  void place(Duty& duty) {
    if (const auto known = offsets_.find(key_of(duty));
        duty.peer != rank_ && known != offsets_.end()) {
      duty.offset = known->second;
      duty.is_repeat = true;
    } else if (duty.peer != rank_) {
      const std::int64_t size = padded(duty.order.size);
      if (used_[0] + used_[1] + size > buffer_) {
        next_round();
        read_ = stripe_;
      }
      const std::size_t side = duty.order.by_nccl ? 1 : 0;
      duty.offset = offsets_[key_of(duty)] = used_[side];
      used_[side] += size;
      most_used_[side] = std::max(most_used_[side], used_[side]);
    }
    duty.round = round_;
  }

  int rank_;
  std::int64_t stripe_;
  std::int64_t buffer_;
  std::size_t round_ = 0;
  std::int64_t read_ = 0;
  Sizes used_{};
  Sizes most_used_{};
  std::map<Key, std::int64_t> offsets_;
};

}  // namespace

Sizes schedule_duties(std::vector<Duty>& duties, int rank, int ranks, std::int64_t stripe,
                      std::int64_t buffer) {
  // Each rank starts with its next neighbour, so that they do not all serve the same peer at once.
  const auto key = [&](const Duty& duty) {
    return std::tuple(std::string_view(duty.order.path), duty.order.stripe,
                      (duty.peer - rank + ranks) % ranks, duty.number);
  };
  std::sort(duties.begin(), duties.end(),
            [&](const Duty& a, const Duty& b) { return key(a) < key(b); });
  Scheduler scheduler(rank, stripe, buffer);
  for (auto first = duties.begin(); first != duties.end();) {
    const auto last = std::find_if(first, duties.end(),
                                   [&](const Duty& duty) { return !same_stripe(duty, *first); });
    scheduler.place_stripe({first, last});
    first = last;
  }
  return scheduler.most_used();
}

}  // namespace shardwright
