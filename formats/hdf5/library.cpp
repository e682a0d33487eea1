#include "formats/hdf5/library.h"

#include <pthread.h>

#include <array>
#include <chrono>
#include <cstdlib>

#include "formats/hdf5/file_driver.h"
#include "shard/dtype_traits.h"
#include "shard/fail.h"

namespace shardwright::hdf5 {
namespace {

std::timed_mutex library_mutex;
thread_local bool is_held_for_fork = false;
bool is_abandoned = false;

// A forked child would find the library locked and half changed by a thread that it does not have,
// so a fork waits its turn. Not for ever: the holder may need a lock of the forking thread.
void hold_for_fork() {
  const auto deadline = std::chrono::system_clock::now() + std::chrono::seconds(30);
  is_held_for_fork = !is_abandoned && library_mutex.try_lock_until(deadline);
}
void release_after_fork() {
  if (is_held_for_fork) library_mutex.unlock();
}
void release_in_child() {
  is_abandoned = !is_held_for_fork;
  release_after_fork();
}

std::timed_mutex& usable_mutex(const std::string& path) {
  [[maybe_unused]] static const int registered =
      pthread_atfork(hold_for_fork, release_after_fork, release_in_child);
  if (is_abandoned) {
    fail<UsageError>("{}: this process was forked while another thread was inside HDF5",
                     printable(path));
  }
  return library_mutex;
}

// HDF5 leaks when it meets a corrupt file, and its exit handler then prints a complaint unless
// printing is off. This handler is registered later, so it runs first.
void silence_at_exit() {
  [[maybe_unused]] static const int registered =
      std::atexit([] { H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr); });
}

// HDF5 has no code for this, only wording. These are the parts that later releases have revised.
bool is_unknown_version(std::string_view cause) {
  return cause.starts_with("bad version number for") &&
         (cause.find("layout") != cause.npos || cause.find("datatype") != cause.npos);
}

Id make_half(const Session& session, std::size_t exponent_bits) {
  Id type = session.own(H5Tcopy(H5T_IEEE_F32LE));
  const std::size_t mantissa_bits = 15 - exponent_bits;
  session.check(H5Tset_fields(type, 15, mantissa_bits, exponent_bits, 0, mantissa_bits));
  session.check(H5Tset_size(type, 2));
  session.check(H5Tset_ebias(type, (std::size_t{1} << (exponent_bits - 1)) - 1));
  return type;
}

Id make_real(const Session& session, DType dtype) {
  const auto copy = [&](hid_t type) { return session.own(H5Tcopy(type)); };
  switch (dtype) {
    case DType::float16:
      return make_half(session, 5);
    case DType::bfloat16:
      return make_half(session, 8);
    case DType::float32:
      return copy(H5T_IEEE_F32LE);
    case DType::float64:
      return copy(H5T_IEEE_F64LE);
    case DType::int8:
      return copy(H5T_STD_I8LE);
    case DType::int16:
      return copy(H5T_STD_I16LE);
    case DType::int32:
      return copy(H5T_STD_I32LE);
    case DType::int64:
      return copy(H5T_STD_I64LE);
    case DType::uint32:
      return copy(H5T_STD_U32LE);
    case DType::uint64:
      return copy(H5T_STD_U64LE);
    default:
      return copy(size_of(dtype) == 1 ? H5T_STD_U8LE : H5T_STD_U16LE);
  }
}

}  // namespace

Session::Session(std::string path, Purpose purpose)
    : lock_(usable_mutex(path)), path_(std::move(path)), purpose_(purpose) {
  // A printer that the host set through HDF5's first interface cannot be put back, so it stays.
  unsigned restorable = 0;
  silenced_ = H5Eauto_is_v2(H5E_DEFAULT, &restorable) >= 0 && restorable != 0 &&
              H5Eget_auto2(H5E_DEFAULT, &host_printer_, &host_printer_data_) >= 0 &&
              H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr) >= 0;
}

Session::~Session() {
  H5Eclear2(H5E_DEFAULT);
  if (silenced_) H5Eset_auto2(H5E_DEFAULT, host_printer_, host_printer_data_);
}

Id Session::file_access() const {
  Id access = own(H5Pcreate(H5P_FILE_ACCESS));
#if H5_VERSION_GE(1, 12, 1) || (H5_VERS_MINOR == 10 && H5_VERS_RELEASE >= 7)
  check(H5Pset_file_locking(access, false, true));
#endif
  return access;
}

void Session::require_mere_absence() const {
  const auto note_other_layer = [](unsigned, const H5E_error2_t* error, void* found) -> herr_t {
#if H5_VERSION_GE(1, 12, 0)
    if (error->maj_num == H5E_VOL) return 0;  // That layer only passes every call on.
#endif
    if (error->maj_num != H5E_DATASET) *static_cast<bool*>(found) = true;
    return 0;
  };
  bool is_damaged = false;
  H5Ewalk2(H5E_DEFAULT, H5E_WALK_UPWARD, note_other_layer, &is_damaged);
  if (is_damaged || cause_) throw_last_error();
}

void Session::throw_last_error() const {
  std::string cause;
  const auto keep_innermost = [](unsigned depth, const H5E_error2_t* error, void* text) -> herr_t {
    if (depth == 0 && error->desc != nullptr) *static_cast<std::string*>(text) = error->desc;
    return 0;
  };
  H5Ewalk2(H5E_DEFAULT, H5E_WALK_UPWARD, keep_innermost, &cause);
  silence_at_exit();
  if (cause_) std::rethrow_exception(cause_);
  if (purpose_ == Purpose::write) {
    fail<IoError>("{}: HDF5 cannot build the file: {}", printable(path_), printable(cause));
  }
  if (has_checksums_ && is_unknown_version(cause)) {
    fail<FormatError>(
        "{}: this HDF5 file has a newer format than HDF5 {}.{} can read ({}), as HDF5 2.0 writes "
        "with libver=\"latest\". Use a Shardwright with a newer HDF5, as the wheel is; or rewrite "
        "it "
        "with `h5repack --low=0 --high=2`, or with h5py's libver=(\"earliest\", \"v110\")",
        printable(path_), H5_VERS_MAJOR, H5_VERS_MINOR, printable(cause));
  }
  // Without checksums, damage cannot be told from a newer type, such as HDF5 2's complex numbers.
  fail<FormatError>("{}: truncated or corrupt HDF5 file: {}{}", printable(path_), printable(cause),
                    H5_VERS_MAJOR < 2 && is_unknown_version(cause)
                        ? "; or else it needs HDF5 2, which the wheels have"
                        : "");
}

OpenFile::OpenFile(const File& source)
    : session(source.path(), Session::Purpose::read),
      driver(std::make_unique<FileDriver>(session, source)),
      link_access(session.own(H5Pcreate(H5P_DATASET_ACCESS))) {
  const auto refuse = [](const char*, const char*, const char*, const char*, unsigned*, hid_t,
                         void*) -> herr_t { return -1; };
  session.check(H5Pset_elink_cb(link_access, refuse, nullptr));
  file = driver->open();
  H5F_info2_t info;
  session.check(H5Fget_info2(file, &info));
  if (info.super.version >= 2) session.note_checksums();
}

OpenFile::~OpenFile() = default;

bool is_tagged(DType dtype) {
  if (is_complex(dtype)) return false;
  return dtype >= DType::float8_e4m3fn;
}

Id make_type(const Session& session, DType dtype, H5T_order_t order) {
  if (dtype == DType::boolean) {
    Id type = session.own(H5Tenum_create(H5T_STD_I8LE));
    constexpr std::array<std::int8_t, 2> kValues{0, 1};
    session.check(H5Tenum_insert(type, "FALSE", &kValues[0]));
    session.check(H5Tenum_insert(type, "TRUE", &kValues[1]));
    return type;
  }
  Id real = make_real(session, component_of(dtype));
  session.check(H5Tset_order(real, order));
  if (!is_complex(dtype)) return real;
  Id type = session.own(H5Tcreate(H5T_COMPOUND, size_of(dtype)));
  session.check(H5Tinsert(type, "r", 0, real));
  session.check(H5Tinsert(type, "i", size_of(dtype) / 2, real));
  return type;
}

}  // namespace shardwright::hdf5
