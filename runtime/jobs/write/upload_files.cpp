#include "runtime/jobs/write/upload_files.h"

#include <algorithm>
#include <numeric>

#include "runtime/jobs/write/part_uploader.h"

namespace shardwright {
namespace {

constexpr std::string_view kUploading = "writing";

std::int64_t count_parts(std::int64_t size) {
  return (size + Uploads::part_size(size) - 1) / Uploads::part_size(size);
}

// An upload of an earlier write, and the numbers of the parts that it has, in order.
struct KeptUpload {
  Upload upload;
  std::vector<std::int64_t> parts;
};
using KeptUploads = std::map<std::size_t, KeptUpload>;

// Deals out the parts of all files, in their order, so that each rank has about as many bytes to
// send. `left` has those of each file. `kept` must outlive it.
class PartOwners {
 public:
  PartOwners(std::vector<std::int64_t> sizes, const std::vector<std::int64_t>& left,
             const KeptUploads& kept, int ranks)
      : sizes_(std::move(sizes)), kept_(kept), starts_(sizes_.size() + 1) {
    std::partial_sum(left.begin(), left.end(), starts_.begin() + 1);
    share_ = starts_.back() / ranks + 1;
  }

  /// Of the part that holds this byte of a file.
  int owner(std::size_t file, std::int64_t offset) const {
    return owner_of_part(file, offset / Uploads::part_size(sizes_[file]));
  }
  int owner_of_part(std::size_t file, std::int64_t number) const {
    if (const auto kept = kept_.find(file); kept != kept_.end())
      number -= std::ranges::lower_bound(kept->second.parts, number) - kept->second.parts.begin();
    return static_cast<int>((starts_[file] + number * Uploads::part_size(sizes_[file])) / share_);
  }
  /// The first part of a file that falls to this rank or a later one.
  std::int64_t first_part(std::size_t file, int rank) const {
    std::int64_t first = 0;
    for (std::int64_t end = count_parts(sizes_[file]); first < end;) {
      const std::int64_t middle = std::midpoint(first, end);
      owner_of_part(file, middle) < rank ? first = middle + 1 : end = middle;
    }
    return first;
  }

 private:
  std::vector<std::int64_t> sizes_;
  const KeptUploads& kept_;
  std::vector<std::int64_t> starts_;
  std::int64_t share_ = 0;
};

struct BegunFile {
  std::string path;
  std::int64_t size = 0;
  Upload upload;
};
using BegunFiles = std::map<std::size_t, BegunFile>;
using PatchesByFile = std::map<std::size_t, Patches>;

// One rank's way through upload_files().
class RankUploads {
 public:
  RankUploads(RankLayouts& layouts, Resumer& resumer, Uploads& uploads,
              std::atomic<std::int64_t>& uploaded)
      : layouts_(layouts),
        resumer_(resumer),
        uploads_(uploads),
        // Where the payload has to be fetched first, the engine needs its share of the memory.
        uploader_(uploads, memory() / (layouts.fills_others_files() ? 2 : 1), uploaded) {}

  /// Returns the bytes that are there already.
  std::int64_t deal_out(const std::vector<std::int64_t>& sizes) {
    std::map<std::size_t, BegunUpload> earlier = resumer_.take_uploads();
    if (resumer_.has_resumed())
      kept_ = group_.on_root(kUploading, [&] { return confirm(earlier); });
    std::vector<std::int64_t> left = sizes;
    std::int64_t kept_bytes = 0;
    for (const auto& [index, kept] : kept_) {
      const std::int64_t part = Uploads::part_size(sizes.at(index));
      for (const std::int64_t number : kept.parts)
        left[index] -= std::min(part, sizes[index] - number * part);
      kept_bytes += sizes[index] - left[index];
    }
    if (group_.size() > 1 && layouts_.fills_others_files() && !layouts_.are_owners_even(left))
      owners_.emplace(sizes, left, kept_, group_.size());
    if (kept_.empty()) return 0;
    kept_parts_ = group_.scatter(
        kUploading, [] { return true; }, [&](const auto&) { return parts_by_rank(earlier); });
    return kept_bytes;
  }

  FinishedUploads run() {
    if (owners_) {
      files_ = group_.reduce(
          kUploading, [&] { return begin_own(); },
          [](BegunFiles& all, BegunFiles later) { all.merge(later); });
    } else {
      group_.together(kUploading, [&] { files_ = begin_own(); });
    }
    std::map<int, PatchesByFile> outgoing;
    group_.together(kUploading, [&] { outgoing = fill(); });
    const auto finish_own = [&] {
      if (owners_) outgoing = group_.send_to_peers(kUploading, std::move(outgoing));
      return complete_parts(outgoing);
    };
    FinishedUploads on_root;
    group_.reduce(kUploading, finish_own, merge_receipts,
                  [&](FinishedUploads&& all) { on_root = std::move(all); });
    return on_root;
  }

 private:
  struct Share {
    std::unique_ptr<PartSink> sink;
    std::unique_ptr<FileParts> parts;
    /// Of the parts that are on their way.
    FileParts::Sums unnoted;
  };
  using SentParts = std::map<std::size_t, std::map<std::int64_t, SentPart>>;

  std::int64_t memory() const { return layouts_.job.engine().options().memory; }

  KeptUploads confirm(const std::map<std::size_t, BegunUpload>& earlier) {
    KeptUploads kept;
    std::vector<std::size_t> indexes;
    for (const auto& [index, begun] : earlier) {
      kept[index].upload = begun.upload;
      indexes.push_back(index);
    }
    overlap_requests(layouts_.request.path, indexes.size(), [&](std::size_t i) {
      const auto& [upload, parts] = earlier.at(indexes[i]);
      std::map<std::int64_t, std::string> receipts;
      for (const auto& [number, part] : parts) receipts[number] = part.receipt;
      std::vector<std::int64_t>& numbers = kept.at(indexes[i]).parts;
      for (const auto& part : uploads_.confirm_parts(upload, receipts))
        numbers.push_back(part.first);
      if (numbers.empty()) uploads_.abort(upload);
    });
    std::erase_if(kept, [](const auto& one) { return one.second.parts.empty(); });
    return kept;
  }

  std::vector<SentParts> parts_by_rank(std::map<std::size_t, BegunUpload>& earlier) const {
    std::vector<SentParts> by_rank(group_.size());
    for (const auto& [index, kept] : kept_) {
      for (const std::int64_t number : kept.parts) {
        const std::size_t owner =
            owners_ ? owners_->owner_of_part(index, number) : index % by_rank.size();
        by_rank.at(owner)[index].insert(earlier.at(index).parts.extract(number));
      }
    }
    return by_rank;
  }

  void take_kept_parts(std::size_t index, FileParts& parts) {
    FileParts::Sums sums;
    for (auto& [number, part] : kept_parts_[index]) {
      files_.at(index).upload.receipts[number] = std::move(part.receipt);
      sums[number] = std::move(part.sums);
    }
    parts.resume(std::move(sums));
  }

  void note_arrived_parts(ProgressNotes& notes) {
    for (auto& [index, share] : shares_) {
      share.unnoted.merge(share.parts->take_sums());
      if (share.unnoted.empty()) continue;
      const Upload& upload = files_.at(index).upload;
      notes.upload(index, upload);
      for (auto& [number, sums] : std::exchange(share.unnoted, {})) {
        std::string receipt = uploader_.receipt(upload, number);
        if (receipt.empty()) {
          share.unnoted[number] = std::move(sums);
        } else {
          notes.part(index, number, {std::move(receipt), std::move(sums)});
        }
      }
    }
  }

  BegunFiles begin_own() {
    BegunFiles own;
    std::vector<BegunFile*> to_begin;
    for (const std::size_t index : layouts_.own_files()) {
      const FileLayout& layout = layouts_.of(index);
      if (const auto kept = kept_.find(index); kept != kept_.end()) {
        own[index] = {layout.path, layout.size, kept->second.upload};
      } else if (layout.size > 0) {
        to_begin.push_back(&(own[index] = {layout.path, layout.size}));
      }
    }
    overlap_requests(layouts_.request.path, to_begin.size(), [&](std::size_t i) {
      to_begin[i]->upload = uploads_.begin(layouts_.writer.upload_path(to_begin[i]->path));
    });
    return own;
  }

  std::map<int, PatchesByFile> fill() {
    for (auto& [index, file] : files_) {
      const std::int64_t count = count_parts(file.size);
      const std::int64_t first = owners_ ? owners_->first_part(index, group_.rank()) : 0;
      const std::int64_t end = owners_ ? owners_->first_part(index, group_.rank() + 1) : count;
      if (first == end) continue;
      file.upload.receipts.resize(count);
      Share& share = shares_[index];
      share.sink = uploader_.sink_for(file.upload);
      share.parts =
          std::make_unique<FileParts>(Uploads::part_size(file.size), first, end, *share.sink);
      if (resumer_.is_active()) take_kept_parts(index, *share.parts);
    }
    const auto sources = [&](const Job::Stream& preview) {
      for (const auto& [index, share] : shares_) share.parts->preview(layouts_.of(index), preview);
    };
    std::map<int, PatchesByFile> outgoing;
    const auto fill_shares = [&](const Job::Stream& stream) {
      for (auto& [index, share] : shares_) {
        for (auto& [offset, bytes] : share.parts->fill(layouts_.of(index), stream, memory() / 2)) {
          const int owner = owners_ ? owners_->owner(index, offset) : group_.rank();
          outgoing[owner][index][offset] = std::move(bytes);
        }
        resumer_.bytes_kept += share.parts->bytes_kept();
      }
    };
    resumer_.with_streams(layouts_, sources, fill_shares,
                          std::bind_front(&RankUploads::note_arrived_parts, this));
    return outgoing;
  }

  FinishedUploads complete_parts(const std::map<int, PatchesByFile>& incoming) {
    PatchesByFile patches;
    for (const auto& [sender, by_file] : incoming) {
      for (const auto& [index, some] : by_file) merge_patches(patches[index], some);
    }
    for (auto& [index, share] : shares_) share.parts->complete(patches[index]);
    uploader_.wait();

    // With thousands of files, rank 0 should not have to complete those that nobody looks at yet.
    FinishedUploads for_root;
    std::vector<Upload> own;
    for (const auto& [index, share] : shares_) {
      BegunFile& file = files_.at(index);
      if (!owners_ && file.upload.path == file.path) {
        own.push_back(file.upload);
        file.upload.receipts.clear();
        if (!file.upload.may_have_twin) continue;
      }
      for_root[file.path] = std::move(file.upload);
    }
    overlap_requests(layouts_.request.path, own.size(),
                     [&](std::size_t i) { uploads_.complete(own[i], /*replace=*/true); });
    return for_root;
  }

  static void merge_receipts(FinishedUploads& all, FinishedUploads later) {
    all.merge(later);
    for (auto& [path, upload] : later) {
      std::vector<std::string>& receipts = all.at(path).receipts;
      for (std::size_t i = 0; i < receipts.size(); ++i) receipts[i] += upload.receipts[i];
    }
  }

  RankLayouts& layouts_;
  Resumer& resumer_;
  Communicator& group_ = layouts_.job.group();
  Uploads& uploads_;
  KeptUploads kept_;
  /// Those that fall to this rank.
  SentParts kept_parts_;
  /// None if each file's owner has all its parts.
  std::optional<PartOwners> owners_;
  BegunFiles files_;
  std::map<std::size_t, Share> shares_;
  PartUploader uploader_;  // Last, since its threads use the files.
};

}  // namespace

FinishedUploads upload_files(RankLayouts& layouts, Resumer& resumer, Uploads& uploads,
                             const std::vector<std::int64_t>& sizes,
                             std::atomic<std::int64_t>& uploaded) {
  RankUploads own(layouts, resumer, uploads, uploaded);
  const std::int64_t kept = own.deal_out(sizes);
  if (layouts.job.group().rank() == 0) uploaded += kept;
  return own.run();
}

}  // namespace shardwright
