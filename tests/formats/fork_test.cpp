#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <future>
#include <thread>

#include <gtest/gtest.h>

#include "formats/hdf5/skeleton.h"

namespace shardwright {
namespace {

TEST(Fork, AChildCanUseHdf5ThatAnotherThreadWasInside) {
  std::promise<void> inside;
  const std::jthread other([&] {
    const hdf5::Skeleton skeleton("parent", 0);
    inside.set_value();
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  });
  inside.get_future().wait();
  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    const hdf5::Skeleton skeleton("child", 0);
    // At _exit(), ThreadSanitizer would report the parent's thread as never joined.
    syscall(SYS_exit_group, 0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace shardwright
