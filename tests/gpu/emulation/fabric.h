#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

namespace shardwright::emulation {

/// A stream of bytes from one rank to another.
struct Pipe {
  /// These move as much as they can now, and drop that from `bytes`.
  void write(std::span<const std::byte>& bytes);
  void read(std::span<std::byte>& bytes);

  /// Whether the writer has ever made a call that needs the reader.
  std::atomic<bool> is_open;
  std::atomic<std::uint64_t> written;
  std::atomic<std::uint64_t> taken;
  std::array<std::byte, 8 << 20> ring;
};

/// What the ranks of one emulated communicator share. It starts as zeros, and its pages take no
/// memory until they are used.
struct Fabric {
  static constexpr int kMostRanks = 8;

  struct Member {
    std::atomic<bool> has_joined;
    int ranks;
    int gpu;
    std::size_t host;
  };

  /// Returns a name by which this user's other processes can open it while this one lives.
  static std::string create();
  static std::shared_ptr<Fabric> open(const std::string& name);

  std::array<Member, kMostRanks> members;
  /// By writer, then reader.
  std::array<std::array<Pipe, kMostRanks>, kMostRanks> pipes;
};

}  // namespace shardwright::emulation
