#include "runtime/group/cores.h"

#include <sched.h>
#include <sys/utsname.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "shard/binary.h"

namespace shardwright {
namespace {

// More only contend for the memory bus.
constexpr int kMostThreads = 16;

}  // namespace

std::string describe_cores() {
  BinaryWriter out;
  utsname host{};
  uname(&host);
  out.text(host.nodename);
  cpu_set_t cores{};
  sched_getaffinity(0, sizeof cores, &cores);
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &cores)) out.number(core);
  }
  return out.take();
}

std::vector<int> share_cores(const std::vector<std::string>& descriptions) {
  std::map<std::pair<std::string_view, std::uint64_t>, int> users;
  for (const std::string& description : descriptions) {
    BinaryReader in(description);
    for (const std::string_view host = in.text(); !in.done();) ++users[{host, in.number()}];
  }
  std::vector<int> threads;
  for (const std::string& description : descriptions) {
    BinaryReader in(description);
    double share = 0;
    for (const std::string_view host = in.text(); !in.done();) {
      share += 1.0 / users[{host, in.number()}];
    }
    threads.push_back(std::clamp(static_cast<int>(std::lround(share)), 1, kMostThreads));
  }
  return threads;
}

}  // namespace shardwright
