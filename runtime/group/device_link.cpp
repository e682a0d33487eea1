// The part of Communicator that starts NCCL, and keeps the ranks agreed on whether they have it.
#include <cstdlib>
#include <map>

#include "runtime/device/gpu.h"
#include "runtime/group/communicator.h"
#include "runtime/plugin/plugin.h"
#include "shard/binary.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

constexpr std::string_view kPhase = "starting NCCL";

template <class Function>
Function nccl_entry(const char* symbol) {
  return reinterpret_cast<Function>(plugin_symbol("libshardwright_nccl.so", symbol));
}

// NCCL refuses two ranks on one GPU, unless it is told to allow them or that their hosts differ.
std::string seat_of(Device device, int rank) {
  const char* sharing = std::getenv("NCCL_MULTI_RANK_GPU_ENABLE");
  if (sharing != nullptr && std::string_view(sharing) == "1") return std::to_string(rank);
  const char* host = std::getenv("NCCL_HOSTID");
  return Gpu::of(device).driver().identity() + (host != nullptr ? host : "");
}

// An obstacle, or else this rank's seat.
std::string offer_gpu(Device device, int rank) {
  BinaryWriter out;
  if (device.is_host()) {
    out.text(fmt::format("rank {} has no tensor on a GPU", rank));
    return out.take();
  }
  try {
    nccl_entry<OpenNccl>("shardwright_open_nccl");
  } catch (const Error& error) {
    out.text(error.what());
    return out.take();
  }
  out.text("");
  out.text(seat_of(device, rank));
  return out.take();
}

// An obstacle, or else the new communicator's id.
std::string judge_offers(std::vector<std::string>& offers) {
  std::string obstacle;
  std::map<std::string_view, std::size_t> seats;
  for (std::size_t rank = 0; rank < offers.size() && obstacle.empty(); ++rank) {
    BinaryReader in(offers[rank]);
    if (obstacle = in.text(); !obstacle.empty()) break;
    if (const auto seat = seats.emplace(in.text(), rank); !seat.second) {
      obstacle = fmt::format("ranks {} and {} share a GPU", seat.first->second, rank);
    }
  }
  std::string id;
  if (obstacle.empty()) nccl_entry<MakeNcclId>("shardwright_make_nccl_id")(id);
  BinaryWriter out;
  out.text(obstacle);
  out.text(id);
  return out.take();
}

class Connecting final : public Pending {
 public:
  explicit Connecting(DeviceTransport& transport) : transport_(transport) {}
  bool done() override { return transport_.is_ready(); }

 private:
  DeviceTransport& transport_;
};

}  // namespace

DeviceTransport* Communicator::device_transport(Device device) {
  if (size() == 1) return nullptr;
  if (nccl_) return nccl_.get();

  const std::string verdict = round(
      kPhase, [&] { return offer_gpu(device, rank()); }, judge_offers);
  BinaryReader in(verdict);
  if (nccl_obstacle_ = in.text(); !nccl_obstacle_.empty()) return nullptr;
  try {
    together(kPhase, [&] {
      nccl_.reset(nccl_entry<OpenNccl>("shardwright_open_nccl")(std::string(in.text()), rank(),
                                                                size(), device.index()));
      transfer(kPhase, *nccl_, [&] { return std::make_unique<Connecting>(*nccl_); });
    });
  } catch (...) {
    drop_nccl();
    throw;
  }
  return nccl_.get();
}

void Communicator::adopt_nccl(void* communicator, void* stream) {
  std::unique_ptr<DeviceTransport> adopted;
  together(kPhase, [&] {
    adopted.reset(
        nccl_entry<AdoptNccl>("shardwright_adopt_nccl")(communicator, stream, rank(), size()));
  });
  nccl_ = std::move(adopted);
  is_adopted_ = true;
  together(kPhase,
           [&] { transfer(kPhase, *nccl_, [&] { return std::make_unique<Connecting>(*nccl_); }); });
}

void Communicator::abort_nccl() {
  if (!nccl_ || nccl_->abort()) return;
  // Its call could still go ahead, on memory that is about to be freed.
  end_job(fmt::format(
      "rank {}: the caller's NCCL communicator is a blocking one that still waits for a peer, "
      "and cannot be aborted; ending the job\n",
      rank()));
}

void Communicator::drop_nccl() {
  abort_nccl();
  nccl_ = nullptr;
  is_adopted_ = false;
}

}  // namespace shardwright
