#include "runtime/jobs/write/rank_writer.h"

#include <filesystem>
#include <numeric>

#include "formats/common/publish/publication.h"
#include "formats/store/urls.h"
#include "runtime/jobs/write/file_parts.h"
#include "shard/binary.h"
#include "shard/fail.h"
#include "shard/geometry.h"

namespace shardwright {
namespace {

void write_sums(OutputFile& file, const SumParts& sums) {
  for (const auto& [offset, sum] : sums) file.write(offset, bytes_of(object_bytes(sum)));
}

// A zip has a header before each tensor, and slow storage would take them one by one.
void write_literals(Engine& engine, const FileLayout& layout, OutputFile& file) {
  engine.overlap(layout.literals.size(), [&](std::size_t i) {
    layout.literals[i].stream([&](std::int64_t at, auto bytes) { file.write(at, bytes); });
  });
}

std::int64_t bytes_noted(const Resumer& resumer) {
  std::int64_t bytes = 0;
  for (const auto& [file, stretches] : resumer.stretches()) {
    for (const SummedRange& stretch : stretches) bytes += stretch.end - stretch.begin;
  }
  return bytes;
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

}  // namespace

void WriteAccount::merge(WriteAccount& into, const WriteAccount& later) {
  for (const auto& [path, sums] : later.sums) {
    SumParts& known = into.sums[path];
    for (const auto& [offset, sum] : sums) known[offset] ^= sum;
  }
}

std::string RankWriter::relative_path(const FileLayout& layout) const {
  if (is_url(layout.path)) return layout.path;
  return std::filesystem::path(layout.path).lexically_relative(parent_directory(request_.path));
}

std::string RankWriter::full_path(const std::string& relative) const {
  if (is_url(relative)) return relative;
  return std::filesystem::path(parent_directory(request_.path)) / relative;
}

std::unique_ptr<OutputFile> RankWriter::create(const std::string& path, std::int64_t size) {
  files_.make_directories(parent_directory(path));  // The disk may be this host's own.
  if (resumer_.has_resumed()) files_.remove(path);
  return create_file(files_, path, size, layouts_.writer.preparation.is_private);
}

std::unique_ptr<OutputFile> RankWriter::start_file(const FileLayout& layout) {
  auto file = create(layout.path, layout.size);
  write_literals(layouts_.job.engine(), layout, *file);
  return file;
}

// Only the payload of an earlier write has sums to check it by, so all else is written again.
std::unique_ptr<OutputFile> RankWriter::restart_file(const FileLayout& layout) {
  if (files_.kind(layout.path) != PathKind::file || files_.examine(layout.path).is_link ||
      files_.open(layout.path)->size() != layout.size)
    return start_file(layout);
  if (layouts_.writer.preparation.is_private)
    files_.set_permissions(layout.path, Permissions::owner_only());
  auto file = files_.reopen(layout.path);
  clear_gaps(layout, *file);
  write_literals(layouts_.job.engine(), layout, *file);
  return file;
}

// After a failed sync, bytes may read back right from the cache and yet never reach the disk. So
// no write may go on from that file.
void RankWriter::finish(OutputFile& file, const std::string& path, bool sync) try {
  file.finish(sync);
} catch (const IoError&) {
  if (resumer_.is_active()) remove_quietly(files_, {path});
  throw;
}

std::vector<FileDescription> RankWriter::describe_files(bool creates_them) {
  std::vector<FileDescription> descriptions;
  for (const std::size_t index : layouts_.own_files()) {
    const FileLayout& layout = layouts_.of(index);
    descriptions.push_back(
        {payload_size(layout), layout.size, layout.receipt, relative_path(layout)});
    cut_out_number(descriptions.back(), index);
    own_files_.push_back({index, 0, descriptions.back().payload});
    // Filling syncs it.
    if (resumer_.stretches().contains(index)) {
      finish(*restart_file(layout), layout.path, false);
    } else if (creates_them && layout.size > 0) {
      start_file(layout)->finish(false);
    }
  }
  return descriptions;
}

std::string RankWriter::path_of(const FileDescription& file, std::size_t index) const {
  return full_path(file.after_number ? file.path + std::to_string(index) + *file.after_number
                                     : file.path);
}

// Where ranks share files, each takes an even run of the stretches.
std::map<std::size_t, std::vector<SummedRange>> RankWriter::stretches_to_check(
    bool shares_files) const {
  const std::int64_t total = bytes_noted(resumer_);
  std::map<std::size_t, std::vector<SummedRange>> own;
  std::int64_t before = 0;
  for (const auto& [file, stretches] : resumer_.stretches()) {
    for (const SummedRange& stretch : stretches) {
      if (shares_files ? before / (total / group_.size() + 1) == group_.rank()
                       : layouts_.owns(file))
        own[file].push_back(stretch);
      before += stretch.end - stretch.begin;
    }
  }
  return own;
}

std::int64_t RankWriter::keep_whole_stretches(bool shares_files) {
  using Kept = decltype(kept_);
  const auto check_own = [&] {
    Kept own;
    for (const auto& [index, stretches] : stretches_to_check(shares_files)) {
      const FileLayout& layout = layouts_.of(index);
      std::vector<ByteRange>& whole = own[index];
      const auto file = files_.reopen(layout.path);
      check_stretches(files_, layouts_.job.engine().options(), layout, stretches, *file,
                      [&](ByteRange range, const SumParts& sums) {
                        whole.push_back(range);
                        resumer_.bytes_kept += range.end - range.begin;
                        add_sums(layout, sums);
                      });
      finish(*file, layout.path, request_.sync);
    }
    return own;
  };
  const ProgressBoard::Meter meter(group_.progress(), "checking", bytes_noted(resumer_),
                                   [&] { return resumer_.bytes_kept; });
  kept_ = group_.reduce("checking what was kept", check_own, [](Kept& all, const Kept& later) {
    for (const auto& [file, ranges] : later)
      std::ranges::copy(ranges, std::back_inserter(all[file]));
  });
  std::int64_t bytes = 0;
  for (const auto& [file, ranges] : kept_) bytes += bytes_in(ranges);
  return bytes;
}

std::span<const ByteRange> RankWriter::kept_of(std::size_t file) const {
  const auto found = kept_.find(file);
  return found != kept_.end() ? found->second : std::span<const ByteRange>();
}

void RankWriter::add_sums(const FileLayout& layout, SumParts sums) {
  if (!sums.empty()) WriteAccount::merge(account_, {{{relative_path(layout), std::move(sums)}}});
}

void RankWriter::fill(const Share& share, bool fills_boxes, OutputFile& file,
                      const Job::Stream& stream) {
  const auto own_boxes = [&](const Entry& entry) {
    return request_.shardings.at(&entry).boxes(entry.shape, group_.rank());
  };
  const FileLayout& layout = layouts_.of(share.file);
  FileFiller filler(file, request_.sync);
  WriteRun write = filler.writer();
  if (resumer_.is_active()) {
    recorded_file_ = share.file;
    write = recorder_.emplace(layout, resumer_.longest_stretch()).behind(write);
  }
  stream(fills_boxes
             ? batches_of_boxes(layout, own_boxes, write)
             : batches_of_share(layout, share.begin, share.end, write, kept_of(share.file)));
  take_stretches();
  recorder_.reset();
  add_sums(layout, filler.partial_sums());
}

void RankWriter::take_stretches() {
  if (!recorder_) return;
  for (const SummedRange& range : recorder_->take()) written_.emplace_back(recorded_file_, range);
}

void RankWriter::for_each_share(
    const std::vector<Share>& shares,
    const std::function<void(const Share&, const Job::Stream&)>& write) {
  const auto sources = [&](const Job::Stream& preview) {
    for (const auto& [file, begin, end] : shares)
      preview(batches_of_share(layouts_.of(file), begin, end, {}, kept_of(file)));
  };
  const auto write_all = [&](const Job::Stream& stream) {
    for (const Share& share : shares) {
      if (layouts_.of(share.file).size > 0) write(share, stream);
    }
  };
  resumer_.with_streams(layouts_, sources, write_all, [&](ProgressNotes& notes) {
    take_stretches();
    for (const auto& [file, range] : std::exchange(written_, {})) notes.stretch(file, range);
  });
}

std::vector<RankWriter::Share> RankWriter::shares_of_all(
    const std::vector<std::int64_t>& sizes) const {
  std::vector<std::int64_t> left = sizes;
  for (const auto& [file, ranges] : kept_) left.at(file) -= bytes_in(ranges);
  const std::int64_t total = std::accumulate(left.begin(), left.end(), std::int64_t{0});
  std::int64_t begin = share_start(total, group_.size(), group_.rank());
  std::int64_t end = share_start(total, group_.size(), group_.rank() + 1);
  const bool takes_even_share = !layouts_.gathers_boxes() && !layouts_.are_owners_even(left);
  std::vector<Share> shares;
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    // An owner opens its file even with nothing to add, since it has yet to sync the headers.
    if (takes_even_share) {
      if (layouts_.owns(index) || (begin < left[index] && end > 0)) {
        const auto offset = [&](std::int64_t count) {
          return count < left[index] ? offset_past(kept_of(index), count) : sizes[index];
        };
        shares.push_back({index, offset(begin), offset(end)});
      }
      begin -= left[index];
      end -= left[index];
    } else if (layouts_.gathers_boxes() || layouts_.owns(index)) {
      shares.push_back({index, 0, sizes[index]});
    }
  }
  return shares;
}

WriteAccount RankWriter::fill_shared_files(const std::vector<std::int64_t>& sizes) {
  const std::vector<Share> shares =
      layouts_.fills_others_files() ? shares_of_all(sizes) : own_files_;
  for_each_share(shares, [&](const Share& share, const Job::Stream& stream) {
    const std::string& path = layouts_.of(share.file).path;
    const auto file = files_.reopen(path);
    fill(share, layouts_.gathers_boxes(), *file, stream);
    finish(*file, path, request_.sync);
  });
  return std::move(account_);
}

void RankWriter::write_own_files() {
  const bool is_in_order =
      layouts_.writer.preparation.abilities.writes == Abilities::Writes::in_order;
  for_each_share(own_files_, [&](const Share& share, const Job::Stream& stream) {
    const FileLayout& layout = layouts_.of(share.file);
    std::unique_ptr<OutputFile> file;
    if (is_in_order) {
      file = create(layout.path, 0);
      write_in_order(layout, *file, stream);
    } else {
      const bool is_started = resumer_.stretches().contains(share.file);
      file = is_started ? files_.reopen(layout.path) : start_file(layout);
      fill(share, /*fills_boxes=*/false, *file, stream);
      // Of those that span kept bytes and new ones.
      write_sums(*file, std::exchange(account_.sums[relative_path(layout)], {}));
    }
    // Rank 0 is about to look for it.
    finish(*file, layout.path, request_.sync || group_.rank() != 0);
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
    const std::string path = path_of(files[index], index);
    if (files_.kind(path) != PathKind::file || files_.open(path)->size() != files[index].size) {
      fail<IoError>(
          "{}: was written, but is not there whole for rank 0: the ranks do not share this "
          "directory, or its mount shows the writes of other hosts late",
          printable(path));
    }
  }
}

}  // namespace shardwright
