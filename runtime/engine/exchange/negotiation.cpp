#include "runtime/engine/exchange/negotiation.h"

#include <algorithm>
#include <utility>

#include "runtime/engine/exchange/schedule.h"
#include "shard/relay.h"
#include "shard/strided_loop.h"

namespace shardwright {
namespace {

constexpr std::string_view kPlanningExchange = "planning the exchange";

std::size_t side_of(const Order& order) { return order.by_nccl ? 1 : 0; }

// These list only the ranks that this one deals with, which may include itself.
using OrdersByRank = std::map<int, std::vector<Order>>;
// The round of each order that is placed with that rank, or by it.
using RoundsByRank = std::map<int, std::vector<std::size_t>>;

// One rank, as the placer of its own orders and as the reader for those of others.
class Negotiator {
 public:
  Negotiator(Communicator& group, Engine& engine, const ExchangeLimits& limits, ExchangePlan& plan)
      : group_(group), engine_(engine), limits_(limits), plan_(plan) {}

  OrdersByRank make_orders(std::vector<Assignment> assignments) {
    if (limits_.nccl != nullptr)
      engine_.use(devices_[1] = Device(&Gpu::open(limits_.nccl->gpu_index())));
    std::map<std::tuple<int, std::string_view, std::int64_t, bool>, std::size_t> open_orders;
    for (Assignment& assignment : assignments) {
      Piece piece = std::move(assignment.piece);  // So that its memory serves what follows.
      const bool is_held = piece.source.held != nullptr;
      const bool is_own = assignment.reader == group_.rank();
      const std::string_view path = is_held ? std::string_view() : piece.source.file->path;
      const bool by_nccl = !is_own && limits_.nccl != nullptr && !piece.target_device.is_host();
      std::vector<PlacedOrder>& with_reader = placed_[assignment.reader];
      const auto open = open_orders.try_emplace(
          {assignment.reader, path, assignment.stripe, by_nccl}, with_reader.size());
      std::size_t& number = open.first->second;
      if (open.second || (!is_own && !with_reader[number].has_room(
                                         piece, is_held ? limits_.stripe : limits_.buffer))) {
        number = with_reader.size();
        with_reader.push_back(
            {{std::string(path), is_held ? std::ssize(with_reader) : assignment.stripe, by_nccl}});
      }
      if (is_own) {
        with_reader[number].order.size += stored_bytes(piece);
        with_reader[number].unpack.push_back(std::move(piece));
      } else {
        with_reader[number].add(piece);
      }
    }
    OrdersByRank orders;
    for (auto& [peer, with_peer] : placed_) {
      for (PlacedOrder& placed : with_peer) {
        placed.unpack.shrink_to_fit();
        std::string items = std::exchange(placed.order.items, {});  // Only the reader needs them.
        orders[peer].emplace_back(placed.order).items = std::move(items);
      }
    }
    return orders;
  }

  /// Returns, for each rank, the round of each of its orders.
  RoundsByRank take_orders(OrdersByRank orders) {
    RoundsByRank rounds;
    for (auto& [peer, of_peer] : orders) {
      rounds[peer].resize(of_peer.size());
      for (std::size_t i = 0; i < of_peer.size(); ++i)
        scheduled_.push_back({peer, i, std::move(of_peer[i])});
    }
    const Sizes sizes = schedule_orders(scheduled_, group_.rank(), group_.size(), limits_.stripe,
                                        limits_.buffer, limits_.reads);
    if (!scheduled_.empty()) plan_.rounds.resize(scheduled_.back().round + 1);
    for (std::size_t turn = 0; turn < std::min<std::size_t>(plan_.rounds.size(), 2); ++turn) {
      send_buffers_[turn] = allocate(sizes);
    }
    for (const ScheduledOrder& one : scheduled_) rounds[one.peer][one.number] = one.round;
    return rounds;
  }

  /// Plans the reads that fill the orders, a stripe at a time, so that each stripe is read once.
  void plan_packing(OrderReader& reader, const std::function<void(Piece&)>& localize) {
    std::vector<Piece> pieces;
    for (auto one = scheduled_.begin(); one != scheduled_.end(); ++one) {
      if (one->peer == group_.rank()) {
        for (Piece& piece : std::exchange(placed_[one->peer][one->number].unpack, {})) {
          reader.adopt(pieces.emplace_back(std::move(piece)));
        }
      } else if (!one->is_repeat) {
        const std::size_t first = pieces.size();
        reader.append_pieces(one->order, message_of(*one), devices_[side_of(one->order)], pieces);
        if (one->order.path.empty()) {
          const std::span<Piece> added = std::span(pieces).subspan(first);
          std::ranges::for_each(added, localize);
          if (send_in_place(*one, added)) pieces.resize(first);
        }
      }
      const auto next = std::next(one);
      if (next != scheduled_.end() && next->round == one->round &&
          next->order.stripe == one->order.stripe && next->order.path == one->order.path) {
        continue;
      }
      engine_.prepare_stripe(std::exchange(pieces, {}), limits_.stripe,
                             plan_.rounds[one->round].pack);
    }
    placed_.erase(group_.rank());
  }

  /// What the other ranks need to know of this one's part; the largest values hold for all.
  struct Extremes {
    std::size_t rounds = 0;
    /// Of the receive buffer, from one peer in one round.
    std::int64_t staged = 0;
  };

  Extremes take_answers(RoundsByRank answers) {
    rounds_ = std::move(answers);
    Extremes own{plan_.rounds.size()};
    for (const auto& [peer, with_peer] : placed_) {
      std::map<std::size_t, std::int64_t> staged;
      for (std::size_t i = 0; i < with_peer.size(); ++i) {
        const PlacedOrder& placed = with_peer[i];
        if (placed.place_in_target(devices_[side_of(placed.order)]) != nullptr) continue;
        own.staged = std::max(own.staged, staged[rounds_[peer][i]] += padded(placed.order.size));
      }
    }
    return own;
  }

  /// Lists each round's transfers, with as many peers at a time as fit the receive buffer.
  void plan_windows(const Extremes& all) {
    plan_.rounds.resize(all.rounds);
    const std::int64_t width =
        std::max<std::int64_t>(limits_.buffer / std::max<std::int64_t>(all.staged, 1), 1);
    const auto window_of = [&](int from, int to, std::size_t round,
                               const Order& order) -> ExchangePlan::Window& {
      const int distance = (to - from + group_.size()) % group_.size();
      return plan_.rounds[round].windows[side_of(order)][static_cast<int>((distance - 1) / width)];
    };

    // Both ends list the transfers between them in the order of the orders.
    std::sort(scheduled_.begin(), scheduled_.end(),
              [](const ScheduledOrder& a, const ScheduledOrder& b) { return a.number < b.number; });
    for (const ScheduledOrder& one : scheduled_) {
      if (one.peer == group_.rank()) continue;
      window_of(group_.rank(), one.peer, one.round, one.order)
          .sends.push_back({one.peer, {message_of(one), static_cast<std::size_t>(one.order.size)}});
    }

    // Once to learn the buffer's size, and again with its address.
    Sizes sizes{};
    std::array<std::byte*, 2> buffer{};
    for (const bool has_buffer : {false, true}) {
      if (has_buffer) buffer = allocate(sizes);
      std::unordered_map<const ExchangePlan::Window*, std::int64_t> used;
      for (auto& [peer, with_peer] : placed_) {
        for (std::size_t i = 0; i < with_peer.size(); ++i) {
          PlacedOrder& placed = with_peer[i];
          const std::size_t side = side_of(placed.order);
          ExchangePlan::Window& window =
              window_of(peer, group_.rank(), rounds_[peer][i], placed.order);
          std::byte* in_target = placed.place_in_target(devices_[side]);
          const std::int64_t offset = used[&window];
          if (in_target == nullptr)
            sizes[side] = std::max(sizes[side], used[&window] += padded(placed.order.size));
          if (has_buffer)
            receive(peer, placed, in_target != nullptr ? in_target : buffer[side] + offset,
                    in_target == nullptr, window);
        }
      }
    }
  }

 private:
  void receive(int peer, PlacedOrder& placed, std::byte* message, bool is_staged,
               ExchangePlan::Window& window) {
    window.receives.push_back({peer, {message, static_cast<std::size_t>(placed.order.size)}});
    std::vector<Piece> pieces = std::exchange(placed.unpack, {});
    if (!is_staged) return;
    for (Piece& piece : pieces) {
      piece.source = {.memory = {std::shared_ptr<void>(), message},
                      .device = devices_[side_of(placed.order)]};
    }
    window.unpack.push_back(std::move(pieces));
  }

  std::array<std::byte*, 2> allocate(const Sizes& sizes) {
    const auto on = [&](std::size_t side) {
      return plan_.buffers.emplace_back(Tensor::empty({sizes[side]}, DType::uint8, devices_[side]))
          .data();
    };
    return {on(0), on(1)};
  }

  // A message that lies in host memory just as it is to be sent needs no copy in the send buffer.
  bool send_in_place(const ScheduledOrder& one, std::span<Piece> pieces) {
    if (one.order.by_nccl) return false;
    const std::byte* start = pieces[0].source.memory.get() + pieces[0].offset;
    std::int64_t size = 0;
    for (Piece& piece : pieces) {
      const std::int64_t element = size_of(piece.conversion.stored());
      simplify_axes(piece.axes, element, element);
      if (!piece.source.device.is_host() || !is_plain_run(piece) ||
          piece.source.memory.get() + piece.offset != start + size)
        return false;
      size += stored_bytes(piece);
    }
    if (size != one.order.size) return false;
    for (const Piece& piece : pieces) plan_.sent_in_place.push_back(piece.source.memory);
    // A send only reads it.
    in_place_[{one.round, one.offset}] = const_cast<std::byte*>(start);
    return true;
  }

  std::byte* message_of(const ScheduledOrder& one) const {
    const auto lying = in_place_.find({one.round, one.offset});
    if (!one.order.by_nccl && lying != in_place_.end()) return lying->second;
    return send_buffers_[one.round % 2][side_of(one.order)] + one.offset;
  }

  Communicator& group_;
  Engine& engine_;
  const ExchangeLimits& limits_;
  ExchangePlan& plan_;
  std::array<Device, 2> devices_;
  // By the rank that fills them. This rank's own hold their pieces as they are.
  std::map<int, std::vector<PlacedOrder>> placed_;
  RoundsByRank rounds_;
  std::vector<ScheduledOrder> scheduled_;
  // Rounds take turns: one is packed while the other is sent.
  std::array<std::array<std::byte*, 2>, 2> send_buffers_{};
  // By the round and the offset that they would have in the host's buffer.
  std::map<std::pair<std::size_t, std::int64_t>, std::byte*> in_place_;
};

}  // namespace

void negotiate_rounds(Communicator& group, Engine& engine, const ExchangeLimits& limits,
                      OrderReader& reader, const std::function<std::vector<Assignment>()>& assign,
                      const std::function<void(Piece&)>& localize, ExchangePlan& plan) {
  using Extremes = Negotiator::Extremes;
  Negotiator own(group, engine, limits, plan);
  plan.nccl = limits.nccl;
  OrdersByRank orders;
  group.together(kPlanningExchange, [&] { orders = own.make_orders(assign()); });
  // Each reader gets its orders, and decides in which round it will fill each.
  RoundsByRank rounds;
  group.together(kPlanningExchange, [&] {
    rounds = own.take_orders(group.send_to_peers(kPlanningExchange, std::move(orders)));
    own.plan_packing(reader, localize);
  });
  // It tells those who ordered. Then all agree on the number of rounds and the width of a window.
  const Extremes extremes = group.reduce(
      kPlanningExchange,
      [&] { return own.take_answers(group.send_to_peers(kPlanningExchange, std::move(rounds))); },
      [](Extremes& all, Extremes later) {
        all = {std::max(all.rounds, later.rounds), std::max(all.staged, later.staged)};
      });
  const auto plan_transfers = [&] {
    own.plan_windows(extremes);
    std::int64_t bytes = plan.alone.bytes_read();
    for (const ExchangePlan::Round& round : plan.rounds) bytes += round.pack.bytes_read();
    return bytes;
  };
  plan.bytes_of_all = group.reduce(kPlanningExchange, plan_transfers,
                                   [](std::int64_t& sum, std::int64_t more) { sum += more; });
}

}  // namespace shardwright
