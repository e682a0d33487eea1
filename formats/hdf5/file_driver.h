#pragma once

#include "formats/hdf5/library.h"
#include "formats/hdf5/structure_guard.h"
#include "formats/store/store.h"

namespace shardwright::hdf5 {

/// An HDF5 file driver that reads a File, so that HDF5 too goes through the Store. It has a
/// StructureGuard look at the bytes before HDF5 gets them.
class FileDriver final : private ByteSource {
 public:
  /// Where a chunk is stored, and which filters were left out for it.
  struct ChunkPlace {
    std::int64_t offset = 0;
    std::int64_t size = 0;
    std::uint32_t skipped_filters = 0;
  };

  FileDriver(const Session& session, const File& file);
  FileDriver(const FileDriver&) = delete;
  FileDriver& operator=(const FileDriver&) = delete;

  /// The result must not outlive the driver.
  Id open();
  /// Nothing if the chunk whose first element is at `corner` was never written. Reads no payload.
  std::optional<ChunkPlace> find_chunk(hid_t dataset, const hsize_t* corner);

 private:
  struct Handle;
  static H5FD_class_t describe();
  bool serve(H5FD_mem_t kind, haddr_t address, std::size_t size, void* buffer) noexcept;
  void read(std::int64_t offset, std::span<std::byte> out) const override;
  void check(H5FD_mem_t kind, haddr_t address, std::string_view bytes);

  const Session& session_;
  const File& file_;
  std::string image_;
  StructureGuard guard_;
  Id driver_;
  ChunkPlace probed_;
};

}  // namespace shardwright::hdf5
