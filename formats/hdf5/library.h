#pragma once

#include <hdf5.h>

#include <exception>
#include <memory>
#include <mutex>
#include <string>
#include <type_traits>
#include <utility>

#include <shardwright/dtype.h>

#include "formats/store/store.h"

// The HDF5 library, for the sources of formats/hdf5/ alone.
namespace shardwright::hdf5 {

/// Owns an HDF5 identifier of any kind. It must not outlive its Session.
class Id {
 public:
  explicit Id(hid_t id = H5I_INVALID_HID) : id_(id) {}
  Id(Id&& other) noexcept : id_(std::exchange(other.id_, H5I_INVALID_HID)) {}
  Id& operator=(Id other) noexcept {
    std::swap(id_, other.id_);
    return *this;
  }
  ~Id() {
    if (id_ >= 0) H5Idec_ref(id_);
  }
  operator hid_t() const { return id_; }
  hid_t release() { return std::exchange(id_, H5I_INVALID_HID); }

 private:
  hid_t id_;
};

/// Every HDF5 call is made during one. It holds the process-wide lock, and turns off HDF5's
/// printing of errors until it ends.
class Session {
 public:
  enum class Purpose { read, write };

  /// Failures name `path`, and are FormatErrors when reading and IoErrors when writing.
  Session(std::string path, Purpose purpose);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  /// Throws, with HDF5's own cause, if `result` is negative.
  template <class T>
  T check(T result) const {
    static_assert(!std::is_unsigned_v<T>, "a size is never negative; use check_size()");
    if (result < 0) throw_last_error();
    return result;
  }
  /// For a size or an address. HDF5 reports a failure there as 0 or HADDR_UNDEF, which are also
  /// valid results, so this looks at the errors that the call has left.
  std::int64_t check_size(std::uint64_t result) const {
    if (H5Eget_num(H5E_DEFAULT) != 0) throw_last_error();
    return static_cast<std::int64_t>(result);
  }
  /// After a failed lookup in a dataset: throws, unless all that HDF5 says is that the dataset
  /// lacks the thing. Damage is reported by the layers below, such as a B-tree or the cache.
  void require_mere_absence() const;
  Id own(hid_t id) const { return Id(check(id)); }
  /// Properties for opening a file without locking it.
  Id file_access() const;
  /// From a callback that is about to fail: check() will throw this, rather than HDF5's error.
  void blame(std::exception_ptr cause) const { cause_ = std::move(cause); }
  /// The file's headers have checksums, so an unknown version in one is new, and not damage.
  void note_checksums() { has_checksums_ = true; }

 private:
  [[noreturn]] void throw_last_error() const;

  std::lock_guard<std::timed_mutex> lock_;
  std::string path_;
  Purpose purpose_;
  H5E_auto2_t host_printer_ = nullptr;
  void* host_printer_data_ = nullptr;
  bool silenced_ = false;
  bool has_checksums_ = false;
  mutable std::exception_ptr cause_;
};

class FileDriver;

/// An HDF5 file open for reading, in a session of its own. External links fail to open.
struct OpenFile {
  explicit OpenFile(const File& source);
  ~OpenFile();

  Session session;
  std::unique_ptr<FileDriver> driver;
  Id link_access;
  Id file;
};

/// The attribute that names a dtype for which HDF5 has no type.
inline constexpr const char* kDtypeAttribute = "dtype";

/// Whether `dtype` is stored as unsigned integers, with its name in kDtypeAttribute.
bool is_tagged(DType dtype);
/// The type that holds `dtype`, as h5py makes it.
Id make_type(const Session& session, DType dtype, H5T_order_t order = H5T_ORDER_LE);

}  // namespace shardwright::hdf5
