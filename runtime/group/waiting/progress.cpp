#include "runtime/group/waiting/progress.h"

#include <algorithm>
#include <numeric>

namespace shardwright {

ProgressBoard::Meter::Meter(ProgressBoard& board, std::string_view activity, std::int64_t total,
                            std::function<std::int64_t()> own_count)
    : board_(board) {
  if (!board.display_) return;
  board.progress_ = {activity, 0, total};
  board.own_count_ = [before = own_count(), own_count] { return own_count() - before; };
  board.last_shown_ = {};
  std::fill(board.counts_.begin(), board.counts_.end(), 0);
  board.show_if_due();
}

ProgressBoard::Meter::~Meter() {
  if (!board_.is_counting()) return;
  board_.own_count_ = nullptr;
  board_.progress_.is_over = true;
  if (std::uncaught_exceptions() == exceptions_) board_.progress_.done = board_.progress_.total;
  if (!board_.counts_.empty()) board_.display_(board_.progress_);
}

void ProgressBoard::note(int rank, std::int64_t count) {
  if (!counts_.empty()) counts_[rank] = count;
}

void ProgressBoard::show_if_due() {
  if (!is_counting() || counts_.empty()) return;
  const auto now = std::chrono::steady_clock::now();
  if (now - last_shown_ < kInterval) return;
  last_shown_ = now;
  counts_[0] = own_count_();
  progress_.done =
      std::min(progress_.total, std::accumulate(counts_.begin(), counts_.end(), std::int64_t{0}));
  display_(progress_);
}

}  // namespace shardwright
