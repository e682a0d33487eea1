#pragma once

#include <functional>
#include <map>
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
/// Each call is one round. Every rank runs `work`, its value travels up a tree of the ranks, the
/// root (rank 0) runs the callbacks that follow, and all ranks return the same result. If anything
/// throws on any rank, the call throws on every rank, with the cause. So whatever may fail on one
/// rank alone belongs inside a collective. `phase` completes "while ..." in messages. `work` may
/// itself call collectives; the other callbacks may not, and the root's may return void.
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
    return run(phase, {.work = work}, then);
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
    Comparison all;
    return run(phase, comparing(all, send), [&] {
      if (all.other_rank < 0) return then();
      mismatch(unpack<T>(all.first), all.other_rank, unpack<T>(all.other));
      return ValueOf<Then>();
    });
  }

  /// Merges the values of `work()` in the order of the ranks, and returns `finish(T&& merged)`.
  /// `merge(T& into, T&& of_later_ranks)` may run on any rank, and must be associative.
  template <class Work, class Merge, class Finish>
  auto reduce(std::string_view phase, Work&& work, Merge&& merge, Finish&& finish) {
    using T = ValueOf<Work>;
    std::optional<T> own;
    return run(phase,
               {.work = [&] { own.emplace(work()); },
                .merge = [&](int, std::string& later) { merge(*own, unpack<T>(later)); },
                .report = [&] { return pack(*std::exchange(own, std::nullopt)); }},
               [&] { return finish(std::move(*own)); });
  }

  /// Likewise, and returns the merged value.
  template <class Work, class Merge>
  auto reduce(std::string_view phase, Work&& work, Merge&& merge) {
    return reduce(phase, work, merge, [](ValueOf<Work>&& merged) { return std::move(merged); });
  }

  /// Whether any rank passes true.
  bool any(std::string_view phase, bool own);

  /// Returns `decide(std::vector<T>&& by_rank)`, for the values of `work()`. A value that many
  /// ranks have travels once on each edge of the tree.
  template <class Work, class Decide>
  auto gather(std::string_view phase, Work&& work, Decide&& decide) {
    std::optional<ValueOf<Work>> own;
    Messages all;
    return run(phase, gathering(all, keep_on_root(own, work)),
               [&] { return decide(unpack_all(std::move(*own), all)); });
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
      for (int other = 1; other < size_; ++other)
        all[other] = pack(Share(std::move(shares.at(other))));
    });
    return kept ? std::move(*kept) : unpack<Share>(share);
  }

  // The rest are no rounds, and cannot survive a rank that stays away. So call them first in a
  // collective's `work`, or straight after a collective. In each, a rank talks to a number of
  // others that grows as the logarithm of the ranks.

  /// How a value gets to the rank that it is for.
  enum class Way {
    direct,   ///< Only its size passes through other ranks, so a rank also talks to its own peers.
    relayed,  ///< For small values, since several ranks pass each on.
  };

  /// Sends `values` to the ranks that they are listed under, and returns those for this rank, by
  /// sender.
  template <class T>
  std::map<int, T> send_to_peers(std::string_view phase, std::map<int, T> values,
                                 Way way = Way::direct) {
    std::map<int, T> received;
    received.insert(values.extract(rank_));
    ByRank outgoing;
    for (auto& [peer, value] : values) outgoing[peer] = pack(T(std::move(value)));
    for (auto& [peer, message] : send_messages(phase, std::move(outgoing), way))
      received.emplace(peer, unpack<T>(message));
    return received;
  }

  /// Merges the values that ranks have under the same key, and gives each key to one rank. Returns
  /// those that fall to this one. `merge(T& into, T&& other)` must be associative and commutative,
  /// and must not throw.
  template <class T, class Merge>
  std::map<std::string, T> reduce_by_key(std::string_view phase, std::map<std::string, T> values,
                                         Merge&& merge) {
    if (size_ == 1) return values;
    Parcels parcels;
    for (auto& [key, value] : std::exchange(values, {}))
      parcels[{keeper_of(key), key}] = pack(std::move(value));
    const auto combine = [&](std::string& into, std::string& other) {
      T merged = unpack<T>(into);
      merge(merged, unpack<T>(other));
      into = pack(std::move(merged));
    };
    for (auto& [address, message] : route(phase, std::move(parcels), combine))
      values.emplace(address.second, unpack<T>(message));
    return values;
  }

 protected:
  using ByRank = std::map<int, std::string>;

  /// A collective on bytes. Steps that it has no use for stay empty.
  struct Round {
    std::function<void()> work;
    /// Takes in the report of each child, from the lowest.
    std::function<void(int child, std::string& report)> merge;
    /// After that, on all ranks but the root: what to tell the parent.
    std::function<std::string()> report;
    /// On the root: the answer.
    std::function<std::string()> decide;
    /// What a child gets of this rank's answer, for the ranks `first` to `end`. If empty, all of
    /// it.
    std::function<std::string(const std::string& answer, int first, int end)> share;
  };

  Collectives(int rank, int size) : rank_(rank), size_(size) {}
  ~Collectives() = default;

 private:
  using Messages = std::vector<std::string>;
  using Send = std::function<std::string()>;
  /// Messages by the rank that they are for, and a key.
  using Parcels = std::map<std::pair<int, std::string>, std::string>;

  /// Of some consecutive ranks: the value of the first, and the lowest that has another.
  struct Comparison {
    std::string first;
    int other_rank = -1;
    std::string other;
  };

  // Communicator provides these two. The messages in `incoming` have their sizes already.
  virtual std::string round(std::string_view phase, const Round& steps) = 0;
  virtual void transfer_messages(std::string_view phase, ByRank outgoing, ByRank& incoming) = 0;

  static Round comparing(Comparison& all, Send work);
  static Round gathering(Messages& all, Send work);
  /// `decide` replaces each rank's message by its answer.
  std::string deal(std::string_view phase, Send work, const std::function<void(Messages&)>& decide);
  ByRank send_messages(std::string_view phase, ByRank outgoing, Way way);
  /// Passes parcels from rank to rank, and returns those for this one. Where two with the same
  /// address meet, it calls `combine(into, other)`.
  Parcels route(std::string_view phase, Parcels parcels,
                const std::function<void(std::string&, std::string&)>& combine = {});
  int keeper_of(std::string_view key) const;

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
  std::vector<T> unpack_all(T of_root, Messages& messages) const {
    std::vector<T> values;
    values.push_back(std::move(of_root));
    for (int other = 1; other < size_; ++other) values.push_back(unpack<T>(messages[other]));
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
  auto run(std::string_view phase, Round steps, Decide&& decide) {
    using Result = ValueOf<Decide>;
    if constexpr (std::is_void_v<Result>) {
      steps.decide = [&] { return decide(), std::string(); };
      round(phase, steps);
    } else {
      std::optional<Result> kept;
      steps.decide = [&] {
        kept.emplace(decide());
        return size_ > 1 ? pack(*kept) : std::string();
      };
      std::string answer = round(phase, steps);
      return kept ? std::move(*kept) : unpack<Result>(answer);
    }
  }

  int rank_;
  int size_;
};

}  // namespace shardwright
