#include "formats/common/publish/write_lock.h"

#include <algorithm>
#include <ctime>
#include <thread>

#include "shard/binary.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

// Locks may not reach across hosts. This is well past any write's deadline, and past clock skew.
constexpr std::int64_t kLongestIdleSeconds = 3600;

}  // namespace

// The file names the mount, and is written first because SMB lets nobody write a locked file.
// Another write may remove it before it is locked. The empty one that is made then serves as well.
void WriteLock::take(Store& files) {
  is_own_ = true;
  const auto file = files.create(path_, 0);
  file->write(0, bytes_of(files.mount_of(parent_directory(path_)).id));
  file->finish(false);
  lock_ = wait_for_lock(files, path_);
}

bool WriteLock::take_over(Store& files, bool has_other_files,
                          const std::function<std::int64_t()>& last_change) {
  // A write that has made no other file may be about to make its lock again.
  if (files.kind(path_) == PathKind::missing) return has_other_files;
  const auto is_long_idle = [&] {
    const std::int64_t latest = std::max(files.examine(path_).modified, last_change());
    return std::time(nullptr) - latest > kLongestIdleSeconds;
  };
  const bool reaches = reaches_its_write(files);
  if (!reaches && !is_long_idle()) return false;
  lock_ = files.lock(path_);
  if (lock_.state == Lock::State::unsupported) return !reaches || is_long_idle();
  return lock_.state == Lock::State::taken;
}

bool WriteLock::reaches_its_write(Store& files) const {
  const auto file = files.open(path_);
  if (file->is_local()) return true;
  const std::string here = files.mount_of(parent_directory(path_)).id;
  return file->size() == std::ssize(here) && file->read_string(0, file->size()) == here;
}

void WriteLock::remove(Store& files) {
  // NFS and FUSE keep a removed file under another name while it is open, so a write closes its own
  // first. Another's must stay locked until it is gone, or a write that is starting could get it.
  if (is_own_) give_up();
  files.remove(path_);
  give_up();
}

void WriteLock::give_up() noexcept {
  lock_ = {};
  is_own_ = false;
}

Lock wait_for_lock(Store& files, const std::string& path) {
  using namespace std::chrono_literals;
  const auto deadline = std::chrono::steady_clock::now() + 5min;
  while (std::chrono::steady_clock::now() < deadline) {
    if (Lock lock = files.lock(path); lock.state != Lock::State::busy) return lock;
    std::this_thread::sleep_for(5ms);
  }
  fail<IoError>("{}: another process keeps it locked", printable(path));
}

}  // namespace shardwright
