#include "runtime/engine/job.h"

#include <shardwright/checkpoint.h>

#include "shard/binary.h"

namespace shardwright {

Job::Job(Communicator& group, Stores stores, const JobOptions& options)
    : group_(group), stores_(stores), mode_(options.read) {
  const int share = group.topology().threads;
  group.together("starting", [&] {
    engine_ = std::make_unique<Engine>(
        stores, EngineOptions{options.memory, options.threads > 0 ? options.threads : share,
                              options.verify, [&group] { group.pulse(); }});
  });
}

std::string finish_reading(Engine& engine, RankCost known, bool shares_all_sums) {
  const std::string all_sums = shares_all_sums ? engine.ledger().encode() : std::string();
  RankCost cost = engine.finish();
  cost.seconds = known.seconds;
  cost.bytes_sent = known.bytes_sent;
  cost.bytes_received = known.bytes_received;
  BinaryWriter out;
  out.fixed(cost);
  out.text(shares_all_sums ? all_sums : engine.ledger().encode());
  return out.take();
}

std::vector<RankCost> total_costs(const std::vector<std::string>& finished) {
  Ledger ledger;
  return total_costs(finished, ledger);
}

std::vector<RankCost> total_costs(const std::vector<std::string>& finished, Ledger& ledger) {
  std::vector<RankCost> costs;
  for (const std::string& message : finished) {
    BinaryReader in(message);
    const auto rank = static_cast<int>(costs.size());
    costs.push_back(in.fixed<RankCost>());
    ledger.merge(in.text(), rank);
  }
  ledger.settle();
  const std::vector<std::int64_t> left = ledger.unsettled_bytes(static_cast<int>(costs.size()));
  for (std::size_t rank = 0; rank < costs.size(); ++rank)
    costs[rank].bytes_unverified += left[rank];
  return costs;
}

std::vector<RankCost> join_costs(Communicator& group, Engine& engine, RankCost known) {
  const std::string encoded = group.round(
      "reading", [&] { return finish_reading(engine, known); },
      [](std::vector<std::string>& finished) {
        BinaryWriter out;
        for (const RankCost& cost : total_costs(finished)) out.fixed(cost);
        return out.take();
      });
  std::vector<RankCost> costs;
  for (BinaryReader in(encoded); !in.done();) costs.push_back(in.fixed<RankCost>());
  return costs;
}

}  // namespace shardwright
