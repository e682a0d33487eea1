#include "runtime/save/write_job.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "runtime/engine/output.h"
#include "shard/binary.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

// Returns the id of the write.
std::uint64_t agree_on_destination(Communicator& group, const std::string& path,
                                   std::string_view format) {
  return std::stoull(group.round(
      "starting to write",
      [&] { return fmt::format("{} as {}", printable(path), printable(format)); },
      [](std::vector<std::string>& destinations) {
        for (std::size_t rank = 1; rank < destinations.size(); ++rank) {
          if (destinations[rank] == destinations[0]) continue;
          fail<UsageError>(
              "all ranks write one checkpoint, but rank 0 names {} and rank {} names {}",
              destinations[0], rank, destinations[rank]);
        }
        std::random_device random;
        return std::to_string(std::uint64_t{random()} << 32 | random());
      }));
}

// One rank's part in filling the files of a writer.
class RankWriter {
 public:
  RankWriter(FileSystem& files, Engine& engine, const WriteRequest& request, const Writer& writer,
             const Communicator& group, Holders holders)
      : files_(files),
        engine_(engine),
        request_(request),
        writer_(writer),
        rank_(group.rank()),
        ranks_(group.size()),
        holders_(holders) {}

  /// Returns the payload size and receipt of each file made.
  std::string create_files() {
    BinaryWriter made;
    for (std::size_t index = rank_; index < writer_.file_count(); index += ranks_) {
      const FileLayout layout = writer_.file(index);
      made.integer(payload_size(layout));
      made.text(layout.receipt);
      if (layout.size == 0) continue;
      files_.make_directories(parent_directory(layout.path));  // The disk may be this host's own.
      const auto file = files_.create(layout.path, layout.size);
      for (const Literal& literal : layout.literals)
        file->write(literal.offset, bytes_of(literal.bytes));
      // A rank syncs the files that it fills, so one more sync here only if it might not.
      file->finish(request_.sync && holders_ == Holders::any_rank && ranks_ > 1);
    }
    return made.take();
  }

  void fill_files(const std::vector<std::int64_t>& sizes) {
    const std::int64_t total = std::accumulate(sizes.begin(), sizes.end(), std::int64_t{0});
    const auto bound = [&](int rank) {
      return total / ranks_ * rank + total % ranks_ * rank / ranks_;
    };
    std::int64_t begin = bound(rank_);
    std::int64_t end = bound(rank_ + 1);
    for (std::size_t index = 0; index < sizes.size(); ++index) {
      if (holders_ == Holders::any_rank) {
        if (ranks_ == 1 || (begin < sizes[index] && end > 0)) fill(index, begin, end);
        begin -= sizes[index];
        end -= sizes[index];
      } else if (!writer_.is_sharded() || static_cast<int>(index) == rank_) {
        fill(index, 0, sizes[index]);
      }
    }
  }

 private:
  void fill(std::size_t index, std::int64_t begin, std::int64_t end) {
    const FileLayout layout = writer_.file(index);
    if (layout.size == 0) return;
    const auto file = files_.reopen(layout.path);
    if (holders_ == Holders::any_rank || writer_.is_sharded() || ranks_ == 1) {
      write_share(engine_, layout, begin, end, *file, request_.sync);
    } else {
      const auto own_boxes = [&](const Entry& entry) {
        return request_.shardings.at(&entry).boxes(entry.shape, rank_);
      };
      write_boxes(engine_, layout, own_boxes, *file);
    }
    file->finish(request_.sync);
  }

  FileSystem& files_;
  Engine& engine_;
  const WriteRequest& request_;
  const Writer& writer_;
  int rank_;
  int ranks_;
  Holders holders_;
};

void write_and_commit(FileSystem& files, Engine& engine, const WriteRequest& request,
                      Writer& writer, Communicator& group, Holders holders, SaveReport& report) {
  RankWriter own(files, engine, request, writer, group, holders);
  std::vector<std::string> receipts;
  const std::string encoded_sizes = group.round(
      "creating the files", [&] { return own.create_files(); },
      [&](std::vector<std::string>& messages) {
        std::vector<BinaryReader> made(messages.begin(), messages.end());
        BinaryWriter sizes;
        for (std::size_t index = 0; index < writer.file_count(); ++index) {
          sizes.integer(made[index % made.size()].integer());
          receipts.emplace_back(made[index % made.size()].text());
        }
        return sizes.take();
      });
  std::vector<std::int64_t> sizes;
  for (BinaryReader in(encoded_sizes); !in.done();) {
    report.bytes_written += sizes.emplace_back(in.integer());
    report.files += sizes.back() > 0 ? 1 : 0;
  }

  const std::string encoded_total = group.round(
      "writing",
      [&] {
        own.fill_files(sizes);
        return finish_reading(engine);
      },
      [&](std::vector<std::string>& finished) {
        RankCost total;
        for (const RankCost& cost : total_costs(finished)) {
          total.bytes_read += cost.bytes_read;
          total.bytes_unverified += cost.bytes_unverified;
        }
        writer.commit(files, receipts);
        BinaryWriter out;
        out.fixed(total);
        return out.take();
      });
  const auto total = BinaryReader(encoded_total).fixed<RankCost>();
  report.bytes_read = total.bytes_read;
  report.bytes_unverified = total.bytes_unverified;
}

}  // namespace

SaveReport write_checkpoint(FileSystem& files, Engine& engine, WriteRequest& request,
                            const SaveOptions& options, Holders holders) {
  Communicator& group = options.group.communicator();
  SaveReport report;
  request.overwrite = options.overwrite;
  request.sync = options.sync;
  report.format = chosen_format(options.format, request.path);
  request.id = agree_on_destination(group, request.path, report.format);
  std::unique_ptr<Writer> writer;
  try {
    group.round(
        "preparing the destination",
        [&] {
          for (const NamedEntry& tensor : stored_tensors(request.catalog.root)) {
            engine.set_name(*tensor.entry, tensor.name);
            ++report.tensors;
          }
          writer = make_writer(options.format, request);
          return std::string();
        },
        [&](std::vector<std::string>&) {
          writer->prepare(files);
          return std::string();
        });
    write_and_commit(files, engine, request, *writer, group, holders, report);
  } catch (...) {
    if (writer && group.rank() == 0) writer->abandon(files);
    throw;
  }
  return report;
}

int Balancer::pick(std::span<const int> candidates, std::int64_t bytes) {
  const int least = *std::min_element(candidates.begin(), candidates.end(),
                                      [&](int a, int b) { return loads_[a] < loads_[b]; });
  loads_[least] += bytes;
  return least;
}

}  // namespace shardwright
