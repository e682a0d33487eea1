#include "runtime/device/gpu.h"

#include <algorithm>
#include <map>

#include "runtime/device/mover.h"
#include "runtime/plugin/plugin.h"
#include "shard/entry.h"
#include "shard/fail.h"
#include "shard/labels.h"

namespace shardwright {
namespace {

constexpr const char* kModule = "libshardwright_cuda.so";
constexpr std::int64_t kCopySlab = std::int64_t{4} << 20;

}  // namespace

int Gpu::count() {
  void* count_gpus = nullptr;
  try {
    count_gpus = plugin_symbol(kModule, "shardwright_count_gpus");
  } catch (const Error& error) {
    fail<Error>("there is no GPU to use: this build has no CUDA, or its runtime is missing ({})",
                error.what());
  }
  return reinterpret_cast<CountGpus>(count_gpus)();
}

Gpu& Gpu::open(int index) {
  static std::mutex mutex;
  // Never destroyed: by then the CUDA runtime may have shut down.
  static auto& opened = *new std::map<int, std::unique_ptr<Gpu>>();
  const std::lock_guard lock(mutex);
  std::unique_ptr<Gpu>& gpu = opened[index];
  if (gpu) return *gpu;
  if (const int present = count(); index < 0 || index >= present) {
    fail<UsageError>("there is no GPU {}: this process sees {}", index, present);
  }
  const auto open_driver =
      reinterpret_cast<OpenGpu>(plugin_symbol(kModule, "shardwright_open_gpu"));
  gpu.reset(new Gpu(index, std::unique_ptr<Driver>(open_driver(index))));
  return *gpu;
}

std::shared_ptr<Slab> Gpu::lease(std::int64_t size) {
  const std::lock_guard lock(mutex_);
  const auto found = std::find_if(idle_.begin(), idle_.end(),
                                  [&](const auto& slab) { return slab->size >= size; });
  std::unique_ptr<Slab> slab;
  if (found != idle_.end()) {
    slab = std::move(*found);
    idle_.erase(found);
  } else {
    const auto pin = [&] { return driver_->allocate_pinned(size); };
    slab = std::make_unique<Slab>(Slab{size, profile::allocate_in(profile::Pool::pinned, size, pin),
                                       allocate(size), driver_->make_stream()});
  }
  return {slab.release(), [this](Slab* returned) {
            const std::lock_guard returning(mutex_);
            idle_.emplace_back(returned);
          }};
}

std::shared_ptr<std::byte> Gpu::allocate(std::int64_t size) {
  return profile::allocate_in(profile::Pool::device, size, [&] { return driver_->allocate(size); });
}

void Gpu::zero(std::byte* data, std::int64_t size) {
  const std::shared_ptr<Slab> slab = lease(kCopySlab);
  slab->stream->zero(data, size);
  slab->stream->wait();
}

void Gpu::copy(const Tensor& source, const Tensor& target) {
  for (const Device device : {source.device(), target.device()}) {
    if (!device.is_host()) of(device).driver().synchronize();
  }
  std::vector<Piece> pieces;
  make_memory_entry(source)->append_pieces(Box::whole(source.shape()), destination_in(target),
                                           pieces);
  Mover mover(kCopySlab);
  for (const Piece& piece : pieces) mover.copy(piece, Caching::cached);
  mover.finish();
}

}  // namespace shardwright
