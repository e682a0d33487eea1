#include <shardwright/group.h>

#include "runtime/device/gpu.h"
#include "runtime/group/communicator.h"
#include "runtime/group/reduce.h"
#include "shard/fail.h"
#include "shard/geometry.h"

namespace shardwright {
namespace {

// Makes sure that every rank has entered, and with the same arguments: the collective that follows
// could neither name an absent rank nor survive a disagreement.
void enter(Communicator& communicator, std::string_view phase, const Tensor& tensor, int root) {
  communicator.agree(
      phase,
      [&] {
        if (!tensor.is_contiguous()) fail<UsageError>("{} needs a contiguous tensor", phase);
        if (root < 0 || root >= communicator.size()) {
          fail<UsageError>("{}: there is no rank {}", phase, root);
        }
        return fmt::format("{} {} {} on {} with root {}", phase, to_string(tensor.dtype()),
                           to_string(tensor.shape()),
                           tensor.device().is_host() ? "the host" : "a GPU", root);
      },
      [](const std::string& own, int rank, const std::string& other) {
        fail<UsageError>("rank 0 is {}, but rank {} is {}", own, rank, other);
      });
}

using Start = std::function<std::unique_ptr<Pending>(Transport&, std::span<std::byte>)>;

// Runs a collective where the tensor is, or on a copy where the transport cannot reach it.
void run(Communicator& communicator, std::string_view phase, const Tensor& tensor,
         DeviceTransport* nccl, const Start& start) {
  if (communicator.size() == 1 || tensor.numel() == 0) return;
  Transport& transport = nccl != nullptr ? static_cast<Transport&>(*nccl) : communicator.channel();
  Tensor reachable = tensor;
  const auto move_bytes = [&] {
    communicator.transfer(phase, transport, [&] {
      return start(transport, {reachable.data(), static_cast<std::size_t>(tensor.nbytes())});
    });
  };
  if (tensor.device().is_host()) return move_bytes();
  communicator.together(phase, [&] {
    Gpu::of(tensor.device()).driver().synchronize();
    reachable = tensor.to(nccl != nullptr ? Device(&Gpu::open(nccl->gpu_index())) : Device());
  });
  communicator.together(phase, [&] {
    move_bytes();
    if (!reachable.is_same(tensor)) tensor.copy_from(reachable);
  });
}

DeviceTransport* nccl_for(Communicator& communicator, const Tensor& tensor) {
  return tensor.device().is_host() ? nullptr : communicator.device_transport(tensor.device());
}

template <class T>
void divide(const Tensor& tensor, int divisor) {
  const Tensor on_host = tensor.to(Device());
  for (T& value : on_host.values<T>()) value /= static_cast<T>(divisor);
  if (!on_host.is_same(tensor)) tensor.copy_from(on_host);
}

}  // namespace

Group::Group() : Group(std::make_shared<Communicator>()) {}
Group::Group(std::shared_ptr<Communicator> communicator) : communicator_(std::move(communicator)) {}

int Group::rank() const { return communicator_->rank(); }
int Group::size() const { return communicator_->size(); }

void Group::set_timeout(std::chrono::milliseconds timeout) const {
  if (timeout.count() <= 0 || timeout > std::chrono::days(365)) {
    fail<UsageError>("a timeout must be above zero and at most a year");
  }
  communicator_->set_timeout(timeout);
}

void Group::barrier() const {
  communicator_->together("waiting at a barrier", [] {});
}

void Group::broadcast(const Tensor& tensor, int root) const {
  constexpr std::string_view kPhase = "broadcasting";
  enter(*communicator_, kPhase, tensor, root);
  run(*communicator_, kPhase, tensor, nccl_for(*communicator_, tensor),
      [&](Transport& transport, std::span<std::byte> bytes) {
        return transport.broadcast(bytes, root);
      });
}

void Group::all_reduce(const Tensor& tensor) const {
  constexpr std::string_view kPhase = "summing";
  enter(*communicator_, kPhase, tensor, 0);
  const DType dtype = tensor.dtype();
  if (dtype != DType::float32 && dtype != DType::float64 && dtype != DType::int32 &&
      dtype != DType::int64) {
    fail<UsageError>("all_reduce takes float32, float64, int32 or int64, not {}", to_string(dtype));
  }
  run(*communicator_, kPhase, tensor, nccl_for(*communicator_, tensor),
      [&](Transport& transport, std::span<std::byte> bytes) {
        return transport.all_reduce(bytes, dtype);
      });
}

void average(const Group& group, const Tensor& tensor) {
  constexpr std::string_view kPhase = "averaging";
  Communicator& communicator = group.communicator();
  enter(communicator, kPhase, tensor, 0);
  const DType dtype = tensor.dtype();
  if (dtype != DType::float32 && dtype != DType::float64) {
    fail<UsageError>("only float32 and float64 can be averaged, not {}", to_string(dtype));
  }
  DeviceTransport* nccl = nccl_for(communicator, tensor);
  run(communicator, kPhase, tensor, nccl, [&](Transport& transport, std::span<std::byte> bytes) {
    return nccl != nullptr ? nccl->average(bytes, dtype) : transport.all_reduce(bytes, dtype);
  });
  if (nccl != nullptr || group.size() == 1) return;
  const auto take_mean = [&] {
    (dtype == DType::float64 ? divide<double> : divide<float>)(tensor, group.size());
  };
  // Only on a GPU can that fail.
  tensor.device().is_host() ? take_mean() : communicator.together(kPhase, take_mean);
}

}  // namespace shardwright
