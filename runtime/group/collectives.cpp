#include "runtime/group/collectives.h"

#include <algorithm>
#include <iterator>

#include "shard/repetitive_list.h"

namespace shardwright {
namespace {

std::string pack_list(std::vector<std::string> messages) {
  return encode(RepetitiveList::of(std::move(messages)));
}

std::vector<std::string> unpack_list(std::string_view packed) {
  return decode<RepetitiveList>(packed).expand();
}

}  // namespace

void Collectives::together(std::string_view phase, const std::function<void()>& work) {
  round(phase, {.work = work});
}

bool Collectives::any(std::string_view phase, bool own) {
  return reduce(
      phase, [&] { return own; }, [](bool& into, bool other) { into = into || other; });
}

Collectives::Round Collectives::comparing(Comparison& all, Send work) {
  const auto merge = [&all](int child, std::string& report) {
    if (all.other_rank >= 0) return;
    auto later = unpack<Comparison>(report);
    const bool is_child_equal = later.first == all.first;
    all.other_rank = is_child_equal ? later.other_rank : child;
    all.other = std::move(is_child_equal ? later.other : later.first);
  };
  return {.work = [&all, work = std::move(work)] { all.first = work(); },
          .merge = merge,
          .report = [&all] { return encode(all); }};
}

Collectives::Round Collectives::gathering(Messages& all, Send work) {
  const auto merge = [&all](int /*child*/, std::string& report) {
    std::ranges::move(unpack_list(std::exchange(report, {})), std::back_inserter(all));
  };
  return {.work = [&all, work = std::move(work)] { all.push_back(work()); },
          .merge = merge,
          .report = [&all] { return pack_list(std::move(all)); }};
}

// The answer that a rank gets is a list, with the shares of its subtree.
std::string Collectives::deal(std::string_view phase, Send work,
                              const std::function<void(Messages&)>& decide) {
  Messages all;
  Messages shares;
  Round steps = gathering(all, std::move(work));
  steps.decide = [&] { return decide(all), pack_list(std::move(all)); };
  steps.share = [&](const std::string& answer, int first, int end) {
    if (shares.empty()) shares = unpack_list(answer);
    const auto at = [&](int rank) { return std::move_iterator(shares.begin() + (rank - rank_)); };
    return pack_list({at(first), at(end)});
  };
  const std::string answer = round(phase, steps);
  if (shares.empty()) shares = unpack_list(answer);
  return std::move(shares.at(0));
}

// Bruck's algorithm. In step k, each rank sends one message to the rank 2^k after it, with the
// parcels whose remaining distance has bit k set. So no rank needs to know who has a parcel for it.
Collectives::Parcels Collectives::route(
    std::string_view phase, Parcels parcels,
    const std::function<void(std::string&, std::string&)>& combine) {
  for (int stride = 1; stride < size_; stride *= 2) {
    const int next = (rank_ + stride) % size_;
    const int previous = (rank_ - stride + size_) % size_;
    Parcels leaving;
    for (auto parcel = parcels.begin(); parcel != parcels.end();) {
      const int distance = (parcel->first.first - rank_ + size_) % size_;
      const auto present = parcel++;
      if ((distance & stride) != 0) leaving.insert(parcels.extract(present));
    }
    std::string message = leaving.empty() ? "" : encode(leaving);
    ByRank incoming{{previous, encode_fixed(std::size_t{0})}};
    transfer_messages(phase, {{next, encode_fixed(message.size())}}, incoming);
    std::string& arrival = incoming[previous];
    arrival.resize(BinaryReader(arrival).fixed<std::size_t>());
    transfer_messages(phase, {{next, std::move(message)}}, incoming);
    if (arrival.empty()) continue;
    auto arrived = decode<Parcels>(arrival);
    parcels.merge(arrived);
    for (auto& [address, left_behind] : arrived) combine(parcels.at(address), left_behind);
  }
  return parcels;
}

Collectives::ByRank Collectives::send_messages(std::string_view phase, ByRank outgoing, Way way) {
  const bool is_direct = way == Way::direct;
  Parcels parcels;
  for (auto& [peer, message] : outgoing)
    parcels[{peer, encode(rank_)}] = is_direct ? encode(message.size()) : std::move(message);
  ByRank incoming;
  for (auto& [address, text] : route(phase, std::move(parcels))) {
    incoming[decode<int>(address.second)] =
        is_direct ? std::string(decode<std::size_t>(text), '\0') : std::move(text);
  }
  if (is_direct) transfer_messages(phase, std::move(outgoing), incoming);
  return incoming;
}

int Collectives::keeper_of(std::string_view key) const {
  return static_cast<int>(std::hash<std::string_view>()(key) % size_);
}

}  // namespace shardwright
