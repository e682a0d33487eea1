#include "runtime/engine/sound_copies.h"

#include <algorithm>
#include <cstring>

#include "runtime/engine/local/sum_table.h"
#include "shard/crc.h"
#include "shard/fail.h"
#include "shard/show.h"

namespace shardwright {
namespace {

constexpr std::string_view kCheckingCopies = "looking for sound copies";
constexpr std::int64_t kCheckedAtOnce = std::int64_t{4} << 20;

struct CheckedCopy {
  int rank = 0;
  std::string host;
  /// The ends of the runs of bad blocks, by their starts.
  std::map<std::int64_t, std::int64_t> bad;
  std::int64_t bad_bytes = 0;
  /// The first error of the storage.
  std::string error;

  void add_bad(std::int64_t begin, std::int64_t end) {
    const bool continues = !bad.empty() && bad.rbegin()->second == begin;
    (continues ? bad.rbegin()->second : bad[begin]) = end;
    bad_bytes += end - begin;
  }
  bool is_bad(std::int64_t offset) const {
    const auto after = bad.upper_bound(offset);
    return after != bad.begin() && std::prev(after)->second > offset;
  }
};
// By path.
using CheckedCopies = std::map<std::string, std::vector<CheckedCopy>>;

void check_blocks(const File& file, const Checksum& checksum, std::int64_t begin, std::int64_t end,
                  CheckedCopy& copy) {
  const std::int64_t block = checksum.block_size;
  std::string bytes;
  std::vector<std::uint32_t> sums((end - begin + block - 1) / block);
  try {
    file.read(place_of_sum(checksum, begin), std::as_writable_bytes(std::span(sums)));
    bytes = file.read_string(begin, end - begin);
  } catch (const Error& error) {
    // A bad sector, or the end of a file that was cut short, spoils only some of the blocks.
    if (sums.size() > 1) {
      for (std::int64_t at = begin; at < end; at += block)
        check_blocks(file, checksum, at, std::min(at + block, end), copy);
      return;
    }
    if (copy.error.empty() && dynamic_cast<const IoError*>(&error) != nullptr)
      copy.error = error.what();
    return copy.add_bad(begin, end);
  }
  for (std::int64_t at = begin; at < end; at += block) {
    const std::int64_t size = std::min(block, end - at);
    if (block_crc(checksum.salt, at, bytes_of(bytes).subspan(at - begin, size)) !=
        sums[(at - begin) / block])
      copy.add_bad(at, at + size);
  }
}

// A disk that has failed cannot even say which files it lacks.
bool may_hold(Store& files, const std::string& path) try {
  return files.kind(path) != PathKind::missing;
} catch (const IoError&) {
  return true;
}

CheckedCopy check_copy(Communicator& group, Store& files, const std::string& path,
                       const std::vector<Checksum>& checksums) {
  CheckedCopy copy{group.rank(), group.host()};
  std::unique_ptr<File> file;
  try {
    file = files.open(path);
  } catch (const IoError& error) {
    copy.error = error.what();
    for (const Checksum& checksum : checksums) copy.add_bad(checksum.begin, checksum.end);
    return copy;
  }
  for (const Checksum& checksum : checksums) {
    for (std::int64_t at = checksum.begin; at < checksum.end; at += kCheckedAtOnce) {
      check_blocks(*file, checksum, at, std::min(at + kCheckedAtOnce, checksum.end), copy);
      group.pulse();
    }
  }
  return copy;
}

// Bytes that a rank is to read from its copy, for the one that stays in sight.
struct Donation {
  int rank = 0;
  std::string path;
  std::int64_t offset = 0;
  std::int64_t size = 0;
};

struct Verdict {
  SoundCopies copies;
  std::vector<Donation> donations;
  std::int64_t mended_bytes = 0;

  /// Returns why the file is lost; empty if it is not.
  std::string judge(const std::string& path, const std::vector<Checksum>& checksums,
                    const std::vector<CheckedCopy>& seen) {
    if (seen.empty()) return "is on none of the hosts";
    const CheckedCopy& best = *std::ranges::min_element(seen, {}, &CheckedCopy::bad_bytes);
    for (const CheckedCopy& copy : seen) {
      if (copy.bad.empty()) continue;
      if (&copy != &best) copies.hidden[path].insert(copy.host);
      copies.faults.push_back(fmt::format(
          "on {}, {}", printable(copy.host),
          copy.error.empty()
              ? fmt::format("{}: corrupt: {} from offset {} are damaged", printable(path),
                            format_bytes(copy.bad_bytes), copy.bad.begin()->first)
              : copy.error));
    }
    for (const Checksum& checksum : checksums) {
      for (std::int64_t at = checksum.begin; !best.bad.empty() && at < checksum.end;
           at += checksum.block_size) {
        if (!best.is_bad(at)) continue;
        const auto donor =
            std::ranges::find_if(seen, [&](const CheckedCopy& copy) { return !copy.is_bad(at); });
        if (donor == seen.end()) return fmt::format("has no sound copy of offset {}", at);
        const std::int64_t size = std::min(checksum.block_size, checksum.end - at);
        if ((mended_bytes += size) > kMostMendedBytes)
          return fmt::format("has damage in every copy, and over {} would have to be mended",
                             format_bytes(kMostMendedBytes));
        donations.push_back({donor->rank, path, at, size});
        donations.push_back({donor->rank, path, place_of_sum(checksum, at), kSumSize});
      }
    }
    return {};
  }
};

class MendedFile final : public File {
 public:
  MendedFile(std::unique_ptr<File> file, const Patches& patches)
      : file_(std::move(file)), patches_(patches) {}

  const std::string& path() const override { return file_->path(); }
  std::int64_t size() const override {
    const auto& [offset, bytes] = *patches_.rbegin();
    return std::max(file_->size(), offset + std::ssize(bytes));
  }
  std::uint64_t version() const override { return file_->version(); }
  bool is_local() const override { return file_->is_local(); }

  // What a patch covers is not read from the file, where it may be a bad sector.
  void read(std::int64_t offset, std::span<std::byte> out) const override {
    require_range(offset, std::ssize(out));
    while (!out.empty()) {
      const auto next = patches_.upper_bound(offset);
      std::span<const std::byte> patch;
      if (next != patches_.begin()) {
        const auto& [start, bytes] = *std::prev(next);
        patch = bytes_of(bytes).subspan(std::min(offset - start, std::ssize(bytes)));
      }
      std::int64_t count = std::ssize(out);
      if (!patch.empty()) {
        count = std::min(count, std::ssize(patch));
        std::memcpy(out.data(), patch.data(), count);
      } else {
        if (next != patches_.end()) count = std::min(count, next->first - offset);
        // Beyond the end of a file that was cut short, only padding has no patch.
        const std::int64_t stored = std::clamp<std::int64_t>(file_->size() - offset, 0, count);
        if (stored > 0) file_->read(offset, out.first(stored));
        std::ranges::fill(out.subspan(stored, count - stored), std::byte{});
      }
      offset += count;
      out = out.subspan(count);
    }
  }

 private:
  std::unique_ptr<File> file_;
  const Patches& patches_;
};

}  // namespace

SoundCopies find_sound_copies(Communicator& group, Store& files, int ranks_on_host,
                              const std::map<std::string, std::vector<Checksum>>& checksums) {
  const int local_rank = group.topology().local_rank;
  const auto check_own = [&] {
    CheckedCopies own;
    int seen = 0;
    for (const auto& [path, of_file] : checksums) {
      if (may_hold(files, path) && seen++ % ranks_on_host == local_rank)
        own[path].push_back(check_copy(group, files, path, of_file));
    }
    return own;
  };
  const auto unite = [](CheckedCopies& all, const CheckedCopies& later) {
    for (const auto& [path, seen] : later) std::ranges::copy(seen, std::back_inserter(all[path]));
  };
  Verdict verdict = group.reduce(kCheckingCopies, check_own, unite, [&](CheckedCopies&& all) {
    Verdict made;
    for (const auto& [path, of_file] : checksums) {
      const std::string loss = made.judge(path, of_file, all[path]);
      if (loss.empty()) continue;
      made.copies.loss = fmt::format("{}: {}", printable(path), loss);
      made.copies.may_pass = std::ranges::any_of(
          all[path], [](const CheckedCopy& copy) { return !copy.error.empty(); });
      made.donations.clear();
      break;
    }
    return made;
  });

  using ByPath = decltype(SoundCopies::patches);
  const auto donate = [&] {
    ByPath own;
    for (const auto& [rank, path, offset, size] : verdict.donations) {
      if (rank == group.rank()) own[path][offset] = files.open(path)->read_string(offset, size);
    }
    return own;
  };
  verdict.copies.patches = group.reduce(kCheckingCopies, donate, [](ByPath& all, ByPath&& later) {
    for (auto& [path, patches] : later) all[path].merge(patches);
  });
  return std::move(verdict.copies);
}

PathKind MendedStore::kind(const std::string& path) {
  const auto hosts = copies_.hidden.find(path);
  const bool is_hidden = hosts != copies_.hidden.end() && hosts->second.contains(host_);
  return is_hidden ? PathKind::missing : ForwardingStore::kind(path);
}

std::unique_ptr<File> MendedStore::open(const std::string& path) {
  std::unique_ptr<File> file = ForwardingStore::open(path);
  const auto patches = copies_.patches.find(path);
  if (patches == copies_.patches.end()) return file;
  return std::make_unique<MendedFile>(std::move(file), patches->second);
}

}  // namespace shardwright
