#pragma once

#include <gmock/gmock.h>

#include <memory>

#include <shardwright/testing.h>

#include "runtime/group/transport/transport.h"
#include "tests/gpu/emulation/control.h"
#include "tests/support/scratch.h"

namespace shardwright::test {

using emulation::Event;

/// A group of all ranks that one test may break.
Group fresh_group();

/// Random bytes on the host that depend on the seed alone.
Tensor noise(const Shape& shape, DType dtype, std::uint64_t seed);
/// Of tensors on any devices.
::testing::AssertionResult same_bytes(const Tensor& found, const Tensor& expected);

/// Polls until the operation is over; the kit's deadline ends a hang.
void finish(Pending& pending);

bool is_emulated();
/// These need the emulation.
std::int64_t count_of(Event event);
class InjectedFailure {
 public:
  /// After `successes` more events of the kind, if this is the rank, and while this object lives.
  /// A GPU that has failed is replaced afterwards.
  InjectedFailure(int rank, Event event, int successes = 0);
  InjectedFailure(const InjectedFailure&) = delete;
  InjectedFailure& operator=(const InjectedFailure&) = delete;
  ~InjectedFailure();

 private:
  Event event_;
};

/// For tests that inject failures or count calls.
class OnlyEmulated : public ::testing::Test {
  void SetUp() override {
    if (!is_emulated()) GTEST_SKIP() << "needs the emulation";
  }
};

/// A transport over all ranks, and the device whose memory it moves.
struct Link {
  Device device;
  std::shared_ptr<Transport> transport;
};
/// What every transport must do.
class TransportSuite : public ::testing::TestWithParam<Link (*)()> {};
class LargeMessages : public ::testing::TestWithParam<Link (*)()> {};

}  // namespace shardwright::test
