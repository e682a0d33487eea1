// simulate_ranks RANKS PATH [interleaved]
//
// Prints, as JSON, what the busiest rank sends and receives in a simulated save and load.
#include <fmt/format.h>

#include <cstdio>
#include <string>

#include "tests/simulation/regular_job.h"

int main(int argc, char** argv) try {
  if (argc < 3) throw std::invalid_argument("expected a number of ranks and a path");
  const auto [save, load, shared] =
      shardwright::test::simulate_regular_job(std::stoi(argv[1]), argv[2], argc > 3);
  const auto json = [](const shardwright::test::Traffic& counts) {
    return fmt::format(R"({{"messages": {}, "bytes": {}, "peers": {}}})", counts.messages,
                       counts.bytes, counts.peers);
  };
  fmt::print("{{\"save\": {}, \"load\": {}, \"shared load\": {}}}\n", json(save), json(load),
             json(shared));
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "simulate_ranks: %s\n", error.what());
  return 2;
}
