#include <shardwright/group.h>

#include "runtime/group/communicator.h"
#include "shard/fail.h"
#include "shard/geometry.h"

namespace shardwright {
namespace {

// Makes sure that every rank has entered, and with the same arguments: the collective that follows
// could neither name an absent rank nor survive a disagreement.
std::span<std::byte> enter(Communicator& communicator, std::string_view phase, const Tensor& tensor,
                           int root) {
  communicator.round(
      phase,
      [&] {
        if (!tensor.is_contiguous()) fail<UsageError>("{} needs a contiguous tensor", phase);
        if (root < 0 || root >= communicator.size()) {
          fail<UsageError>("{}: there is no rank {}", phase, root);
        }
        return fmt::format("{} {} {} with root {}", phase, to_string(tensor.dtype()),
                           to_string(tensor.shape()), root);
      },
      [](std::vector<std::string>& calls) {
        for (std::size_t rank = 1; rank < calls.size(); ++rank) {
          if (calls[rank] == calls[0]) continue;
          fail<UsageError>("rank 0 is {}, but rank {} is {}", calls[0], rank,
                           calls[rank].empty() ? "in another call" : printable(calls[rank]));
        }
        return std::string();
      });
  return {tensor.data(), static_cast<std::size_t>(tensor.nbytes())};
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
  const std::span<std::byte> bytes = enter(*communicator_, kPhase, tensor, root);
  if (size() > 1) communicator_->wait(kPhase, *communicator_->channel().broadcast(bytes, root));
}

void Group::all_reduce(const Tensor& tensor) const {
  constexpr std::string_view kPhase = "summing";
  const std::span<std::byte> bytes = enter(*communicator_, kPhase, tensor, 0);
  const DType dtype = tensor.dtype();
  if (dtype != DType::float32 && dtype != DType::float64 && dtype != DType::int32 &&
      dtype != DType::int64) {
    fail<UsageError>("all_reduce takes float32, float64, int32 or int64, not {}", to_string(dtype));
  }
  if (size() > 1) communicator_->wait(kPhase, *communicator_->channel().all_reduce(bytes, dtype));
}

}  // namespace shardwright
