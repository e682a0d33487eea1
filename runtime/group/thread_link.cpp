// The part of Communicator that gives another thread a communicator of its own.
#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "runtime/group/communicator.h"
#include "runtime/group/tcp/socket_channel.h"
#include "runtime/group/waiting/backoff.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

constexpr std::string_view kDuplicating = "opening a second communicator";
constexpr const char* kLoopback = "127.0.0.1";
// A firewall may drop packets without an answer.
constexpr std::chrono::seconds kLongestGreeting(5);

// Equal for the ranks that share a loopback interface.
std::string network_of_this_rank() {
  std::string boot;
  std::getline(std::ifstream("/proc/sys/kernel/random/boot_id"), boot);
  std::error_code unknown;
  return boot + host_name() + std::filesystem::read_symlink("/proc/self/ns/net", unknown).string();
}

// An address that the group's own channel uses is known to work.
std::string address_of_this_rank(Communicator& group) {
  const bool is_local = group.agree(kDuplicating, network_of_this_rank);
  if (is_local) return kLoopback;
  if (std::string known = group.channel().own_address(); !known.empty()) return known;
  const char* given = std::getenv("SHARDWRIGHT_HOST");
  return given != nullptr ? given : host_name();
}

// Returns this rank's address, with port 0 if it cannot listen.
SocketAddress start_listening(const std::string& host,
                              std::unique_ptr<SocketChannel>& channel) try {
  channel = SocketChannel::listen(host == kLoopback);
  return {host, channel->port(), channel->secret()};
} catch (const Error&) {
  return {};
}

// Whether a message gets through in both directions between this rank and each of its neighbours.
bool exchange_greetings(Channel& channel, Communicator& group) {
  const auto greeting = std::make_shared<const std::string>("hello");
  std::vector<int> ungreeted = group.tree().neighbours();
  std::size_t awaited = ungreeted.size();
  AwakeClock clock;
  const auto deadline = clock.now() + kLongestGreeting;
  for (Backoff backoff; clock.now() < deadline; backoff.pause()) {
    group.pulse();
    try {
      for (const int neighbour : std::exchange(ungreeted, {})) channel.send(neighbour, greeting);
      while (channel.receive()) --awaited;
      if (awaited == 0 && channel.all_sent()) return true;
    } catch (const Error&) {
      return false;
    }
  }
  return false;
}

// Collective. A channel over TCP between the group's ranks, or null on every rank.
std::unique_ptr<Channel> connect_by_sockets(Communicator& group) {
  const std::string host = address_of_this_rank(group);
  std::unique_ptr<SocketChannel> channel;
  std::vector<SocketAddress> addresses =
      group.all_gather(kDuplicating, [&] { return start_listening(host, channel); });
  if (std::ranges::count(addresses, 0, &SocketAddress::port) > 0) return nullptr;
  channel->join(group.rank(), std::move(addresses), nullptr);
  bool is_connected = false;
  group.together(kDuplicating, [&] { is_connected = exchange_greetings(*channel, group); });
  if (group.any(kDuplicating, !is_connected)) return nullptr;
  return channel;
}

}  // namespace

std::shared_ptr<Communicator> Communicator::duplicate_for_thread() {
  std::unique_ptr<Channel> copy;
  if (size() == 1) return std::make_shared<Communicator>();
  if (any(kDuplicating, !channel_->allows_threads())) {
    copy = connect_by_sockets(*this);
    if (!copy) return nullptr;
  } else {
    transfer(kDuplicating, *channel_, [&] { return channel_->duplicate(copy); });
  }
  auto duplicate = std::make_shared<Communicator>(std::move(copy), setup_);
  duplicate->topology_ = topology_;
  duplicate->take_place(tree_);
  return duplicate;
}

}  // namespace shardwright
