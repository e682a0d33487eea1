#include "formats/hdf5/file_driver.h"

#if H5_VERSION_GE(1, 13, 0)
#include <H5FDdevelop.h>
#endif

#include <algorithm>
#include <limits>

#include "shard/binary.h"

namespace shardwright::hdf5 {
namespace {

// A file up to this size, such as a native index, is fetched in one request.
constexpr std::int64_t kMaxImageSize = std::int64_t{8} << 20;

}  // namespace

struct FileDriver::Handle {
  H5FD_t base;  // HDF5 knows only this part.
  FileDriver* driver;
  haddr_t end_of_addresses;

  static Handle& of(const H5FD_t* file) {
    return *reinterpret_cast<Handle*>(const_cast<H5FD_t*>(file));
  }
};

H5FD_class_t FileDriver::describe() {
  H5FD_class_t type{};
#if H5_VERSION_GE(1, 13, 2)
  type.version = H5FD_CLASS_VERSION;
  type.value = H5_VFD_RESERVED;  // The first number for private use.
#endif
  type.name = "shardwright";
  type.maxaddr = std::numeric_limits<std::int64_t>::max();
  type.fc_degree = H5F_CLOSE_WEAK;
  type.fapl_size = sizeof(Handle);
  type.open = [](const char*, unsigned, hid_t access, haddr_t) -> H5FD_t* {
    auto* handle =
        new (std::nothrow) Handle(*static_cast<const Handle*>(H5Pget_driver_info(access)));
    return reinterpret_cast<H5FD_t*>(handle);
  };
  type.close = [](H5FD_t* file) -> herr_t {
    delete &Handle::of(file);
    return 0;
  };
  type.get_eoa = [](const H5FD_t* file, H5FD_mem_t) { return Handle::of(file).end_of_addresses; };
  type.set_eoa = [](H5FD_t* file, H5FD_mem_t, haddr_t end) -> herr_t {
    Handle::of(file).end_of_addresses = end;
    return 0;
  };
  type.get_eof = [](const H5FD_t* file, H5FD_mem_t) -> haddr_t {
    return Handle::of(file).driver->file_.size();
  };
  type.read = [](H5FD_t* file, H5FD_mem_t kind, hid_t, haddr_t at, std::size_t size,
                 void* buffer) -> herr_t {
    return Handle::of(file).driver->serve(kind, at, size, buffer) ? 0 : -1;
  };
  type.write = [](H5FD_t*, H5FD_mem_t, hid_t, haddr_t, std::size_t, const void*) -> herr_t {
    return -1;
  };
  return type;
}

FileDriver::FileDriver(const Session& session, const File& file)
    : session_(session), file_(file), guard_(*this, file.size()) {
  if (file.size() <= kMaxImageSize) image_ = file.read_string(0, file.size());
  const H5FD_class_t type = describe();
  driver_ = session.own(H5FDregister(&type));
}

Id FileDriver::open() {
  const Id access = session_.file_access();
  const Handle prototype{.driver = this};
  session_.check(H5Pset_driver(access, driver_, &prototype));
  return session_.own(H5Fopen(file_.path().c_str(), H5F_ACC_RDONLY, access));
}

void FileDriver::read(std::int64_t offset, std::span<std::byte> out) const {
  if (image_.empty()) return file_.read(offset, out);
  std::copy_n(bytes_of(image_).begin() + offset, out.size(), out.begin());
}

void FileDriver::check(H5FD_mem_t kind, haddr_t address, std::string_view bytes) try {
  if (kind == H5FD_MEM_SUPER) guard_.check_superblock(address, bytes);
  if (kind == H5FD_MEM_OHDR) guard_.check_object_header(address, bytes);
  if (kind == H5FD_MEM_BTREE) guard_.check_tree_node(address, bytes);
} catch (const Malformed& fault) {
  fault.blame(file_.path());
}

bool FileDriver::serve(H5FD_mem_t kind, haddr_t address, std::size_t size, void* buffer) noexcept
    try {
  if (buffer == &probed_) {
    probed_ = {static_cast<std::int64_t>(address), static_cast<std::int64_t>(size)};
    return true;
  }
  // HDF5 reads ahead, and expects zeros past the end.
  const auto offset = static_cast<std::int64_t>(std::min<haddr_t>(address, file_.size()));
  const std::span all(static_cast<std::byte*>(buffer), size);
  const std::span inside = all.first(std::min<std::size_t>(size, file_.size() - offset));
  std::ranges::fill(all.subspan(inside.size()), std::byte{0});
  read(offset, inside);
  check(kind, address, {static_cast<const char*>(buffer), size});
  return true;
} catch (...) {
  session_.blame(std::current_exception());
  return false;
}

// HDF5 1.10 tells a chunk's address only by a walk over all chunks, which makes listing them
// quadratic. Reading one is a quick lookup, so this starts a read and notes where it goes.
std::optional<FileDriver::ChunkPlace> FileDriver::find_chunk(hid_t dataset, const hsize_t* corner) {
  probed_ = {};
  std::uint32_t skipped = 0;
#if H5_VERSION_GE(2, 0, 0)
  std::size_t room = SIZE_MAX;  // It starts no read into a buffer that it takes for too small.
  const herr_t status = H5Dread_chunk2(dataset, H5P_DEFAULT, corner, &skipped, &probed_, &room);
#else
  const herr_t status = H5Dread_chunk(dataset, H5P_DEFAULT, corner, &skipped, &probed_);
#endif
  if (status < 0) {
    session_.require_mere_absence();
    return std::nullopt;
  }
  return ChunkPlace{probed_.offset, probed_.size, skipped};
}

}  // namespace shardwright::hdf5
