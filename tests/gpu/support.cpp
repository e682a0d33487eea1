#include "tests/gpu/support.h"

#include <dlfcn.h>

#include <cstring>
#include <random>

#include <shardwright/mpi.h>

#include "runtime/group/waiting/backoff.h"

namespace shardwright::test {
namespace {

template <class Function>
Function* emulation_function(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

void fail_after(Event event, int successes) {
  emulation_function<decltype(emulation::shardwright_emulation_fail)>("shardwright_emulation_fail")(
      event, successes);
}

}  // namespace

Group fresh_group() { return mpi_group(MPI_COMM_WORLD); }

Tensor noise(const Shape& shape, DType dtype, std::uint64_t seed) {
  Tensor tensor = Tensor::empty(shape, dtype);
  std::mt19937_64 random(seed);
  std::byte* const data = tensor.data();
  for (std::int64_t at = 0, size = tensor.nbytes(); at < size; at += 8) {
    const std::uint64_t word = random();
    std::memcpy(data + at, &word, std::min<std::int64_t>(8, size - at));
  }
  return tensor;
}

::testing::AssertionResult same_bytes(const Tensor& found, const Tensor& expected) {
  if (found.shape() != expected.shape() || found.dtype() != expected.dtype()) {
    return ::testing::AssertionFailure() << "the shapes or dtypes differ";
  }
  const auto on_host = [](const Tensor& tensor) {
    return tensor.is_contiguous() ? tensor.to({}) : tensor.to({}).clone();
  };
  const Tensor a = on_host(found);
  const Tensor b = on_host(expected);
  if (a.nbytes() == 0 || std::memcmp(a.data(), b.data(), a.nbytes()) == 0) {
    return ::testing::AssertionSuccess();
  }
  const auto [in_a, in_b] = std::mismatch(a.data(), a.data() + a.nbytes(), b.data());
  return ::testing::AssertionFailure()
         << "byte " << in_a - a.data() << " of " << a.nbytes() << " is "
         << std::to_integer<int>(*in_a) << ", not " << std::to_integer<int>(*in_b);
}

void finish(Pending& pending) {
  for (Backoff backoff; !pending.done();) backoff.pause();
}

bool is_emulated() { return dlsym(RTLD_DEFAULT, "shardwright_emulation_count") != nullptr; }

std::int64_t count_of(Event event) {
  return emulation_function<decltype(emulation::shardwright_emulation_count)>(
      "shardwright_emulation_count")(event);
}

InjectedFailure::InjectedFailure(int rank, Event event, int successes) : event_(event) {
  if (Group::world().rank() == rank) fail_after(event, successes);
}

InjectedFailure::~InjectedFailure() {
  fail_after(event_, -1);
  emulation_function<decltype(emulation::shardwright_emulation_recover)>(
      "shardwright_emulation_recover")();
}

}  // namespace shardwright::test
