#include "runtime/jobs/write/write_job.h"

#include <algorithm>
#include <thread>

#include "formats/common/publish/publication.h"
#include "formats/registry/misleading_names.h"
#include "formats/store/paths.h"
#include "runtime/group/deferred_signals.h"
#include "shard/binary.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

// Collective. Whether what the ranks write to one file in this directory is known to add up.
bool can_share_files(Communicator& group, Store& files, const std::string& directory) {
  if (group.size() == 1) return true;
  const auto describe = [&] {
    const Mount mount = files.mount_of(directory);
    return (mount.is_coherent ? "+" : "-") + mount.id;
  };
  const auto judge = [](std::vector<std::string>& mounts) {
    const auto is_coherent = [](const std::string& mount) { return mount.starts_with('+'); };
    return encode_fixed(all_alike(mounts) || std::ranges::all_of(mounts, is_coherent));
  };
  return BinaryReader(group.round("examining the destination", describe, judge)).fixed<bool>();
}

}  // namespace

WriteJob::WriteJob(Job& job, WriteRequest& request, SaveOptions options, Holders holders,
                   MakeWriter make_writer, SaveReport head)
    : job_(job),
      files_(job.stores().at(request.path)),
      engine_(job.engine()),
      request_(request),
      options_(std::move(options)),
      holders_(holders),
      make_writer_(std::move(make_writer)),
      report_(std::move(head)) {
  std::error_code gone;
  working_directory_ = std::filesystem::current_path(gone);
  request.overwrite = options_.overwrite;
  request.sync = options_.sync;
  request.max_shard_size = options_.max_shard_size;
  request.assets = options_.assets;
  request.whole_snapshot = options_.whole_snapshot;
  report_.format = chosen_format(options_.format, request.path);
}

SaveReport WriteJob::run() {
  Communicator& group = job_.group();
  const DeferredSignals deferred;
  try {
    write(group);
  } catch (...) {
    if (group.rank() == 0) {
      if (writer_) writer_->abandon(files_);
    } else if (DeferredSignals::has_arrived()) {
      // A launcher kills all ranks as soon as one has gone, and rank 0 is still tidying up.
      std::this_thread::sleep_for(std::chrono::milliseconds(500));
    }
    throw;
  }
  return report_;
}

// The ranks compare the path as it was given, since their working directories may be spelt
// differently. This also draws the id of the write.
void WriteJob::resolve_paths(Communicator& group) {
  const auto resolve = [&] {
    const std::string destination = fmt::format(
        "{} as {}", printable(request_.path),
        report_.format == "hf" ? fmt::format("hf in files of {} bytes", options_.max_shard_size)
                               : printable(report_.format));
    for (std::string* path : {&request_.path, &request_.assets, &request_.source}) {
      if (!path->empty()) *path = absolute_path(working_directory_ / expand_path(*path));
    }
    return destination;
  };
  request_.id =
      std::stoull(group.round("starting to write", resolve, [](std::vector<std::string>& named) {
        if (const std::size_t rank = first_unlike(named); rank > 0) {
          fail<UsageError>(
              "all ranks write one checkpoint, but rank 0 names {} and rank {} names {}", named[0],
              rank, named[rank]);
        }
        return std::to_string(random_id());
      }));
}

// Returns the directory in which the files grow. Only rank 0 looks at the destination before it is
// made, since a network file system may remember for a while that a name is missing.
std::string WriteJob::prepare(Communicator& group) {
  const std::string prepared = group.round(
      "preparing the destination",
      [&] {
        for (const NamedEntry& tensor : stored_tensors(request_.catalog.root)) {
          engine_.set_name(*tensor.entry, tensor.name);
          ++report_.tensors;
        }
        writer_ = make_writer_ ? make_writer_(request_) : make_writer(report_.format, request_);
        return std::string();
      },
      [&](std::vector<std::string>&) {
        // Only this rank may look at the destination, so chosen_format() cannot decide this.
        if (options_.format.empty() && !make_writer_) refuse_misleading_name(files_, request_.path);
        writer_->prepare(files_);
        BinaryWriter out;
        out.number(writer_->preparation.generation);
        out.fixed(writer_->preparation.is_private);
        out.fixed(files_.kind(request_.path) == PathKind::directory);
        return out.take();
      });
  BinaryReader in(prepared);
  writer_->preparation = {in.number(), in.fixed<bool>()};
  return in.fixed<bool>() ? request_.path : parent_directory(request_.path);
}

// Returns the size of each file's payload.
std::vector<std::int64_t> WriteJob::lay_out_files(Communicator& group, RankWriter& own,
                                                  bool creates_them) {
  const std::string encoded_sizes = group.round(
      "creating the files", [&] { return own.describe_files(creates_them); },
      [&](std::vector<std::string>& messages) {
        std::vector<BinaryReader> made(messages.begin(), messages.end());
        BinaryWriter sizes;
        for (std::size_t index = 0; index < writer_->file_count(); ++index) {
          sizes.integer(made[index % made.size()].integer());
          receipts_.emplace_back(made[index % made.size()].text());
        }
        return sizes.take();
      });
  std::vector<std::int64_t> sizes;
  for (BinaryReader in(encoded_sizes); !in.done();) {
    report_.bytes_written += sizes.emplace_back(in.integer());
    report_.files += sizes.back() > 0 ? 1 : 0;
  }
  return sizes;
}

void WriteJob::write(Communicator& group) {
  resolve_paths(group);
  const HiddenFiles hidden(prepare(group), request_.id);
  const bool shares_files = can_share_files(group, files_, hidden.directory());
  RankWriter own(files_, engine_, group, request_, *writer_, holders_);
  const std::vector<std::int64_t> sizes = lay_out_files(group, own, shares_files);

  const ProgressBoard::Meter meter(group.progress(), "writing", report_.bytes_written,
                                   [&] { return engine_.bytes_streamed(); });
  if (!shares_files) group.together("passing shards on", [&] { own.write_spools(hidden); });
  const auto fill = [&] {
    if (shares_files) {
      own.fill_shared_files(sizes);
    } else {
      own.write_own_files(hidden);
    }
    BinaryWriter out;
    out.text(own.take_account());
    out.text(finish_reading(engine_, {}, /*shares_all_sums=*/true));
    return out.take();
  };
  const std::string published = group.round(
      "writing", fill, [&](std::vector<std::string>& filled) { return publish(own, filled); });
  BinaryReader in(published);
  const auto total = in.fixed<RankCost>();
  report_.bytes_read = total.bytes_read;
  report_.bytes_unverified = total.bytes_unverified;
  while (!in.done()) report_.warnings.emplace_back(in.text());
}

// Returns the total cost, and then the writer's warnings.
std::string WriteJob::publish(RankWriter& own, const std::vector<std::string>& filled) {
  std::vector<std::string_view> accounts;
  std::vector<std::string> finished;
  for (const std::string& message : filled) {
    BinaryReader in(message);
    accounts.push_back(in.text());
    finished.emplace_back(in.text());
  }
  RankCost total;
  for (const RankCost& cost : total_costs(finished)) {
    total.bytes_read += cost.bytes_read;
    total.bytes_unverified += cost.bytes_unverified;
  }
  own.complete_files(accounts);
  writer_->commit(files_, receipts_);
  BinaryWriter out;
  out.fixed(total);
  for (const std::string& warning : writer_->warnings()) out.text(warning);
  return out.take();
}

int Balancer::pick(std::span<const int> candidates, std::int64_t bytes) {
  const int least = *std::min_element(candidates.begin(), candidates.end(),
                                      [&](int a, int b) { return loads_[a] < loads_[b]; });
  loads_[least] += bytes;
  return least;
}

}  // namespace shardwright
