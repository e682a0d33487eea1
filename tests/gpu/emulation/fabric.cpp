#include "tests/gpu/emulation/fabric.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "tests/gpu/emulation/machine.h"

namespace shardwright::emulation {

void Pipe::write(std::span<const std::byte>& bytes) {
  const std::size_t at = written % ring.size();
  const std::size_t size =
      std::min({bytes.size(), ring.size() - at, taken + ring.size() - written});
  std::copy_n(bytes.data(), size, ring.data() + at);
  written += size;
  bytes = bytes.subspan(size);
}

void Pipe::read(std::span<std::byte>& bytes) {
  const std::size_t at = taken % ring.size();
  const std::size_t size = std::min({bytes.size(), ring.size() - at, written - taken});
  std::copy_n(ring.data() + at, size, bytes.data());
  taken += size;
  bytes = bytes.subspan(size);
}

// A file without a name leaves nothing behind, however the processes end.
std::string Fabric::create() {
  const int file = memfd_create("emulated-nccl", MFD_CLOEXEC);
  if (file < 0 || ftruncate(file, sizeof(Fabric)) != 0) violation("cannot create shared memory");
  return "/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(file);
}

std::shared_ptr<Fabric> Fabric::open(const std::string& name) {
  const int file = ::open(name.c_str(), O_RDWR | O_CLOEXEC);
  void* start = mmap(nullptr, sizeof(Fabric), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (start == MAP_FAILED) violation("an NCCL id that no living process of this host has made");
  close(file);
  return {static_cast<Fabric*>(start), [](Fabric* fabric) { munmap(fabric, sizeof(Fabric)); }};
}

}  // namespace shardwright::emulation
