#include <shardwright/audit.h>

#include <set>
#include <unordered_set>

#include "formats/store/paths.h"
#include "runtime/engine/job.h"
#include "runtime/engine/slot_share.h"
#include "runtime/jobs/open/open_folder.h"
#include "runtime/jobs/save/flight.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

// Of the kinds that stop a read, such as a cut file. Wrong sums are all listed.
constexpr std::size_t kMostProblems = 20;

// Lists what must be read for every stored byte and checksum to be seen once.
class Inventory {
 public:
  Inventory(Engine& engine, std::vector<std::string>& problems)
      : engine_(engine), problems_(problems) {}

  void add(const NamedEntry& tensor) {
    if (!entries_.insert(tensor.entry.get()).second) return;
    if (const std::string defect = tensor.entry->defect(); !defect.empty()) {
      problems_.push_back(fmt::format("tensor {}: {}", quote(tensor.name), defect));
      return;
    }
    engine_.set_name(*tensor.entry, tensor.name);
    for (Box& box : tensor.entry->stored_boxes()) {
      std::vector<Piece> pieces;
      collect_pieces(*tensor.entry, tensor.name, box, {nullptr, Strides(box.shape.size(), 0)},
                     pieces);
      if (pieces.size() == 1 && pieces[0].source.checksum.kind == Checksum::Kind::whole &&
          !pieces[0].source.frame) {
        add_storage(pieces[0].source, tensor.name);
      } else {
        slots.push_back({tensor.entry, std::move(box)});
      }
    }
  }

  std::vector<Slot> slots;

 private:
  // Views may repeat a storage's bytes or leave some out, and its checksum is of them all.
  void add_storage(const Source& source, const std::string& name) {
    const Checksum& checksum = source.checksum;
    if (!storages_.emplace(source.file.get(), checksum.begin).second) return;
    const Shape size{checksum.end - checksum.begin};
    slots.push_back(
        {make_entry(DType::uint8, size, {source, checksum.begin, {1}}), Box::whole(size)});
    engine_.set_name(*slots.back().entry, name);
  }

  Engine& engine_;
  std::vector<std::string>& problems_;
  std::unordered_set<const Entry*> entries_;
  std::set<std::pair<const SourceFile*, std::int64_t>> storages_;
};

// Damage is what the job is looking for; anything else is its own failure.
bool passes(const std::function<void()>& check, std::vector<std::string>& problems) {
  try {
    check();
    return true;
  } catch (const FormatError& error) {
    problems.emplace_back(error.what());
  } catch (const IoError& error) {
    problems.emplace_back(error.what());
  }
  return false;
}

std::string read_share(Engine& engine, const std::vector<Slot>& slots, SlotShare& share) {
  const auto element = [&](std::size_t slot) { return size_of(slots[slot].entry->dtype); };
  const auto next = [&]() -> std::optional<Extent> {
    const auto stretch =
        share.next([&](std::size_t slot) { return engine.extent_size() / element(slot); });
    if (!stretch) return std::nullopt;
    Extent extent{{}, [](std::span<const std::byte>) {}};
    slots[stretch->slot].append_range(stretch->begin * element(stretch->slot),
                                      stretch->end * element(stretch->slot), extent.slots);
    return extent;
  };
  // After a fault the stream goes on from the next stretch.
  std::set<std::string> distinct;
  for (std::vector<std::string> found;
       distinct.size() < kMostProblems && !passes([&] { engine.stream(next); }, found);) {
    distinct.insert(found.back());
    found.clear();
  }
  BinaryWriter out;
  out.text(finish_reading(engine));
  for (const std::string& problem : distinct) out.text(problem);
  for (const std::string& fault : engine.ledger().faults()) out.text(fault);
  return out.take();
}

// Returns the bytes read, those unverified, and then the problems.
std::string join_findings(std::vector<std::string>& of_ranks) {
  std::vector<std::string> finished;
  std::set<std::string> problems;
  for (const std::string& encoded : of_ranks) {
    BinaryReader in(encoded);
    finished.emplace_back(in.text());
    while (!in.done()) problems.emplace(in.text());
  }
  Ledger ledger;
  ledger.list_faults();
  RankCost total;
  for (const RankCost& cost : total_costs(finished, ledger)) {
    total.bytes_read += cost.bytes_read;
    total.bytes_unverified += cost.bytes_unverified;
  }
  for (std::string& fault : ledger.faults()) problems.insert(std::move(fault));
  BinaryWriter out;
  out.integer(total.bytes_read);
  out.integer(total.bytes_unverified);
  for (const std::string& problem : problems) out.text(problem);
  return out.take();
}

void check_payload(Communicator& group, Engine& engine, const std::vector<Catalog>& catalogs,
                   VerifyReport& report) {
  Inventory inventory(engine, report.problems);
  std::optional<SlotShare> share;
  group.together("checking the structure", [&] {
    for (const Catalog& catalog : catalogs) {
      for (const NamedEntry& tensor : stored_tensors(catalog.root)) {
        inventory.add(tensor);
        // A file in a format that is not read is listed as one tensor of its bytes.
        if (!catalog.format.empty()) ++report.tensors;
      }
    }
    share.emplace(inventory.slots, group);
  });
  engine.ledger().list_faults();
  const ProgressBoard::Meter meter(group.progress(), "verifying", share->total(),
                                   [&] { return engine.bytes_streamed(); });
  const std::string found = group.round(
      "verifying", [&] { return read_share(engine, inventory.slots, *share); }, join_findings);
  BinaryReader in(found);
  report.bytes_read = in.integer();
  report.bytes_unverified = in.integer();
  while (!in.done()) report.problems.emplace_back(in.text());
}

}  // namespace

VerifyReport verify(const std::string& path, const VerifyOptions& options) {
  Flight::finish_saves_to(options.group, path);
  const Stopwatch stopwatch;
  Communicator& group = options.group.communicator();
  Job job(group, {}, {options.memory, options.threads});
  Store& files = job.stores().at(path);
  group.round(
      "opening the checkpoint", [&] { return path; },
      [](std::vector<std::string>& paths) {
        if (all_alike(paths)) return std::string();
        fail<UsageError>("verifying needs the same path on every rank");
      });

  VerifyReport report;

  OpenedFolder folder;
  try {
    folder = open_folder_together(job, path, "");
    report.format = folder.catalog.format;
  } catch (const FormatError& error) {
    report.problems.emplace_back(error.what());
  } catch (const IoError& error) {
    if (!group.any("opening the checkpoint", files.kind(expand_path(path)) == PathKind::directory))
      throw;
    report.problems.emplace_back(error.what());
  }
  if (report.problems.empty()) {
    std::vector<Catalog> catalogs;
    catalogs.push_back(std::move(folder.catalog));
    for (const Companion& one : folder.companions) {
      passes([&] { catalogs.push_back(open_companion_together(job, one)); }, report.problems);
    }
    passes([&] { check_payload(group, job.engine(), catalogs, report); }, report.problems);
  }
  report.seconds = stopwatch.seconds();
  return report;
}

}  // namespace shardwright
