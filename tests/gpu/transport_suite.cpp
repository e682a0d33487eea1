// One suite for every transport. MPI's and TCP's turns are here, and NCCL's in nccl_test.cpp.
#include <shardwright/error.h>
#include "runtime/group/communicator.h"
#include "runtime/group/tcp/socket_channel.h"
#include "tests/gpu/support.h"

namespace shardwright::test {
namespace {

std::span<std::byte> bytes_of(const Tensor& tensor) {
  return {tensor.data(), static_cast<std::size_t>(tensor.nbytes())};
}

Tensor message(int sender, int receiver, int number, std::int64_t size) {
  return noise({size}, DType::uint8, sender * 10000 + receiver * 100 + number);
}

TEST_P(TransportSuite, EveryPairExchangesMessagesInOrder) {
  const auto [device, transport] = GetParam()();
  const Group world = Group::world();
  const std::vector<std::int64_t> sizes{1, 0, 4097, 4097, 300'001};
  std::vector<Tensor> sent, received, expected;
  std::vector<Transfer> sends, receives;
  for (int number = 0; number < std::ssize(sizes); ++number) {
    for (int peer = 0; peer < world.size(); ++peer) {
      if (peer == world.rank()) continue;
      sent.push_back(message(world.rank(), peer, number, sizes[number]).to(device));
      expected.push_back(message(peer, world.rank(), number, sizes[number]));
      received.push_back(Tensor::zeros({sizes[number]}, DType::uint8, device));
      sends.push_back({peer, bytes_of(sent.back())});
      receives.push_back({peer, bytes_of(received.back())});
    }
  }
  finish(*transport->exchange(sends, receives));
  for (std::size_t i = 0; i < expected.size(); ++i)
    EXPECT_TRUE(same_bytes(received[i], expected[i]));
}

TEST_P(TransportSuite, PassesUnalignedBytesRoundARingAndTouchesNoOthers) {
  const auto [device, transport] = GetParam()();
  const int rank = Group::world().rank();
  const int size = Group::world().size();
  const Tensor buffer = message(rank, 0, 0, 1000).to(device);
  const Tensor expected = message(rank, 0, 0, 1000);
  const int before = (rank + size - 1) % size;
  std::copy_n(message(before, 0, 0, 1000).data() + 3, 401, expected.data() + 501);
  const Transfer send{(rank + 1) % size, bytes_of(buffer).subspan(3, 401)};
  const Transfer receive{before, bytes_of(buffer).subspan(501, 401)};
  finish(*transport->exchange({&send, 1}, {&receive, 1}));
  EXPECT_TRUE(same_bytes(buffer, expected));
}

TEST_P(TransportSuite, NeitherBlocksNorEndsUntilThePeerHasCalled) {
  const auto [device, transport] = GetParam()();
  const Group world = Group::world();
  const Tensor expected = message(1, 0, 0, 64);
  const Tensor buffer = (world.rank() == 1 ? expected : message(0, 0, 0, 64)).to(device);
  const Transfer transfer{1 - world.rank(), bytes_of(buffer)};
  std::unique_ptr<Pending> pending;
  if (world.rank() == 0) {
    pending = transport->exchange({}, {&transfer, 1});
    for (int poll = 0; poll < 100; ++poll) EXPECT_FALSE(pending->done());
  }
  world.barrier();
  if (world.rank() == 1) pending = transport->exchange({&transfer, 1}, {});
  if (world.rank() > 1) pending = transport->exchange({}, {});
  finish(*pending);
  EXPECT_TRUE(pending->done());
  if (world.rank() == 0) {
    EXPECT_TRUE(same_bytes(buffer, expected));
  }
}

TEST_P(TransportSuite, BroadcastsFromEveryRoot) {
  const auto [device, transport] = GetParam()();
  const Group world = Group::world();
  for (int root = 0; root < world.size(); ++root) {
    for (const std::int64_t size : {0, 1, 70'001}) {
      const Tensor buffer = message(world.rank(), root, 0, size).to(device);
      finish(*transport->broadcast(bytes_of(buffer), root));
      EXPECT_TRUE(same_bytes(buffer, message(root, root, 0, size)));
    }
  }
}

template <class T>
void expect_sums(const Link& link, T step) {
  const Group world = Group::world();
  const int factors = world.size() * (world.size() + 1) / 2;
  for (const std::int64_t count : {0, 1, 1001}) {
    const Tensor terms = Tensor::empty({count}, dtype_of<T>());
    const Tensor sums = Tensor::empty({count}, dtype_of<T>());
    for (int i = 0; i < count; ++i) {
      terms.values<T>()[i] = step * (i - 500) * (world.rank() + 1) + 1;
      sums.values<T>()[i] = step * (i - 500) * factors + world.size();
    }
    const Tensor buffer = terms.to(link.device);
    finish(*link.transport->all_reduce(bytes_of(buffer), buffer.dtype()));
    EXPECT_TRUE(same_bytes(buffer, sums)) << to_string(buffer.dtype());
  }
}

TEST_P(TransportSuite, SumsEveryDtype) {
  const Link link = GetParam()();
  // Only DataParallel sums, and it runs under MPI.
  if (dynamic_cast<SocketChannel*>(link.transport.get()) != nullptr) {
    EXPECT_THROW(link.transport->all_reduce({}, DType::float32), UsageError);
    return;
  }
  expect_sums<float>(link, 0.25F);
  expect_sums<double>(link, 0x1p-30);
  expect_sums<std::int32_t>(link, 1001);
  expect_sums<std::int64_t>(link, std::int64_t{1} << 40);
}

TEST_P(LargeMessages, ArriveWholeAboveTwoGiB) {
  const auto [device, transport] = GetParam()();
  const Group world = Group::world();
  // Rows of odd length, so that no cut at a power of two falls alike in two of them.
  constexpr std::int64_t kRow = (1 << 23) + 9;
  constexpr std::int64_t kRows = 257;
  const Tensor buffer = Tensor::empty({kRows, kRow}, DType::uint8, device);
  const Tensor row = noise({1, kRow}, DType::uint8, 1);
  const auto for_each_row = [&](std::uint8_t stamp, const auto& visit) {
    for (std::int64_t i = 0; i < kRows; ++i) {
      for (std::int64_t at = 0; at < kRow; at += 1 << 16) {
        row.data()[at] = static_cast<std::byte>(i + stamp);
      }
      visit(buffer.slice({{i, 0}, {1, kRow}}));
    }
  };
  const auto fill = [&](const Tensor& part) { part.copy_from(row); };
  const auto check = [&](const Tensor& part) { ASSERT_TRUE(same_bytes(part, row)); };

  const Transfer transfer{1 - world.rank(), bytes_of(buffer)};
  if (world.rank() == 0) {
    for_each_row(1, fill);
    finish(*transport->exchange({&transfer, 1}, {}));
  } else if (world.rank() == 1) {
    finish(*transport->exchange({}, {&transfer, 1}));
    for_each_row(1, check);
    for_each_row(2, fill);
  }
  finish(*transport->broadcast(bytes_of(buffer), 1));
  for_each_row(2, check);
}

Link mpi_link() {
  const auto group = std::make_shared<Group>(fresh_group());
  return {Device(), {group, &group->communicator().channel()}};
}

Link tcp_link() {
  Communicator& world = Group::world().communicator();
  const std::shared_ptr<SocketChannel> channel = SocketChannel::listen(/*is_local=*/true);
  const auto own_address = [&] {
    return SocketAddress{"127.0.0.1", channel->port(), channel->secret()};
  };
  channel->join(world.rank(), world.all_gather("connecting", own_address), nullptr);
  return {Device(), channel};
}

INSTANTIATE_TEST_SUITE_P(Tcp, TransportSuite, ::testing::Values(tcp_link));
INSTANTIATE_TEST_SUITE_P(Tcp, LargeMessages, ::testing::Values(tcp_link));
INSTANTIATE_TEST_SUITE_P(Mpi, TransportSuite, ::testing::Values(mpi_link));
INSTANTIATE_TEST_SUITE_P(Mpi, LargeMessages, ::testing::Values(mpi_link));

}  // namespace
}  // namespace shardwright::test
