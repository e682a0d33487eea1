// A library to preload. It brings a process to grief at an exact point of its writing.
//
//   DYING_AFTER   the bytes that pwrite() lets through first
//   DYING_OF      a signal's number; "space", for a full disk; or "sync", for a failing one
//   DYING_PAUSE   if set, the write that passes half of those bytes takes so many seconds
//   DYING_RANK    the rank of Open MPI that this is for. The default is 0
//   DYING_HIDES_CTIME   if set, fstat() gives none, as if a file that was changed had been misread
//
// Each fsync() is reported on the standard error.
#include <dlfcn.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace {

std::string_view setting(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

std::atomic<long long> written = 0;
std::atomic<bool> has_signalled = false;

long long number(const char* name) { return std::strtoll(setting(name, "0").data(), nullptr, 10); }

bool is_due() {
  return number("DYING_AFTER") > 0 && written > number("DYING_AFTER") &&
         setting("OMPI_COMM_WORLD_RANK", "0") == setting("DYING_RANK", "0");
}

}  // namespace

extern "C" ssize_t pwrite(int descriptor, const void* bytes, size_t size, off_t offset) {
  const long long before = written.fetch_add(static_cast<long long>(size));
  if (const long long half = number("DYING_AFTER") / 2; before < half && written >= half)
    sleep(number("DYING_PAUSE"));
  if (const std::string_view cause = setting("DYING_OF", ""); is_due() && cause != "sync") {
    if (cause == "space") return errno = ENOSPC, -1;
    if (!has_signalled.exchange(true)) kill(getpid(), static_cast<int>(number("DYING_OF")));
  }
  const auto next = reinterpret_cast<decltype(&pwrite)>(dlsym(RTLD_NEXT, "pwrite"));
  return next(descriptor, bytes, size, offset);
}

extern "C" int fstat(int descriptor, struct stat* status) noexcept {
  const auto next = reinterpret_cast<decltype(&fstat)>(dlsym(RTLD_NEXT, "fstat"));
  const int result = next(descriptor, status);
  if (number("DYING_HIDES_CTIME") != 0) status->st_ctim = {};
  return result;
}

extern "C" int fsync(int descriptor) {
  std::fputs("fsync\n", stderr);
  if (is_due() && setting("DYING_OF", "") == "sync") return errno = EIO, -1;
  return reinterpret_cast<decltype(&fsync)>(dlsym(RTLD_NEXT, "fsync"))(descriptor);
}
