#include "runtime/jobs/write/rank_writer.h"

#include <filesystem>
#include <numeric>

#include "formats/common/publish/publication.h"
#include "runtime/jobs/write/spool.h"
#include "shard/fail.h"
#include "shard/geometry.h"

namespace shardwright {
namespace {

std::string spool_path(const HiddenFiles& hidden, std::size_t index, int rank) {
  return hidden.path(fmt::format("spool-{}-{}", index, rank));
}

void write_sums(OutputFile& file, const SumParts& sums) {
  for (const auto& [offset, sum] : sums) file.write(offset, bytes_of(object_bytes(sum)));
}

void cut_out_number(FileDescription& file, std::size_t index) {
  const std::string number = std::to_string(index);
  const std::string_view digits = "0123456789";
  for (std::size_t at = file.path.rfind('/') + 1; (at = file.path.find(number, at)) != number.npos;
       ++at) {
    const std::size_t end = at + number.size();
    if (end < file.path.size() && digits.find(file.path[end]) != digits.npos) continue;
    file.after_number = file.path.substr(end);
    return file.path.resize(at);
  }
}

std::string path_with_number(const FileDescription& file, std::size_t index) {
  return file.after_number ? file.path + std::to_string(index) + *file.after_number : file.path;
}

}  // namespace

void WriteAccount::merge(WriteAccount& into, const WriteAccount& later) {
  for (const auto& [path, sums] : later.sums) {
    SumParts& known = into.sums[path];
    for (const auto& [offset, sum] : sums) known[offset] ^= sum;
  }
}

bool RankWriter::owns(std::size_t index) const {
  return static_cast<int>(index % group_.size()) == group_.rank();
}

// Whether a file takes its bytes from the memory of several ranks.
bool RankWriter::gathers_boxes() const {
  return holders_ == Holders::rank_of_shard && !writer_.is_sharded() && group_.size() > 1;
}

const FileLayout& RankWriter::layout_of(std::size_t index) {
  if (!layout_ || layout_->first != index) {
    layout_.reset();  // So that two are never in memory at once.
    layout_.emplace(index, writer_.file(index));
  }
  return layout_->second;
}

std::string RankWriter::relative_path(const FileLayout& layout) const {
  return std::filesystem::path(layout.path).lexically_relative(parent_directory(request_.path));
}

std::string RankWriter::full_path(const std::string& relative) const {
  return std::filesystem::path(parent_directory(request_.path)) / relative;
}

std::unique_ptr<OutputFile> RankWriter::create(const std::string& path, std::int64_t size) {
  files_.make_directories(parent_directory(path));  // The disk may be this host's own.
  return create_file(files_, path, size, writer_.preparation.is_private);
}

std::unique_ptr<OutputFile> RankWriter::start_file(const FileLayout& layout) {
  auto file = create(layout.path, layout.size);
  // A zip has a header before each tensor, and slow storage would take them one by one.
  job_.engine().overlap(layout.literals.size(), [&](std::size_t i) {
    layout.literals[i].stream([&](std::int64_t at, auto bytes) { file->write(at, bytes); });
  });
  return file;
}

std::vector<FileDescription> RankWriter::describe_files(bool creates_them) {
  std::vector<FileDescription> descriptions;
  for (std::size_t index = group_.rank(); index < writer_.file_count(); index += group_.size()) {
    const FileLayout& layout = layout_of(index);
    descriptions.push_back(
        {payload_size(layout), layout.size, layout.receipt, relative_path(layout)});
    cut_out_number(descriptions.back(), index);
    own_files_.push_back({index, 0, descriptions.back().payload});
    if (creates_them && layout.size > 0) start_file(layout)->finish(false);  // Filling syncs it.
  }
  return descriptions;
}

// Returns the sums of which this rank has only a part.
SumParts RankWriter::fill(const Share& share, OutputFile& file, const Job::Stream& stream) {
  const auto own_boxes = [&](const Entry& entry) {
    return request_.shardings.at(&entry).boxes(entry.shape, group_.rank());
  };
  const FileLayout& layout = layout_of(share.file);
  FileFiller filler(file, request_.sync);
  stream(gathers_boxes() ? batches_of_boxes(layout, own_boxes, filler.writer())
                         : batches_of_share(layout, share.begin, share.end, filler.writer()));
  return filler.partial_sums();
}

void RankWriter::for_each_share(
    const std::vector<Share>& shares,
    const std::function<void(const Share&, const Job::Stream&)>& write) {
  const auto sources = [&](const Job::Stream& preview) {
    for (const auto& [file, begin, end] : shares)
      preview(batches_of_share(layout_of(file), begin, end, {}));
  };
  const auto write_all = [&](const Job::Stream& stream) {
    for (const Share& share : shares) {
      if (layout_of(share.file).size > 0) write(share, stream);
    }
  };
  if (holders_ == Holders::any_rank) return job_.with_streams(sources, write_all);
  // A rank's own memory needs no plan with the others.
  write_all([&](const BatchSource& next) { job_.engine().stream(next); });
}

std::vector<RankWriter::Share> RankWriter::shares_of_all(
    const std::vector<std::int64_t>& sizes) const {
  const std::int64_t total = std::accumulate(sizes.begin(), sizes.end(), std::int64_t{0});
  std::int64_t begin = share_start(total, group_.size(), group_.rank());
  std::int64_t end = share_start(total, group_.size(), group_.rank() + 1);
  // Ranks that each start a shard go through the source side by side, and so can share its reads.
  // That is worth a slightly uneven split.
  std::vector<std::int64_t> owned(group_.size());
  for (std::size_t index = 0; index < sizes.size(); ++index)
    owned[index % owned.size()] += sizes[index];
  const bool is_even = std::ranges::max(owned) <= total / group_.size() / 20 * 21;
  std::vector<Share> shares;
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    // An owner opens its file even with nothing to add, since it has yet to sync the headers.
    if (holders_ == Holders::any_rank && !is_even) {
      if (owns(index) || (begin < sizes[index] && end > 0)) shares.push_back({index, begin, end});
      begin -= sizes[index];
      end -= sizes[index];
    } else if (gathers_boxes() || owns(index)) {
      shares.push_back({index, 0, sizes[index]});
    }
  }
  return shares;
}

WriteAccount RankWriter::fill_shared_files(const std::vector<std::int64_t>& sizes) {
  const std::vector<Share> shares = fills_others_files() ? shares_of_all(sizes) : own_files_;
  WriteAccount account;
  for_each_share(shares, [&](const Share& share, const Job::Stream& stream) {
    const FileLayout& layout = layout_of(share.file);
    const auto file = files_.reopen(layout.path);
    SumParts sums = fill(share, *file, stream);
    file->finish(request_.sync);
    if (!sums.empty()) account.sums[relative_path(layout)] = std::move(sums);
  });
  return account;
}

void RankWriter::write_spools(const HiddenFiles& hidden) {
  for (std::size_t index = 0; gathers_boxes() && index < writer_.file_count(); ++index) {
    if (owns(index)) continue;
    SpoolWriter spool(create(spool_path(hidden, index, group_.rank()), 0));
    spool.add_sums(
        fill({index}, spool, [&](const BatchSource& next) { job_.engine().stream(next); }));
    spool.finish(/*sync=*/true);  // Otherwise a mount may upload it later.
  }
}

void RankWriter::write_own_files(const HiddenFiles& hidden) {
  for_each_share(own_files_, [&](const Share& share, const Job::Stream& stream) {
    const FileLayout& layout = layout_of(share.file);
    const auto file = start_file(layout);
    SumParts sums = fill(share, *file, stream);
    for (int rank = 0; gathers_boxes() && rank < group_.size(); ++rank) {
      if (rank == group_.rank()) continue;
      const std::string path = spool_path(hidden, share.file, rank);
      replay_spool(*files_.open(path), *file, sums, [&] { group_.pulse(); });
      files_.remove(path);
    }
    write_sums(*file, sums);
    file->finish(request_.sync || group_.rank() != 0);  // Rank 0 is about to look for it.
  });
}

void RankWriter::complete_sums(const WriteAccount& account) {
  for (const auto& [name, sums] : account.sums) {
    const auto file = files_.reopen(full_path(name));
    write_sums(*file, sums);
    file->finish(request_.sync);
  }
}

void RankWriter::require_whole(const std::vector<FileDescription>& files) {
  for (std::size_t index = 0; index < files.size(); ++index) {
    if (files[index].size == 0) continue;
    const std::string path = full_path(path_with_number(files[index], index));
    if (files_.kind(path) != PathKind::file || files_.open(path)->size() != files[index].size) {
      fail<IoError>(
          "{}: was written, but is not there whole for rank 0: the ranks do not share this "
          "directory, or its mount shows the writes of other hosts late",
          printable(path));
    }
  }
}

}  // namespace shardwright
