#pragma once

#include "launch/command/commands.h"
#include "launch/command/text.h"
#include "shard/catalog.h"

namespace shardwright::command {

/// What `convert` would do on some ranks, worked out on one.
struct PlannedConversion {
  /// The most that a rank would take, in bytes.
  std::int64_t memory() const { return held + buffers + index; }
  std::string text() const;
  Json json() const;

  /// What would be written.
  Catalog catalog;
  std::vector<std::string> warnings;
  std::string format;
  int ranks = 0;
  std::int64_t files = 0;
  std::int64_t bytes_written = 0;
  std::int64_t bytes_needed = 0;

  /// Measured: the program, the catalogs, and the largest file's layout, which every rank holds.
  std::int64_t held = 0;
  /// Estimated: the engine's buffers, its threads, and MPI.
  std::int64_t buffers = 0;
  /// Estimated: what rank 0 gathers for the index.
  std::int64_t index = 0;
};

/// Lays out every file with the format's real writer. Reads no payload, and writes nothing.
PlannedConversion plan_conversion(const Arguments& arguments, const Policy& policy, int ranks);

}  // namespace shardwright::command
