#include "runtime/engine/exchange/needs.h"

#include <algorithm>

#include "shard/binary.h"
#include "shard/fail.h"

namespace shardwright {

std::string Needs::encode() const {
  BinaryWriter out;
  out.fixed(facts);
  for (const std::string& path : hidden) out.text(path);
  return out.take();
}

Needs Needs::decode(std::string_view encoded) {
  BinaryReader in(encoded);
  Needs needs{in.fixed<Facts>()};
  while (!in.done()) needs.hidden.emplace(in.text());
  return needs;
}

std::string Needs::combine(std::vector<std::string>& of_ranks) {
  Needs all = decode(of_ranks[0]);
  for (std::size_t rank = 1; rank < of_ranks.size(); ++rank) {
    Needs one = decode(of_ranks[rank]);
    if (one.facts.mode != all.facts.mode)
      fail<UsageError>("ranks 0 and {} ask for different read modes", rank);
    all.facts.has_held |= one.facts.has_held;
    all.facts.has_large_frame |= one.facts.has_large_frame;
    all.facts.has_gpu |= one.facts.has_gpu;
    all.facts.has_network_file |= one.facts.has_network_file;
    all.facts.stripe = std::min(all.facts.stripe, one.facts.stripe);
    all.facts.memory = std::min(all.facts.memory, one.facts.memory);
    all.hidden.merge(one.hidden);
  }
  return all.encode();
}

}  // namespace shardwright
