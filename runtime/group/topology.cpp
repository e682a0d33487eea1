// The part of Communicator that finds out which ranks share a host, and fits the tree to that.
//
// The ranks of a host may have any numbers. They meet at the rank that their host's name falls to,
// so no rank hears of all others.
#include "runtime/group/topology.h"

#include <sched.h>
#include <sys/utsname.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "runtime/group/communicator.h"

namespace shardwright {
namespace {

// More only contend for the memory bus.
constexpr int kMostThreads = 16;

// The hosts, in the order of their lowest ranks.
struct HostList {
  /// A number of ranks, and how many hosts in a row have that many.
  std::vector<std::pair<int, int>> runs;
  /// Whether the ranks of every host are consecutive.
  bool are_consecutive = true;

  static void merge(HostList& all, const HostList& later) {
    all.are_consecutive = all.are_consecutive && later.are_consecutive;
    for (const auto& [ranks, hosts] : later.runs) {
      if (all.runs.empty() || all.runs.back().first != ranks) all.runs.emplace_back(ranks, 0);
      all.runs.back().second += hosts;
    }
  }
};

std::vector<int> own_cores() {
  std::vector<int> own;
  cpu_set_t cores{};
  sched_getaffinity(0, sizeof cores, &cores);
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &cores)) own.push_back(core);
  }
  return own;
}

}  // namespace

std::map<int, PlaceOnHost> share_host(const CoresByRank& host) {
  std::map<int, int> users;
  for (const auto& [rank, cores] : host) {
    for (const int core : cores) ++users[core];
  }
  const auto ranks = static_cast<int>(host.size());
  const bool are_consecutive = host.rbegin()->first - host.begin()->first + 1 == ranks;
  std::map<int, PlaceOnHost> places;
  int local_rank = 0;
  for (const auto& [rank, cores] : host) {
    double share = 0;
    for (const int core : cores) share += 1.0 / users[core];
    places[rank] = {local_rank++, std::clamp(static_cast<int>(std::lround(share)), 1, kMostThreads),
                    ranks, are_consecutive};
  }
  return places;
}

std::string host_name() {
  utsname host{};
  uname(&host);
  return host.nodename;
}

const Topology& Communicator::topology() {
  if (topology_) return *topology_;
  constexpr std::string_view kPhase = "starting";
  std::map<std::string, CoresByRank> own;
  together(kPhase, [&] { own[host()][rank()] = own_cores(); });
  PlaceOnHost place;
  const auto meet_host = [&] {
    const auto unite = [](CoresByRank& all, CoresByRank&& more) { all.merge(more); };
    std::map<int, PlaceOnHost> answers;
    for (const auto& [name, cores] : reduce_by_key(kPhase, std::move(own), unite))
      answers.merge(share_host(cores));
    place = send_to_peers(kPhase, std::move(answers), Way::relayed).begin()->second;
    return place.local_rank == 0 ? HostList{{{place.ranks, 1}}, place.are_consecutive} : HostList();
  };
  const HostList all = reduce(kPhase, meet_host, HostList::merge);

  std::vector<int> starts;
  int next = 0;
  for (const auto& [ranks, hosts] : all.runs) {
    for (int host = 0; host < hosts; ++host, next += ranks) starts.push_back(next);
  }
  // Subtrees must be ranges of ranks. So where the hosts' ranks are interleaved, the tree stays.
  if (all.are_consecutive && starts.size() > 1) {
    take_place(TreePlace::of(rank(), size(), setup_.fan_out, starts));
    is_tree_new_ = true;
  }
  return topology_.emplace(
      Topology{static_cast<int>(starts.size()), place.local_rank, place.threads});
}

}  // namespace shardwright
