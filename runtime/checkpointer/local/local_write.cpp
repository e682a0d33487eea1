// How a step comes onto the hosts' disks.
//
// 1. The lowest rank of each host makes the step's directory, and locks a file in it.
// 2. Each rank writes its own shard, and each host the index.
// 3. Ranks write the copies that fall to them, from the owners' memory, through the exchange.
// 4. Once all of that is synced on all hosts, each host adds the commit mark.
//
// So one mark on any host proves that every copy is whole, and it does not matter which of the
// hosts got theirs before a crash.
#include "runtime/checkpointer/local/local_write.h"

#include <algorithm>

#include "formats/common/publish/publication.h"
#include "formats/common/publish/write_lock.h"
#include "formats/native/layouts.h"
#include "formats/native/native.h"
#include "runtime/checkpointer/local/host_files.h"
#include "runtime/jobs/write/rank_writer.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

constexpr std::string_view kPreparingDisks = "preparing the hosts' disks";

std::string bytes_of_file(const FileLayout& layout) {
  std::string bytes(layout.size, '\0');
  for (const Literal& literal : layout.literals) {
    literal.stream([&](std::int64_t at, std::span<const std::byte> part) {
      std::ranges::copy(part, writable_bytes_of(bytes).begin() + at);
    });
  }
  return bytes;
}

}  // namespace

// Its files are first the ranks' own shards, and then the copies. Every host prepares and commits.
class LocalWrite::HostWriter final : public Writer {
 public:
  HostWriter(const WriteRequest& request, const std::string& path, int host)
      : layouts(request, path),
        path_(path),
        ranks_(request.shards),
        lock_path_(path_inside(path, host_lock_name(host), path)) {}

  /// `kept` is as Hosts::place_copies() gives it.
  void turn_to_copies(std::vector<std::vector<int>> kept) { kept_ = std::move(kept); }

  bool is_sharded() const override { return kept_.empty(); }
  std::size_t file_count() const override {
    return ranks_ *
           (is_sharded() ? 1 : std::ranges::max(kept_, {}, &std::vector<int>::size).size());
  }
  FileLayout file(std::size_t index) const override {
    if (is_sharded()) return layouts.data_file(index);
    const std::vector<int>& shards = kept_[index % ranks_];
    return index / ranks_ < shards.size() ? layouts.data_file(shards[index / ranks_])
                                          : FileLayout{.path = path_};
  }
  std::string directory() const override { return path_; }

  void prepare(Store& files) override {
    const std::string run = parent_directory(path_);
    make_lasting_directory(files, run);
    // Scratch space is often open to all, where the run folder is not.
    files.set_permissions(run, {.mode = 0700});
    make_lasting_directory(files, path_);
    lock_ = wait_for_lock(files, lock_path_);
  }

  void commit(Store& files, const std::vector<std::string>& /*receipts*/) override {
    write_new_file(files, path_inside(path_, commit_mark_name(data_files), path_), "", true);
    files.sync_directory(path_);
  }

  void abandon(Store& files) noexcept override {
    try {
      remove_local_step(files, path_);
    } catch (const std::exception&) {
      return;  // What stays is a leftover for the next save.
    }
  }

  void unlock(Store& files) noexcept {
    if (std::exchange(lock_, std::nullopt)) remove_quietly(files, {lock_path_});
  }

  const native::Layouts layouts;
  std::int64_t data_files = 0;

 private:
  std::string path_;
  std::size_t ranks_;
  std::string lock_path_;
  std::optional<Lock> lock_;
  std::vector<std::vector<int>> kept_;
};

LocalWrite::LocalWrite(Job& job, WriteRequest& request, const Hosts& hosts, int copies,
                       std::string path)
    : job_(job), request_(request), hosts_(hosts), copies_(copies), path_(std::move(path)) {}

LocalWrite::~LocalWrite() = default;

void LocalWrite::finish() { writer_->unlock(files_); }

void LocalWrite::run(SaveReport& report) {
  const bool leads = leads_host(group_);
  try {
    const auto prepare = [&] {
      writer_ = std::make_unique<HostWriter>(request_, path_, hosts_.host_of(group_.rank()));
      if (leads) writer_->prepare(files_);
    };
    request_.id = group_.together(kPreparingDisks, prepare, random_id);
    group_.together(kPreparingDisks, [&] { require_own_disk(); });
    write_own_shards(report);
    if (copies_ > 1) write_copies(report.bytes_written);
    group_.together("syncing", [&] {
      if (leads) files_.sync_directory(path_);
    });
  } catch (...) {
    if (leads && writer_) writer_->abandon(files_);
    throw;
  }
  group_.together("committing", [&] {
    if (leads) writer_->commit(files_, {});
  });
}

// Hosts are told apart by their names, which says nothing about their disks.
void LocalWrite::require_own_disk() {
  std::vector<std::string> locks;
  if (files_.kind(path_) == PathKind::directory) locks = files_.list(path_);
  std::erase_if(locks, [](const std::string& name) { return !is_host_lock_name(name); });
  const std::string local = printable(parent_directory(parent_directory(path_)));
  if (locks.size() > 1) {
    fail<UsageError>(
        "{}: {} hosts share this directory, so their copies would be lost together; `local` must "
        "lie on each host's own disk",
        local, locks.size());
  }
  if (locks != std::vector{host_lock_name(hosts_.host_of(group_.rank()))}) {
    fail<UsageError>(
        "{}: the ranks with the host name {} do not all see the same directory here; give each "
        "machine or container a name of its own",
        local, quote(group_.host()));
  }
}

void LocalWrite::write_own_shards(SaveReport& report) {
  struct Outline {
    std::int64_t bytes = 0;
    std::int64_t files = 0;
    std::string index;
  };
  const auto outline_of = [&](std::vector<std::vector<FileDescription>>&& by_rank) {
    Outline all;
    std::vector<std::string> receipts;
    for (std::vector<FileDescription>& of_rank : by_rank) {
      all.bytes += of_rank.at(0).payload;
      all.files += of_rank[0].payload > 0 ? 1 : 0;
      receipts.push_back(std::move(of_rank[0].receipt));
    }
    all.index = bytes_of_file(writer_->layouts.index(native::Layouts::rows_of(receipts)));
    return all;
  };
  RankLayouts layouts(job_, request_, *writer_, Holders::rank_of_shard);
  Resumer idle(job_, files_, request_);
  RankWriter own(layouts, idle, files_);
  const Outline all = group_.gather(
      "creating the files", [&] { return own.describe_files(false); }, outline_of);
  report.format = native::kFormatName;
  report.tensors = std::ssize(stored_tensors(request_.catalog.root));
  report.bytes_written = all.bytes;
  report.files = writer_->data_files = all.files;

  const std::int64_t before = job_.engine().bytes_streamed();
  const ProgressBoard::Meter meter(group_.progress(), "writing", all.bytes,
                                   [&] { return job_.engine().bytes_streamed() - before; });
  group_.together("writing", [&] {
    own.write_own_files();
    if (leads_host(group_))
      write_new_file(files_, path_inside(path_, native::kIndexName, path_), all.index, true);
  });
}

void LocalWrite::write_copies(std::int64_t bytes_of_step) {
  constexpr std::string_view kCopying = "copying to other hosts";
  // Writes to one file on a local disk take turns anyway.
  job_.consumers_may_wait = false;
  writer_->turn_to_copies(hosts_.place_copies(copies_));
  RankLayouts layouts(job_, request_, *writer_, Holders::rank_of_shard);
  Resumer idle(job_, files_, request_);
  RankWriter kept(layouts, idle, files_);
  group_.together(kCopying, [&] {
    layouts.gather_through_exchange();
    kept.describe_files(false);
  });
  const std::int64_t before = job_.engine().bytes_streamed();
  const ProgressBoard::Meter meter(group_.progress(), "copying", bytes_of_step * (copies_ - 1),
                                   [&] { return job_.engine().bytes_streamed() - before; });
  group_.together(kCopying, [&] { kept.write_own_files(); });
}

}  // namespace shardwright
