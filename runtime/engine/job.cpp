#include "runtime/engine/job.h"

#include "runtime/group/cores.h"
#include "shard/binary.h"

namespace shardwright {

std::unique_ptr<Engine> start_engine(Communicator& group, FileSystem& files, std::int64_t memory,
                                     int threads, bool verify) {
  const std::string shares =
      group.round("starting", describe_cores, [](std::vector<std::string>& descriptions) {
        const std::vector<int> counts = share_cores(descriptions);
        return std::string(counts.begin(), counts.end());
      });
  std::unique_ptr<Engine> engine;
  group.together("starting", [&] {
    engine = std::make_unique<Engine>(
        files, EngineOptions{memory, threads > 0 ? threads : shares.at(group.rank()), verify,
                             [&group] { group.pulse(); }});
  });
  return engine;
}

std::string finish_reading(Engine& engine, double seconds) {
  RankCost cost = engine.finish();
  cost.seconds = seconds;
  BinaryWriter out;
  out.fixed(cost);
  out.text(engine.ledger().encode());
  return out.take();
}

std::vector<RankCost> total_costs(const std::vector<std::string>& finished) {
  std::vector<RankCost> costs;
  Ledger ledger;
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

}  // namespace shardwright
