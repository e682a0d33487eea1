#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "shard/codec.h"

namespace shardwright {

/// The typed collectives of a group. Every rank must make the same calls in the same order.
///
/// Each call is one round. Every rank runs `work`, the root (rank 0) runs the callbacks that follow
/// it, and all ranks return the same result. If anything throws on any rank, the call throws on
/// every rank, with the cause. So whatever may fail on one rank alone belongs inside a collective.
/// `phase` completes "while ..." in messages. `work` may itself call collectives; the root's
/// callbacks may not, and they may return void.
///
/// Values travel as shard/codec.h encodes them. The root's own value and its copy of the result
/// are not encoded, so a group of one encodes nothing. Prefer agree(), reduce() and on_root() to
/// gather(), since they do not need the root to hold a value of every rank.
class Collectives {
  template <class Function, class... Arguments>
  using ValueOf = std::decay_t<std::invoke_result_t<Function&, Arguments...>>;

 public:
  int rank() const { return rank_; }
  int size() const { return size_; }

  /// Runs `work()` on every rank.
  void together(std::string_view phase, const std::function<void()>& work);

  /// Runs `work()` on every rank, and after that `then()` on the root. Returns what `then` does.
  template <class Then>
  auto together(std::string_view phase, const std::function<void()>& work, Then&& then) {
    const auto send_nothing = [&] { return work(), std::string(); };
    return run(phase, send_nothing, [&](Messages&) { return then(); });
  }

  /// Runs `work()` on the root alone, once every rank has entered. Returns what it does.
  template <class Work>
  auto on_root(std::string_view phase, Work&& work) {
    return together(
        phase, [] {}, work);
  }

  /// For agree(), where ranks that differ are no error.
  static constexpr auto kMayDiffer = [](const auto&...) {};

  /// Returns whether `work()` gives an equal value on every rank. If not, the root first calls
  /// `mismatch(own_value, rank, value_of_that_rank)` for the lowest rank that differs from it,
  /// which will usually throw. Values are equal if their encodings are.
  template <class Work, class Mismatch = decltype(kMayDiffer)>
  bool agree(std::string_view phase, Work&& work, Mismatch&& mismatch = {}) {
    return agree(phase, work, mismatch, [] { return true; });
  }

  /// Likewise, but if the ranks agree the root runs `then()`, and this returns what that does. If
  /// they differ and `mismatch` does not throw, the result is an empty value of that type.
  template <class Work, class Mismatch, class Then>
  auto agree(std::string_view phase, Work&& work, Mismatch&& mismatch, Then&& then) {
    using T = ValueOf<Work>;
    const auto send = [&] {
      T own = work();
      return size_ > 1 ? pack(std::move(own)) : std::string();
    };
    return run(phase, send, [&](Messages& all) {
      for (int other = 1; other < size_; ++other) {
        if (all[other] == all[0]) continue;
        mismatch(unpack<T>(all[0]), other, unpack<T>(all[other]));
        return ValueOf<Then>();
      }
      return then();
    });
  }

  /// Merges the values of `work()` in the order of the ranks, and returns `finish(T&& merged)`.
  /// `merge(T& into, T&& of_later_ranks)` must be associative.
  template <class Work, class Merge, class Finish>
  auto reduce(std::string_view phase, Work&& work, Merge&& merge, Finish&& finish) {
    using T = ValueOf<Work>;
    std::optional<T> own;
    return run(phase, keep_on_root(own, work), [&](Messages& all) {
      for (int other = 1; other < size_; ++other) merge(*own, unpack<T>(all[other]));
      return finish(std::move(*own));
    });
  }

  /// Likewise, and returns the merged value.
  template <class Work, class Merge>
  auto reduce(std::string_view phase, Work&& work, Merge&& merge) {
    return reduce(phase, work, merge, [](ValueOf<Work>&& merged) { return std::move(merged); });
  }

  /// Whether any rank passes true.
  bool any(std::string_view phase, bool own);

  /// Returns `decide(std::vector<T>&& by_rank)`, for the values of `work()`.
  template <class Work, class Decide>
  auto gather(std::string_view phase, Work&& work, Decide&& decide) {
    std::optional<ValueOf<Work>> own;
    return run(phase, keep_on_root(own, work),
               [&](Messages& all) { return decide(unpack_all(std::move(*own), all)); });
  }

  /// Returns the values of `work()`, by rank.
  template <class Work>
  auto all_gather(std::string_view phase, Work&& work) {
    return gather(phase, work, [](std::vector<ValueOf<Work>>&& all) { return std::move(all); });
  }

  /// As gather(), but `decide` returns a vector with an element for each rank, and each rank gets
  /// only its own.
  template <class Work, class Decide>
  auto scatter(std::string_view phase, Work&& work, Decide&& decide) {
    using Share = typename ValueOf<Decide, std::vector<ValueOf<Work>>>::value_type;
    std::optional<ValueOf<Work>> own;
    std::optional<Share> kept;
    std::string share = deal(phase, keep_on_root(own, work), [&](Messages& all) {
      std::vector<Share> shares = decide(unpack_all(std::move(*own), all));
      kept.emplace(std::move(shares.at(0)));
      return pack_for_others(shares);
    });
    return kept ? std::move(*kept) : unpack<Share>(share);
  }

  /// Sends each rank its element of `values`, and returns those for this rank, by sender. This is
  /// no round, and cannot survive a rank that stays away. So call it first in a collective's
  /// `work`, or straight after a collective.
  template <class T>
  std::vector<T> all_to_all(std::string_view phase, std::vector<T> values) {
    Messages received = exchange_messages(phase, pack_for_others(values));
    return unpack_all<T>(std::move(values[rank_]), received);
  }

 protected:
  using Messages = std::vector<std::string>;
  using Send = std::function<std::string()>;

  Collectives(int rank, int size) : rank_(rank), size_(size) {}
  ~Collectives() = default;

 private:
  // The same on bytes, which Communicator provides. A round has one answer for all ranks, and a
  // deal has one for each.
  virtual std::string round(std::string_view phase, const Send& work,
                            const std::function<std::string(Messages&)>& decide) = 0;
  virtual std::string deal(std::string_view phase, const Send& work,
                           const std::function<Messages(Messages&)>& decide) = 0;
  virtual Messages exchange_messages(std::string_view phase, Messages messages) = 0;

  // A string is its own message, which spares a large one two copies.
  template <class T>
  static std::string pack(const T& value) {
    return encode(value);
  }
  static std::string pack(std::string value) { return value; }
  template <class T>
  static T unpack(std::string& message) {
    if constexpr (std::is_same_v<T, std::string>) {
      return std::move(message);
    } else {
      return decode<T>(std::exchange(message, {}));
    }
  }

  template <class T>
  Messages pack_for_others(std::vector<T>& values) const {
    Messages messages(size_);
    for (int other = 0; other < size_; ++other) {
      if (other != rank_) messages[other] = pack(T(std::move(values.at(other))));
    }
    return messages;
  }

  template <class T>
  std::vector<T> unpack_all(T own, Messages& messages) const {
    std::vector<T> values;
    for (int other = 0; other < rank_; ++other) values.push_back(unpack<T>(messages[other]));
    values.push_back(std::move(own));
    for (int other = rank_ + 1; other < size_; ++other)
      values.push_back(unpack<T>(messages[other]));
    return values;
  }

  template <class T, class Work>
  Send keep_on_root(std::optional<T>& own, Work& work) const {
    return [this, &own, &work] {
      if (rank_ != 0) return pack(work());
      own.emplace(work());
      return std::string();
    };
  }

  template <class Decide>
  auto run(std::string_view phase, const Send& work, const Decide& decide) {
    using Result = ValueOf<const Decide, Messages&>;
    if constexpr (std::is_void_v<Result>) {
      round(phase, work, [&](Messages& all) { return decide(all), std::string(); });
    } else {
      std::optional<Result> kept;
      std::string answer = round(phase, work, [&](Messages& all) {
        kept.emplace(decide(all));
        return size_ > 1 ? pack(*kept) : std::string();
      });
      return kept ? std::move(*kept) : unpack<Result>(answer);
    }
  }

  int rank_;
  int size_;
};

}  // namespace shardwright
