#include "runtime/jobs/verify/verify.h"

#include <set>
#include <unordered_set>

#include "formats/registry/steps/open_step.h"
#include "formats/store/paths.h"
#include "runtime/engine/job.h"
#include "runtime/engine/local/slot_share.h"
#include "runtime/jobs/open/open_folder.h"
#include "runtime/jobs/save/background_save.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

// The most problems of the kind that stops a read, such as a cut file. Wrong sums are all listed.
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

// What some ranks have read, and the problems that they met.
using Findings = std::pair<ReadAccount, std::set<std::string>>;

Findings read_share(Job& job, const std::vector<Slot>& slots, SlotShare share) {
  const BatchSource next = [&, share](std::int64_t most) mutable -> std::optional<Batch> {
    const auto stretch = share.next(most);
    return stretch ? std::optional(Batch{stretch->of(slots[stretch->slot])}) : std::nullopt;
  };
  std::set<std::string> problems;
  // After a fault, a rank that reads on its own goes on from the next batch.
  const auto read_all = [&](const Job::Stream& stream) {
    if (job.is_in_lockstep()) return stream(next);
    for (std::vector<std::string> found;
         problems.size() < kMostProblems && !passes([&] { stream(next); }, found);) {
      problems.insert(found.back());
      found.clear();
    }
  };
  std::vector<std::string> on_all_ranks;
  passes(
      [&] { job.with_streams([&](const auto& preview) { preview(BatchSource(next)); }, read_all); },
      on_all_ranks);
  problems.insert(on_all_ranks.begin(), on_all_ranks.end());
  ReadAccount account = job.finish_reading();
  problems.merge(job.engine().ledger().faults());
  return {std::move(account), std::move(problems)};
}

void check_payload(Job& job, const std::vector<Catalog>& catalogs, VerifyReport& report) {
  Communicator& group = job.group();
  Engine& engine = job.engine();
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
    share.emplace(inventory.slots, group.rank(), group.size());
  });
  engine.ledger().list_faults();
  const ProgressBoard::Meter meter(group.progress(), "verifying", share->total(),
                                   [&] { return engine.bytes_streamed(); });
  const auto merge = [](Findings& all, Findings&& later) {
    ReadAccount::merge(all.first, std::move(later.first));
    all.second.merge(later.second);
  };
  const auto [total, problems] = group.reduce(
      "verifying", [&] { return read_share(job, inventory.slots, *share); }, merge,
      [](Findings&& all) {
        all.first.settle(&all.second);
        all.first.count_unverified();
        return std::pair(all.first.total, std::move(all.second));
      });
  report.bytes_read = total.bytes_read;
  report.bytes_unverified = total.bytes_unverified;
  report.problems.insert(report.problems.end(), problems.begin(), problems.end());
}

}  // namespace

VerifyReport verify_checkpoint(Stores stores, const std::string& path,
                               const VerifyOptions& options) {
  BackgroundSave::finish_saves_to(options.group, path);
  const Stopwatch stopwatch;
  Communicator& group = options.group.communicator();
  Job job(group, stores, {.memory = options.memory, .threads = options.threads, .paths = {path}});
  Store& files = job.stores().files();
  if (!group.agree("opening the checkpoint", [&] { return path; }))
    fail<UsageError>("verifying needs the same path on every rank");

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
    const bool has_others = std::ranges::any_of(folder.companions, [](const Companion& one) {
      return one.kind == Companion::Kind::checkpoint && !one.is_optional;
    });
    if (const std::string gap = find_gap_in(folder.catalog, has_others); !gap.empty()) {
      report.problems.push_back(
          fmt::format("{}: is no whole step of {}: {}", printable(path), folder.catalog.tool, gap));
    }
    std::vector<Catalog> catalogs;
    catalogs.push_back(std::move(folder.catalog));
    for (const Companion& one : folder.companions) {
      passes([&] { catalogs.push_back(open_companion_together(job, one)); }, report.problems);
    }
    passes([&] { check_payload(job, catalogs, report); }, report.problems);
  }
  report.seconds = stopwatch.seconds();
  return report;
}

VerifyReport verify(const std::string& path, const VerifyOptions& options) {
  return verify_checkpoint({}, path, options);
}

}  // namespace shardwright
