#include "formats/store/smb.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>

namespace shardwright {

// The client defers no close of a file that has had a lock request. This one changes nothing.
void forbid_deferred_close(int descriptor) {
  struct flock nothing {};
  nothing.l_type = F_UNLCK;
  nothing.l_len = 1;
  fcntl(descriptor, F_SETLK, &nothing);
}

// No reader has a handle with these flags, so the server is asked. It refuses the lease that this
// host has of the old file for the new one.
bool holds_replaced_file(const std::string& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_NONBLOCK | O_SYNC | O_CLOEXEC);
  if (descriptor < 0) return errno == EINVAL;
  forbid_deferred_close(descriptor);
  close(descriptor);
  return false;
}

}  // namespace shardwright
