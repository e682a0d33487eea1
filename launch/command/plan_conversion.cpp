#include "launch/command/plan_conversion.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "formats/registry/registry.h"
#include "launch/command/resident_memory.h"
#include "runtime/engine/local/engine.h"
#include "runtime/jobs/convert/convert.h"
#include "shard/computation.h"
#include "shard/geometry.h"
#include "shard/relay.h"

namespace shardwright::command {
namespace {

// Above what was measured: for each box in an index, and for a rank's threads and its MPI library.
constexpr std::int64_t kIndexBytesOfSlot = 2 << 10;
constexpr std::int64_t kBytesBesideBuffers = 32 << 20;

std::int64_t stored_bytes_of(const Slot& slot, const std::string& name) {
  std::vector<Piece> pieces;
  collect_pieces(*slot.entry, name, slot.box, {nullptr, Strides(slot.box.shape.size())}, pieces);
  std::int64_t bytes = 0;
  for (const Piece& piece : pieces) {
    for_each_stored(piece, [&](const Piece& stored) {
      if (stored.source.file) bytes += stored_bytes(stored);
    });
  }
  return bytes;
}

}  // namespace

PlannedConversion plan_conversion(const Arguments& arguments, const Policy& policy, int ranks) {
  ConvertOptions options = conversion_options(arguments, policy, Group());
  if (options.shards == 0) options.shards = ranks;
  ConversionJob conversion({}, {arguments.source}, "(the destination)", options);
  SaveReport head;
  WriteRequest request = conversion.rehearse(arguments.source, head);
  PlannedConversion planned;
  planned.warnings = std::move(head.warnings);
  planned.format = arguments.format;
  planned.ranks = ranks;

  Engine& engine = conversion.job().engine();
  for (const NamedEntry& tensor : stored_tensors(request.catalog.root))
    engine.set_name(*tensor.entry, tensor.name);
  const std::unique_ptr<Writer> writer = make_writer(arguments.format, request);
  for (std::size_t index = 0; index < writer->file_count(); ++index) {
    const FileLayout layout = writer->file(index);
    planned.files += layout.regions.empty() ? 0 : 1;
    for (const Region& region : layout.regions) {
      planned.bytes_written += region.size();
      planned.index += kIndexBytesOfSlot * std::ssize(region.slots);
      for (const Slot& slot : region.slots)
        planned.bytes_needed += stored_bytes_of(slot, std::string(engine.name_of(*slot.entry)));
    }
  }
  std::ranges::move(writer->warnings(), std::back_inserter(planned.warnings));
  planned.held = peak_resident_memory();
  planned.buffers = engine.options().memory + kBytesBesideBuffers;
  planned.catalog = std::move(request.catalog);
  return planned;
}

std::string PlannedConversion::text() const {
  return fmt::format("\nSimulated, on {}: {} of the source become {} of {} in {}\n",
                     count_of(ranks, "rank"), format_bytes(bytes_needed),
                     format_bytes(bytes_written), format, count_of(files, "file")) +
         format_table({{"program, catalog and layouts, as measured here", format_bytes(held)},
                       {"buffers, threads and MPI", format_bytes(buffers)},
                       {"the index, on rank 0", format_bytes(index)},
                       {"memory of a rank", format_bytes(memory())}},
                      "<>");
}

Json PlannedConversion::json() const {
  return {
      {"simulated", true},
      {"format", format},
      {"files", files},
      {"bytes_written", bytes_written},
      {"bytes_needed", bytes_needed},
      {"memory", {{"held", held}, {"buffers", buffers}, {"index", index}, {"total", memory()}}}};
}

}  // namespace shardwright::command
