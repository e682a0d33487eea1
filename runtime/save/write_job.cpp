#include "runtime/save/write_job.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "formats/publication.h"
#include "runtime/engine/output.h"
#include "shard/binary.h"
#include "shard/fail.h"
#include "shard/geometry.h"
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
        if (const std::size_t rank = first_unlike(destinations); rank > 0) {
          fail<UsageError>(
              "all ranks write one checkpoint, but rank 0 names {} and rank {} names {}",
              destinations[0], rank, destinations[rank]);
        }
        return std::to_string(random_id());
      }));
}

// One rank's part in filling the files of a writer.
class RankWriter {
 public:
  RankWriter(FileSystem& files, Engine& engine, const WriteRequest& request, const Writer& writer,
             int rank, int ranks, Holders holders)
      : files_(files),
        engine_(engine),
        request_(request),
        writer_(writer),
        rank_(rank),
        ranks_(ranks),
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
      file->finish(false);  // fill_files() syncs it.
    }
    return made.take();
  }

  /// Returns the sums that this rank has only parts of, encoded.
  std::string fill_files(const std::vector<std::int64_t>& sizes) {
    const std::int64_t total = std::accumulate(sizes.begin(), sizes.end(), std::int64_t{0});
    std::int64_t begin = share_start(total, ranks_, rank_);
    std::int64_t end = share_start(total, ranks_, rank_ + 1);
    for (std::size_t index = 0; index < sizes.size(); ++index) {
      if (holders_ == Holders::any_rank) {
        if (static_cast<int>(index % ranks_) == rank_ || (begin < sizes[index] && end > 0))
          fill(index, begin, end);
        begin -= sizes[index];
        end -= sizes[index];
      } else if (!writer_.is_sharded() || static_cast<int>(index) == rank_) {
        fill(index, 0, sizes[index]);
      }
    }
    return partial_sums_.take();
  }

 private:
  void fill(std::size_t index, std::int64_t begin, std::int64_t end) {
    const FileLayout layout = writer_.file(index);
    if (layout.size == 0) return;
    const auto file = files_.reopen(layout.path);
    FileFiller filler(engine_, layout, *file, request_.sync);
    if (holders_ == Holders::any_rank || writer_.is_sharded() || ranks_ == 1) {
      filler.write_share(begin, end);
    } else {
      const auto own_boxes = [&](const Entry& entry) {
        return request_.shardings.at(&entry).boxes(entry.shape, rank_);
      };
      filler.write_boxes(own_boxes);
    }
    for (const FileFiller::PartialSum& sum : filler.partial_sums()) {
      for (const std::int64_t offset : sum.offsets) {
        partial_sums_.text(layout.path);
        partial_sums_.integer(offset);
        partial_sums_.fixed(sum.crc);
      }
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
  BinaryWriter partial_sums_;
};

void write_shared_sums(FileSystem& files, const std::vector<std::string_view>& of_ranks,
                       bool sync) {
  std::map<std::string_view, std::map<std::int64_t, std::uint32_t>> sums;
  for (const std::string_view encoded : of_ranks) {
    for (BinaryReader in(encoded); !in.done();) {
      auto& of_file = sums[in.text()];
      std::uint32_t& sum = of_file[in.integer()];
      sum ^= in.fixed<std::uint32_t>();
    }
  }
  for (const auto& [path, of_file] : sums) {
    const auto file = files.reopen(std::string(path));
    for (const auto& [offset, sum] : of_file) file->write(offset, bytes_of(encode_fixed(sum)));
    file->finish(sync);
  }
}

}  // namespace

WriteJob::WriteJob(FileSystem& files, Engine& engine, WriteRequest& request, SaveOptions options,
                   Holders holders, MakeWriter make_writer, SaveReport head)
    : files_(files),
      engine_(engine),
      request_(request),
      options_(std::move(options)),
      holders_(holders),
      make_writer_(std::move(make_writer)),
      report_(std::move(head)),
      rank_(options_.group.rank()),
      ranks_(options_.group.size()) {
  request.overwrite = options_.overwrite;
  request.sync = options_.sync;
  request.max_shard_size = options_.max_shard_size;
  request.assets = options_.assets;
  request.whole_snapshot = options_.whole_snapshot;
  report_.format = chosen_format(options_.format, request.path);
}

SaveReport WriteJob::run(Communicator& group) {
  begin(group);
  return commit(group, [&] { return fill(); });
}

void WriteJob::begin(Communicator& group) try {
  request_.id = agree_on_destination(
      group, request_.path,
      report_.format == "hf" ? fmt::format("hf in files of {} bytes", options_.max_shard_size)
                             : report_.format);
  group.round(
      "preparing the destination",
      [&] {
        for (const NamedEntry& tensor : stored_tensors(request_.catalog.root)) {
          engine_.set_name(*tensor.entry, tensor.name);
          ++report_.tensors;
        }
        writer_ = make_writer_ ? make_writer_(request_) : make_writer(options_.format, request_);
        return std::string();
      },
      [&](std::vector<std::string>&) {
        writer_->prepare(files_);
        return std::string();
      });
  create_files(group);
} catch (...) {
  abandon();
  throw;
}

void WriteJob::create_files(Communicator& group) {
  RankWriter own(files_, engine_, request_, *writer_, rank_, ranks_, holders_);
  const std::string encoded_sizes = group.round(
      "creating the files", [&] { return own.create_files(); },
      [&](std::vector<std::string>& messages) {
        std::vector<BinaryReader> made(messages.begin(), messages.end());
        BinaryWriter sizes;
        for (std::size_t index = 0; index < writer_->file_count(); ++index) {
          sizes.integer(made[index % made.size()].integer());
          receipts_.emplace_back(made[index % made.size()].text());
        }
        return sizes.take();
      });
  for (BinaryReader in(encoded_sizes); !in.done();) {
    report_.bytes_written += sizes_.emplace_back(in.integer());
    report_.files += sizes_.back() > 0 ? 1 : 0;
  }
}

std::string WriteJob::fill() {
  BinaryWriter out;
  out.text(
      RankWriter(files_, engine_, request_, *writer_, rank_, ranks_, holders_).fill_files(sizes_));
  out.text(finish_reading(engine_, {}, /*shares_all_sums=*/true));
  return out.take();
}

// Returns the total cost, and then the writer's warnings.
std::string WriteJob::publish(const std::vector<std::string>& filled) {
  std::vector<std::string_view> sums;
  std::vector<std::string> finished;
  for (const std::string& message : filled) {
    BinaryReader in(message);
    sums.push_back(in.text());
    finished.emplace_back(in.text());
  }
  RankCost total;
  for (const RankCost& cost : total_costs(finished)) {
    total.bytes_read += cost.bytes_read;
    total.bytes_unverified += cost.bytes_unverified;
  }
  write_shared_sums(files_, sums, request_.sync);
  writer_->commit(files_, receipts_);
  BinaryWriter out;
  out.fixed(total);
  for (const std::string& warning : writer_->warnings()) out.text(warning);
  return out.take();
}

SaveReport WriteJob::commit(Communicator& group, const Communicator::Work& filled) try {
  const ProgressBoard::Meter meter(group.progress(), "writing", report_.bytes_written,
                                   [&] { return engine_.bytes_streamed(); });
  const std::string published = group.round(
      "writing", filled, [&](std::vector<std::string>& messages) { return publish(messages); });
  BinaryReader in(published);
  const auto total = in.fixed<RankCost>();
  report_.bytes_read = total.bytes_read;
  report_.bytes_unverified = total.bytes_unverified;
  while (!in.done()) report_.warnings.emplace_back(in.text());
  return report_;
} catch (...) {
  abandon();
  throw;
}

void WriteJob::abandon() noexcept {
  if (writer_ && rank_ == 0) writer_->abandon(files_);
}

int Balancer::pick(std::span<const int> candidates, std::int64_t bytes) {
  const int least = *std::min_element(candidates.begin(), candidates.end(),
                                      [&](int a, int b) { return loads_[a] < loads_[b]; });
  loads_[least] += bytes;
  return least;
}

}  // namespace shardwright
