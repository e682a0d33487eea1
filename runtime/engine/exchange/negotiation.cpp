#include "runtime/engine/exchange/negotiation.h"

#include <algorithm>
#include <utility>

#include "runtime/engine/exchange/schedule.h"
#include "shard/strided_loop.h"

namespace shardwright {
namespace {

constexpr std::string_view kPlanningExchange = "planning the exchange";

std::size_t side_of(const Order& order) { return order.by_nccl ? 1 : 0; }

class Negotiator {
 public:
  Negotiator(Communicator& group, Engine& engine, const Terms& terms, ExchangePlan& plan)
      : group_(group),
        engine_(engine),
        terms_(terms),
        plan_(plan),
        parcels_(group.size()),
        rounds_(group.size()) {}

  /// Returns the orders for each rank.
  std::vector<std::string> make_orders(std::vector<Assignment> assignments) {
    if (terms_.nccl != nullptr)
      engine_.use(devices_[1] = Device(&Gpu::open(terms_.nccl->gpu_index())));
    std::map<std::tuple<int, std::string_view, std::int64_t, bool>, std::size_t> open_parcels;
    for (Assignment& assignment : assignments) {
      const Piece& piece = assignment.piece;
      const bool is_held = piece.source.held != nullptr;
      const bool is_own = assignment.reader == group_.rank();
      const std::string_view path = is_held ? std::string_view() : piece.source.file->path;
      const bool by_nccl = !is_own && terms_.nccl != nullptr && !piece.target_device.is_host();
      std::vector<Parcel>& parcels = parcels_[assignment.reader];
      const auto open = open_parcels.try_emplace(
          {assignment.reader, path, assignment.stripe, by_nccl}, parcels.size());
      std::size_t& number = open.first->second;
      if (open.second ||
          (!is_own && !parcels[number].has_room(piece, is_held ? terms_.stripe : terms_.buffer))) {
        number = parcels.size();
        parcels.push_back(
            {{std::string(path), is_held ? std::ssize(parcels) : assignment.stripe, by_nccl}});
      }
      if (is_own) {
        parcels[number].order.size +=
            element_count(piece.axes) * size_of(piece.conversion.stored());
        parcels[number].unpack.push_back(piece);
      } else {
        parcels[number].add(piece);
      }
    }
    std::vector<std::string> orders;
    for (std::vector<Parcel>& parcels : parcels_) {
      BinaryWriter out;
      for (Parcel& parcel : parcels) {
        parcel.order.encode(out);
        parcel.order.items = {};
      }
      orders.push_back(out.take());
    }
    return orders;
  }

  /// Returns, for each rank, the round of each of its orders.
  std::vector<std::string> take_orders(const std::vector<std::string>& orders) {
    std::vector<std::vector<std::size_t>> rounds(group_.size());
    for (int peer = 0; peer < group_.size(); ++peer) {
      for (BinaryReader in(orders[peer]); !in.done(); rounds[peer].emplace_back()) {
        duties_.push_back({peer, rounds[peer].size(), Order::decode(in)});
      }
    }
    const Sizes sizes =
        schedule_duties(duties_, group_.rank(), group_.size(), terms_.stripe, terms_.buffer);
    if (!duties_.empty()) plan_.rounds.resize(duties_.back().round + 1);
    for (std::size_t turn = 0; turn < std::min<std::size_t>(plan_.rounds.size(), 2); ++turn) {
      send_buffers_[turn] = allocate(sizes);
    }
    for (const Duty& duty : duties_) rounds[duty.peer][duty.number] = duty.round;
    std::vector<std::string> answers;
    for (const std::vector<std::size_t>& of_peer : rounds) {
      BinaryWriter out;
      for (const std::size_t round : of_peer) out.number(round);
      answers.push_back(out.take());
    }
    return answers;
  }

  void plan_packing(OrderReader& reader, const std::function<void(Piece&)>& localize) {
    std::vector<Piece> pieces;
    for (auto duty = duties_.begin(); duty != duties_.end(); ++duty) {
      if (duty->peer == group_.rank()) {
        for (Piece& piece : std::exchange(parcels_[duty->peer][duty->number].unpack, {})) {
          reader.adopt(pieces.emplace_back(std::move(piece)));
        }
      } else if (!duty->is_repeat) {
        reader.append_pieces(duty->order, message_of(*duty), devices_[side_of(duty->order)],
                             pieces);
      }
      const auto next = std::next(duty);
      if (next != duties_.end() && next->round == duty->round &&
          next->order.stripe == duty->order.stripe && next->order.path == duty->order.path) {
        continue;
      }
      if (duty->order.path.empty()) std::for_each(pieces.begin(), pieces.end(), localize);
      engine_.prepare_stripe(std::exchange(pieces, {}), plan_.rounds[duty->round].pack);
    }
    parcels_[group_.rank()].clear();
  }

  /// What the other ranks need to know of this one's part; the largest values hold for all.
  struct Extremes {
    std::size_t rounds = 0;
    /// Of the receive buffer, from one peer in one round.
    std::int64_t staged = 0;
  };

  Extremes take_answers(const std::vector<std::string>& answers) {
    Extremes own{plan_.rounds.size()};
    for (int peer = 0; peer < group_.size(); ++peer) {
      std::map<std::size_t, std::int64_t> staged;
      BinaryReader in(answers[peer]);
      for (const Parcel& parcel : parcels_[peer]) {
        const std::size_t round = rounds_[peer].emplace_back(in.number());
        if (parcel.place_in_target(devices_[side_of(parcel.order)]) != nullptr) continue;
        own.staged = std::max(own.staged, staged[round] += padded(parcel.order.size));
      }
    }
    return own;
  }

  void plan_windows(const Extremes& all) {
    plan_.rounds.resize(all.rounds);
    const std::int64_t width =
        std::max<std::int64_t>(terms_.buffer / std::max<std::int64_t>(all.staged, 1), 1);
    const auto window_of = [&](int from, int to, std::size_t round,
                               const Order& order) -> ExchangePlan::Window& {
      const int distance = (to - from + group_.size()) % group_.size();
      return plan_.rounds[round].windows[side_of(order)][static_cast<int>((distance - 1) / width)];
    };

    // Both ends list the transfers between them in the order of the orders.
    std::sort(duties_.begin(), duties_.end(),
              [](const Duty& a, const Duty& b) { return a.number < b.number; });
    for (const Duty& duty : duties_) {
      if (duty.peer == group_.rank()) continue;
      window_of(group_.rank(), duty.peer, duty.round, duty.order)
          .sends.push_back(
              {duty.peer, {message_of(duty), static_cast<std::size_t>(duty.order.size)}});
    }

    // Once to learn the buffer's size, and again with its address.
    Sizes sizes{};
    std::array<std::byte*, 2> buffer{};
    for (const bool has_buffer : {false, true}) {
      if (has_buffer) buffer = allocate(sizes);
      std::unordered_map<const ExchangePlan::Window*, std::int64_t> used;
      for (int peer = 0; peer < group_.size(); ++peer) {
        for (std::size_t i = 0; i < parcels_[peer].size(); ++i) {
          Parcel& parcel = parcels_[peer][i];
          const std::size_t side = side_of(parcel.order);
          ExchangePlan::Window& window =
              window_of(peer, group_.rank(), rounds_[peer][i], parcel.order);
          std::byte* in_target = parcel.place_in_target(devices_[side]);
          const std::int64_t offset = used[&window];
          if (in_target == nullptr)
            sizes[side] = std::max(sizes[side], used[&window] += padded(parcel.order.size));
          if (has_buffer)
            receive(peer, parcel, in_target != nullptr ? in_target : buffer[side] + offset,
                    in_target == nullptr, window);
        }
      }
    }
  }

 private:
  void receive(int peer, Parcel& parcel, std::byte* message, bool is_staged,
               ExchangePlan::Window& window) {
    window.receives.push_back({peer, {message, static_cast<std::size_t>(parcel.order.size)}});
    for (Piece& piece : std::exchange(parcel.unpack, {})) {
      if (!is_staged) break;
      piece.source = {.memory = {std::shared_ptr<void>(), message},
                      .device = devices_[side_of(parcel.order)]};
      window.unpack.push_back(std::move(piece));
    }
  }

  std::array<std::byte*, 2> allocate(const Sizes& sizes) {
    const auto on = [&](std::size_t side) {
      return plan_.buffers.emplace_back(Tensor::empty({sizes[side]}, DType::uint8, devices_[side]))
          .data();
    };
    return {on(0), on(1)};
  }

  std::byte* message_of(const Duty& duty) const {
    return send_buffers_[duty.round % 2][side_of(duty.order)] + duty.offset;
  }

  Communicator& group_;
  Engine& engine_;
  const Terms& terms_;
  ExchangePlan& plan_;
  std::array<Device, 2> devices_;
  // By the rank that fills them. This rank's own hold their pieces as they are.
  std::vector<std::vector<Parcel>> parcels_;
  std::vector<std::vector<std::size_t>> rounds_;
  std::vector<Duty> duties_;
  // Rounds take turns: one is packed while the other is sent.
  std::array<std::array<std::byte*, 2>, 2> send_buffers_{};
};

}  // namespace

void negotiate_rounds(Communicator& group, Engine& engine, const Terms& terms, OrderReader& reader,
                      const std::function<std::vector<Assignment>()>& assign,
                      const std::function<void(Piece&)>& localize, ExchangePlan& plan) {
  using Extremes = Negotiator::Extremes;
  Negotiator own(group, engine, terms, plan);
  plan.nccl = terms.nccl;
  std::vector<std::string> messages;
  group.together(kPlanningExchange, [&] { messages = own.make_orders(assign()); });
  group.together(kPlanningExchange, [&] {
    messages = own.take_orders(group.all_to_all(kPlanningExchange, std::move(messages)));
    own.plan_packing(reader, localize);
  });
  const std::string extremes = group.round(
      kPlanningExchange,
      [&] {
        return encode_fixed(
            own.take_answers(group.all_to_all(kPlanningExchange, std::move(messages))));
      },
      [](std::vector<std::string>& of_ranks) {
        Extremes all;
        for (const std::string& encoded : of_ranks) {
          const auto one = BinaryReader(encoded).fixed<Extremes>();
          all = {std::max(all.rounds, one.rounds), std::max(all.staged, one.staged)};
        }
        return encode_fixed(all);
      });
  group.together(kPlanningExchange,
                 [&] { own.plan_windows(BinaryReader(extremes).fixed<Extremes>()); });
}

}  // namespace shardwright
