#include "tests/gpu/emulation/traffic.h"

#include <algorithm>

namespace shardwright::emulation {
namespace {

template <class Visit>
auto with_element(ncclDataType_t type, const Visit& visit) {
  if (type == ncclInt8 || type == ncclUint8) return visit(std::uint8_t{});
  if (type == ncclInt32 || type == ncclUint32) return visit(std::uint32_t{});
  if (type == ncclInt64 || type == ncclUint64) return visit(std::uint64_t{});
  if (type == ncclFloat32) return visit(float{});
  if (type == ncclFloat64) return visit(double{});
  violation("an NCCL type that is not emulated");
}

std::string describe(const Signature& signature) {
  constexpr std::array kNames{"a send or receive", "a broadcast", "a sum", "an average"};
  return kNames.at(static_cast<std::size_t>(signature.kind)) +
         (" of " + std::to_string(signature.count)) + " elements of type " +
         std::to_string(signature.type) + " with root " + std::to_string(signature.root);
}

}  // namespace

std::size_t Signature::bytes() const {
  return count * with_element(type, [](auto element) { return sizeof element; });
}

std::span<std::byte> Traffic::hold(const void* data, std::size_t size) {
  if (size == 0) return {};
  return {held_.emplace_back(find_memory(data, gpu_, false))->at(data, size), size};
}

void Traffic::send(const Signature& signature, const void* data, int peer) {
  outgoing_[peer].push_back({signature, hold(data, signature.bytes())});
}

void Traffic::receive(const Signature& signature, void* data, int peer) {
  incoming_[peer].push_back({signature, hold(data, signature.bytes())});
}

// Every pair trades signatures, so that any two ranks that disagree are caught.
void Traffic::broadcast(const Signature& signature, void* data) {
  const std::span<std::byte> bytes = hold(data, signature.bytes());
  for (int peer = 0; peer < size_; ++peer) {
    if (peer == rank_) continue;
    outgoing_[peer].push_back({signature, rank_ == signature.root ? bytes : bytes.first(0)});
    incoming_[peer].push_back({signature, peer == signature.root ? bytes : bytes.first(0)});
  }
}

void Traffic::all_reduce(const Signature& signature, void* data) {
  if (reinterpret_cast<std::uintptr_t>(data) % Signature{{}, 1, signature.type}.bytes() != 0) {
    violation("an all-reduce of misaligned elements");
  }
  Sum& sum = sums_.emplace_back(Sum{signature, hold(data, signature.bytes())});
  sum.of_rank.assign(size_, std::vector<std::byte>(sum.own.size()));
  for (int peer = 0; peer < size_; ++peer) {
    outgoing_[peer].push_back({signature, sum.own});
    incoming_[peer].push_back({signature, sum.of_rank[peer]});
  }
}

bool Traffic::connect() {
  bool is_connected = true;
  for (const auto* by_peer : {&outgoing_, &incoming_}) {
    for (const auto& [peer, messages] : *by_peer) {
      fabric_->pipes[rank_][peer].is_open = true;
      is_connected = is_connected && fabric_->pipes[peer][rank_].is_open;
    }
  }
  return is_connected;
}

bool Traffic::push(int peer, std::deque<Message>& messages) {
  Pipe& pipe = fabric_->pipes[rank_][peer];
  for (; !messages.empty(); messages.pop_front()) {
    Message& message = messages.front();
    if (!message.is_announced) {
      if (pipe.written - pipe.taken + sizeof(Signature) > pipe.ring.size()) return false;
      std::span<const std::byte> header = std::as_bytes(std::span(&message.signature, 1));
      while (!header.empty()) pipe.write(header);
      message.is_announced = true;
    }
    std::span<const std::byte> rest = message.payload;
    pipe.write(rest);
    message.payload = message.payload.last(rest.size());
    if (!rest.empty()) return false;
  }
  return pipe.taken == pipe.written;
}

bool Traffic::pull(int peer, std::deque<Message>& messages) {
  Pipe& pipe = fabric_->pipes[peer][rank_];
  for (; !messages.empty(); messages.pop_front()) {
    Message& message = messages.front();
    if (!message.is_announced) {
      if (pipe.written - pipe.taken < sizeof(Signature)) return false;
      Signature theirs{};
      std::span<std::byte> header = std::as_writable_bytes(std::span(&theirs, 1));
      while (!header.empty()) pipe.read(header);
      if (theirs != message.signature) {
        violation("unmatched NCCL calls: rank " + std::to_string(rank_) + " has " +
                  describe(message.signature) + ", and rank " + std::to_string(peer) + " " +
                  describe(theirs));
      }
      message.is_announced = true;
    }
    pipe.read(message.payload);
    if (!message.payload.empty()) return false;
  }
  return true;
}

bool Traffic::step() {
  bool is_over = true;
  for (auto& [peer, messages] : outgoing_) is_over &= push(peer, messages);
  for (auto& [peer, messages] : incoming_) is_over &= pull(peer, messages);
  if (!is_over) return false;
  for (const Sum& sum : sums_) {
    with_element(sum.signature.type, [&sum]<class T>(T) {
      const std::span<T> totals(reinterpret_cast<T*>(sum.own.data()), sum.own.size() / sizeof(T));
      // NCCL scales each term of an average before it adds them.
      const auto scale = static_cast<T>(sum.signature.kind == Signature::Kind::average
                                            ? 1.0 / static_cast<double>(sum.of_rank.size())
                                            : 1);
      std::ranges::fill(totals, T{});
      for (const std::vector<std::byte>& terms : sum.of_rank) {
        std::transform(totals.begin(), totals.end(), reinterpret_cast<const T*>(terms.data()),
                       totals.begin(),
                       [scale](T total, T term) { return static_cast<T>(total + term * scale); });
      }
    });
  }
  return true;
}

}  // namespace shardwright::emulation
