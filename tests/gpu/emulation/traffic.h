#pragma once

#include <nccl.h>

#include <list>
#include <map>

#include "tests/gpu/emulation/fabric.h"
#include "tests/gpu/emulation/machine.h"

namespace shardwright::emulation {

/// What the two ends of a transfer must agree on.
struct Signature {
  enum class Kind : std::int64_t { send_and_receive, broadcast, sum, average };

  std::size_t bytes() const;
  friend bool operator==(const Signature&, const Signature&) = default;

  Kind kind;
  std::size_t count;
  ncclDataType_t type;
  int root = 0;
};

/// One rank's side of a group of NCCL calls. Transfers with one peer happen in order, and a send is
/// over only when it has been received, since real NCCL promises no buffering.
class Traffic {
 public:
  Traffic(std::shared_ptr<Fabric> fabric, int rank, int size, int gpu)
      : fabric_(std::move(fabric)), rank_(rank), size_(size), gpu_(gpu) {}

  void send(const Signature& signature, const void* data, int peer);
  void receive(const Signature& signature, void* data, int peer);
  void broadcast(const Signature& signature, void* data);
  void all_reduce(const Signature& signature, void* data);

  /// Says whether every peer has made a call that needs this rank, now or earlier.
  bool connect();
  /// Does what can be done now, and says whether that was all.
  bool step();

 private:
  struct Message {
    Signature signature;
    std::span<std::byte> payload;
    bool is_announced = false;
  };
  struct Sum {
    Signature signature;
    std::span<std::byte> own;
    std::vector<std::vector<std::byte>> of_rank;
  };

  std::span<std::byte> hold(const void* data, std::size_t size);
  bool push(int peer, std::deque<Message>& messages);
  bool pull(int peer, std::deque<Message>& messages);

  std::shared_ptr<Fabric> fabric_;
  int rank_;
  int size_;
  int gpu_;
  std::vector<Held> held_;
  std::map<int, std::deque<Message>> outgoing_;
  std::map<int, std::deque<Message>> incoming_;
  std::list<Sum> sums_;
};

}  // namespace shardwright::emulation
