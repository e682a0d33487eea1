#include "runtime/group/topology.h"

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

std::string host_name() {
  utsname host{};
  uname(&host);
  return host.nodename;
}

std::string describe_place() {
  BinaryWriter out;
  out.text(host_name());
  cpu_set_t cores{};
  sched_getaffinity(0, sizeof cores, &cores);
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &cores)) out.number(core);
  }
  return out.take();
}

std::vector<Topology> find_topology(const std::vector<std::string>& descriptions) {
  std::map<std::pair<std::string_view, std::uint64_t>, int> users;
  std::map<std::string_view, int> ranks_on_host;
  std::vector<Topology> places;
  for (const std::string& description : descriptions) {
    BinaryReader in(description);
    const std::string_view host = in.text();
    places.push_back({.local_rank = ranks_on_host[host]++});
    while (!in.done()) ++users[{host, in.number()}];
  }
  for (std::size_t rank = 0; rank < places.size(); ++rank) {
    BinaryReader in(descriptions[rank]);
    double share = 0;
    for (const std::string_view host = in.text(); !in.done();) {
      share += 1.0 / users[{host, in.number()}];
    }
    places[rank].hosts = static_cast<int>(ranks_on_host.size());
    places[rank].threads = std::clamp(static_cast<int>(std::lround(share)), 1, kMostThreads);
  }
  return places;
}

}  // namespace shardwright
