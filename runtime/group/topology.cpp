#include "runtime/group/topology.h"

#include <sched.h>
#include <sys/utsname.h>

#include <algorithm>
#include <cmath>
#include <map>

namespace shardwright {
namespace {

// More only contend for the memory bus.
constexpr int kMostThreads = 16;

}  // namespace

std::string host_name() {
  utsname host{};
  uname(&host);
  return host.nodename;
}

HostCores own_host_cores() {
  HostCores own{host_name()};
  cpu_set_t cores{};
  sched_getaffinity(0, sizeof cores, &cores);
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &cores)) own.cores.push_back(core);
  }
  return own;
}

std::vector<Topology> find_topology(const std::vector<HostCores>& ranks) {
  std::map<std::pair<std::string_view, int>, int> users;
  std::map<std::string_view, int> ranks_on_host;
  std::vector<Topology> places;
  for (const auto& [host, cores] : ranks) {
    places.push_back({.local_rank = ranks_on_host[host]++});
    for (const int core : cores) ++users[{host, core}];
  }
  for (std::size_t rank = 0; rank < places.size(); ++rank) {
    double share = 0;
    for (const int core : ranks[rank].cores) share += 1.0 / users[{ranks[rank].host, core}];
    places[rank].hosts = static_cast<int>(ranks_on_host.size());
    places[rank].threads = std::clamp(static_cast<int>(std::lround(share)), 1, kMostThreads);
  }
  return places;
}

}  // namespace shardwright
