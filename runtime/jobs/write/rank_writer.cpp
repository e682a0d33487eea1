#include "runtime/jobs/write/rank_writer.h"

#include <filesystem>
#include <numeric>

#include "runtime/jobs/write/output.h"
#include "shard/fail.h"
#include "shard/geometry.h"

namespace shardwright {
namespace {

std::string spool_path(const HiddenFiles& hidden, std::size_t index, int rank) {
  return hidden.path(fmt::format("spool-{}-{}", index, rank));
}

void write_sums(OutputFile& file, const SumParts& sums) {
  for (const auto& [offset, sum] : sums) file.write(offset, bytes_of(encode_fixed(sum)));
}

}  // namespace

bool RankWriter::owns(std::size_t index) const {
  return static_cast<int>(index % group_.size()) == group_.rank();
}

// Whether a file takes its bytes from the memory of several ranks.
bool RankWriter::gathers_boxes() const {
  return holders_ == Holders::rank_of_shard && !writer_.is_sharded() && group_.size() > 1;
}

std::unique_ptr<OutputFile> RankWriter::create(const std::string& path, std::int64_t size) {
  files_.make_directories(parent_directory(path));  // The disk may be this host's own.
  auto file = files_.create(path, size);
  if (writer_.preparation.is_private) files_.set_permissions(path, Permissions::owner_only());
  return file;
}

std::unique_ptr<OutputFile> RankWriter::start_file(const FileLayout& layout) {
  auto file = create(layout.path, layout.size);
  layout.stream_literals([&](std::int64_t at, auto bytes) { file->write(at, bytes); });
  return file;
}

std::string RankWriter::describe_files(bool creates_them) {
  BinaryWriter out;
  for (std::size_t index = group_.rank(); index < writer_.file_count(); index += group_.size()) {
    const FileLayout layout = writer_.file(index);
    out.integer(payload_size(layout));
    out.text(layout.receipt);
    if (creates_them && layout.size > 0) start_file(layout)->finish(false);  // Filling syncs it.
  }
  return out.take();
}

// Returns the sums of which this rank has only a part.
SumParts RankWriter::fill(const FileLayout& layout, OutputFile& file, std::int64_t begin,
                          std::int64_t end) {
  FileFiller filler(engine_, layout, file, request_.sync);
  if (gathers_boxes()) {
    filler.write_boxes([&](const Entry& entry) {
      return request_.shardings.at(&entry).boxes(entry.shape, group_.rank());
    });
  } else {
    filler.write_share(begin, end);
  }
  SumParts sums;
  for (const FileFiller::PartialSum& sum : filler.partial_sums()) {
    for (const std::int64_t offset : sum.offsets) sums.emplace(offset, sum.crc);
  }
  return sums;
}

void RankWriter::fill_shared(std::size_t index, std::int64_t begin, std::int64_t end) {
  const FileLayout layout = writer_.file(index);
  if (layout.size == 0) return;
  const auto file = files_.reopen(layout.path);
  const SumParts sums = fill(layout, *file, begin, end);
  file->finish(request_.sync);
  if (!sums.empty()) note(layout, /*is_written_alone=*/false, sums);
}

void RankWriter::fill_shared_files(const std::vector<std::int64_t>& sizes) {
  const std::int64_t total = std::accumulate(sizes.begin(), sizes.end(), std::int64_t{0});
  std::int64_t begin = share_start(total, group_.size(), group_.rank());
  std::int64_t end = share_start(total, group_.size(), group_.rank() + 1);
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    if (holders_ == Holders::any_rank) {
      if (owns(index) || (begin < sizes[index] && end > 0)) fill_shared(index, begin, end);
      begin -= sizes[index];
      end -= sizes[index];
    } else if (gathers_boxes() || owns(index)) {
      fill_shared(index, 0, sizes[index]);
    }
  }
}

void RankWriter::write_spools(const HiddenFiles& hidden) {
  for (std::size_t index = 0; gathers_boxes() && index < writer_.file_count(); ++index) {
    if (owns(index)) continue;
    const FileLayout layout = writer_.file(index);
    SpoolWriter spool(create(spool_path(hidden, index, group_.rank()), 0));
    spool.add_sums(fill(layout, spool, 0, payload_size(layout)));
    spool.finish(/*sync=*/true);  // Otherwise a mount may upload it later.
  }
}

void RankWriter::write_own_files(const HiddenFiles& hidden) {
  for (std::size_t index = group_.rank(); index < writer_.file_count(); index += group_.size()) {
    const FileLayout layout = writer_.file(index);
    if (layout.size == 0) continue;
    const auto file = start_file(layout);
    SumParts sums = fill(layout, *file, 0, payload_size(layout));
    for (int rank = 0; gathers_boxes() && rank < group_.size(); ++rank) {
      if (rank == group_.rank()) continue;
      const std::string path = spool_path(hidden, index, rank);
      replay_spool(*files_.open(path), *file, sums, [&] { group_.pulse(); });
      files_.remove(path);
    }
    write_sums(*file, sums);
    file->finish(request_.sync || group_.rank() != 0);  // Rank 0 is about to look for it.
    note(layout, /*is_written_alone=*/true, {});
  }
}

// The path is relative, because hosts may have the destination at different places.
void RankWriter::note(const FileLayout& layout, bool is_written_alone, const SumParts& sums) {
  account_.text(std::filesystem::path(layout.path)
                    .lexically_relative(parent_directory(request_.path))
                    .native());
  account_.integer(is_written_alone ? layout.size : 0);
  account_.number(sums.size());
  for (const auto& [offset, sum] : sums) {
    account_.integer(offset);
    account_.fixed(sum);
  }
}

void RankWriter::complete_files(const std::vector<std::string_view>& accounts) {
  std::map<std::string, SumParts> sums;
  for (const std::string_view account : accounts) {
    for (BinaryReader in(account); !in.done();) {
      const std::string path = std::filesystem::path(parent_directory(request_.path)) / in.text();
      if (const std::int64_t size = in.integer();
          size > 0 && (files_.kind(path) != PathKind::file || files_.open(path)->size() != size)) {
        fail<IoError>(
            "{}: was written, but is not there whole for rank 0: the ranks do not share this "
            "directory, or its mount shows the writes of other hosts late",
            printable(path));
      }
      for (std::uint64_t left = in.number(); left > 0; --left) {
        std::uint32_t& sum = sums[path][in.integer()];
        sum ^= in.fixed<std::uint32_t>();
      }
    }
  }
  for (const auto& [path, of_file] : sums) {
    const auto file = files_.reopen(path);
    write_sums(*file, of_file);
    file->finish(request_.sync);
  }
}

}  // namespace shardwright
