#include "formats/hdf5/skeleton.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <map>
#include <system_error>

#include "formats/hdf5/library.h"
#include "shard/binary.h"
#include "shard/fail.h"

namespace shardwright::hdf5 {
namespace {

// Large datasets start on a page, so that writing one never has to read a page first.
constexpr hsize_t kAlignedFrom = 64 << 10;
constexpr hsize_t kAlignment = 4096;

// A sparse file in memory. HDF5's own in-memory driver would allocate the holes.
class MemoryFile {
 public:
  MemoryFile(const std::string& path, std::int64_t size)
      : fd_(memfd_create("shardwright", MFD_CLOEXEC)) {
    // Meets a limit on file sizes now, since HDF5 does not recover from failing to close a file.
    if (fd_ >= 0 && ftruncate(fd_, size) == 0) return;
    const std::string cause = std::generic_category().message(errno);
    if (fd_ >= 0) close(fd_);
    fail<IoError>("{}: cannot create: {}", printable(path), cause);
  }
  MemoryFile(const MemoryFile&) = delete;
  MemoryFile& operator=(const MemoryFile&) = delete;
  ~MemoryFile() { close(fd_); }

  /// The name by which HDF5 can open it.
  std::string path() const { return fmt::format("/proc/self/fd/{}", fd_); }
  std::int64_t size() const { return lseek(fd_, 0, SEEK_END); }

  std::string read(std::int64_t offset, std::int64_t size) const {
    std::string bytes(size, '\0');
    for (std::int64_t done = 0; done < size;) {
      const std::int64_t count = pread(fd_, &bytes[done], size - done, offset + done);
      if (count <= 0) fail<IoError>("cannot read back the structure of an HDF5 file from memory");
      done += count;
    }
    return bytes;
  }

 private:
  int fd_;
};

std::vector<hsize_t> sizes_of(const Shape& shape) { return {shape.begin(), shape.end()}; }

}  // namespace

struct Skeleton::State {
  State(const std::string& path, std::int64_t payload)
      : path(path), memory(path, payload + (1 << 20)), session(path, Session::Purpose::write) {}

  Id make_space(const Shape& shape) const {
    return session.own(
        H5Screate_simple(static_cast<int>(shape.size()), sizes_of(shape).data(), nullptr));
  }

  Id select(const Shape& shape, const Box& box) const {
    Id space = make_space(shape);
    if (!shape.empty()) {
      session.check(H5Sselect_hyperslab(space, H5S_SELECT_SET, sizes_of(box.offset).data(), nullptr,
                                        std::vector<hsize_t>(shape.size(), 1).data(),
                                        sizes_of(box.shape).data()));
    }
    return space;
  }

  Id timeless(hid_t property_class) const {
    Id properties = session.own(H5Pcreate(property_class));
    session.check(H5Pset_obj_track_times(properties, false));
    return properties;
  }

  Id group_properties(hid_t property_class) const {
    Id properties = timeless(property_class);
    if (order == Order::creation) {
      session.check(
          H5Pset_link_creation_order(properties, H5P_CRT_ORDER_TRACKED | H5P_CRT_ORDER_INDEXED));
    }
    return properties;
  }

  hid_t type_of(DType dtype) {
    if (!types.contains(dtype)) types[dtype] = make_type(session, dtype);
    return types[dtype];
  }

  Id add_dataset(const std::string& name, DType dtype, const Shape& shape, hid_t creation) {
    Id dataset = session.own(H5Dcreate2(file, name.c_str(), type_of(dtype), make_space(shape),
                                        link_creation, creation, H5P_DEFAULT));
    if (is_tagged(dtype)) {
      const std::string_view tag = to_string(dtype);
      const Id text = session.own(H5Tcopy(H5T_C_S1));
      session.check(H5Tset_size(text, tag.size()));
      session.check(H5Tset_strpad(text, H5T_STR_NULLPAD));
      const Id attribute = session.own(
          H5Acreate2(dataset, kDtypeAttribute, text, make_space({}), H5P_DEFAULT, H5P_DEFAULT));
      session.check(H5Awrite(attribute, text, tag.data()));
    }
    return dataset;
  }

  std::string path;
  MemoryFile memory;
  Session session;
  Order order = Order::name;
  Id file;
  Id link_creation;
  std::map<DType, Id> types;
  std::map<std::int64_t, std::int64_t> hole_sizes;  // By offset.
};

Skeleton::Skeleton(const std::string& path, std::int64_t payload, Order order)
    : state_(std::make_unique<State>(path, payload)) {
  const Session& session = state_->session;
  state_->order = order;
  const Id access = session.file_access();
  // The default driver would resolve the path's link, which leads nowhere for a memory file.
  session.check(H5Pset_fapl_stdio(access));
  // From the 1.10 format on, all of HDF5's own structure has checksums.
  session.check(H5Pset_libver_bounds(access, H5F_LIBVER_V110, H5F_LIBVER_V110));
  session.check(H5Pset_alignment(access, kAlignedFrom, kAlignment));
  state_->file = session.own(H5Fcreate(state_->memory.path().c_str(), H5F_ACC_TRUNC,
                                       state_->group_properties(H5P_FILE_CREATE), access));
  state_->link_creation = session.own(H5Pcreate(H5P_LINK_CREATE));
  session.check(H5Pset_char_encoding(state_->link_creation, H5T_CSET_UTF8));
}

Skeleton::~Skeleton() = default;

void Skeleton::add_group(const std::string& name) {
  state_->session.own(H5Gcreate2(state_->file, name.c_str(), state_->link_creation,
                                 state_->group_properties(H5P_GROUP_CREATE), H5P_DEFAULT));
}

std::int64_t Skeleton::add_dense(const std::string& name, DType dtype, const Shape& shape) {
  const Session& session = state_->session;
  const Id creation = state_->timeless(H5P_DATASET_CREATE);
  session.check(H5Pset_alloc_time(creation, H5D_ALLOC_TIME_EARLY));
  session.check(H5Pset_fill_time(creation, H5D_FILL_TIME_NEVER));
  const Id dataset = state_->add_dataset(name, dtype, shape, creation);
  if (numel(shape) == 0) return 0;
  const auto offset = session.check(static_cast<std::int64_t>(H5Dget_offset(dataset)));
  state_->hole_sizes[offset] = numel(shape) * size_of(dtype);
  return offset;
}

void Skeleton::set_attribute(const std::string& object, const std::string& name,
                             const Value& value) {
  const Session& session = state_->session;
  const std::span<const Value> items =
      value.is<List>() ? std::span<const Value>(value.as<List>()) : std::span(&value, 1);
  std::string elements;
  for (const Value& item : items) {
    if (const auto* text = item.get_if<std::string>()) elements += encode_fixed(text->c_str());
    if (const auto* bytes = item.get_if<Bytes>()) elements += bytes->data;
    if (const auto* flag = item.get_if<bool>()) elements += encode_fixed(*flag);
    if (const auto* integer = item.get_if<std::int64_t>()) elements += encode_fixed(*integer);
    if (const auto* real = item.get_if<double>()) elements += encode_fixed(*real);
  }
  const Value& first = items.front();
  const bool is_string = first.is<std::string>() || first.is<Bytes>();
  const Id type = is_string ? session.own(H5Tcopy(H5T_C_S1))
                            : make_type(session, first.is<bool>()     ? DType::boolean
                                                 : first.is<double>() ? DType::float64
                                                                      : DType::int64);
  if (is_string) {
    session.check(H5Tset_size(type, first.is<Bytes>() ? elements.size() : H5T_VARIABLE));
    session.check(first.is<Bytes>() ? H5Tset_strpad(type, H5T_STR_NULLPAD)
                                    : H5Tset_cset(type, H5T_CSET_UTF8));
  }
  const Id owner = session.own(H5Oopen(state_->file, object.c_str(), H5P_DEFAULT));
  if (session.check(H5Aexists(owner, name.c_str())) > 0)
    session.check(H5Adelete(owner, name.c_str()));
  const Id space = state_->make_space(value.is<List>() ? Shape{std::ssize(items)} : Shape{});
  const Id attribute =
      session.own(H5Acreate2(owner, name.c_str(), type, space, H5P_DEFAULT, H5P_DEFAULT));
  session.check(H5Awrite(attribute, type, elements.data()));
}

void Skeleton::add_virtual(const std::string& name, DType dtype, const Shape& shape,
                           std::span<const Mapping> mappings) {
  const Session& session = state_->session;
  const Id creation = state_->timeless(H5P_DATASET_CREATE);
  // All bits set is a NaN in every floating type but the two that have no negative zero.
  std::array<std::uint8_t, 16> fill{};
  fill.fill(dtype == DType::float8_e4m3fnuz || dtype == DType::float8_e5m2fnuz ? 0x80 : 0xff);
  session.check(H5Pset_fill_value(creation, state_->type_of(dtype), fill.data()));
  for (const Mapping& mapping : mappings) {
    const Box run{{mapping.first_element}, {numel(mapping.box.shape)}};
    session.check(H5Pset_virtual(creation, state_->select(shape, mapping.box), mapping.file.c_str(),
                                 mapping.dataset.c_str(),
                                 state_->select({mapping.dataset_elements}, run)));
  }
  state_->add_dataset(name, dtype, shape, creation);
}

void Skeleton::add_hard_link(const std::string& name, const std::string& target) {
  state_->session.check(H5Lcreate_hard(state_->file, target.c_str(), state_->file, name.c_str(),
                                       state_->link_creation, H5P_DEFAULT));
}

FileLayout Skeleton::finish() {
  state_->session.check(H5Fclose(state_->file.release()));
  const MemoryFile& built = state_->memory;
  FileLayout layout{.path = state_->path, .size = built.size()};
  std::int64_t at = 0;
  const auto copy_until = [&](std::int64_t end) {
    if (end > at) layout.literals.push_back({at, built.read(at, end - at)});
  };
  for (const auto& [offset, size] : state_->hole_sizes) {
    copy_until(offset);
    at = offset + size;
  }
  copy_until(layout.size);
  return layout;
}

}  // namespace shardwright::hdf5
