#include "runtime/engine/exchange/copies.h"

#include <algorithm>
#include <map>
#include <unordered_set>

#include "shard/binary.h"
#include "shard/crc.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

constexpr std::string_view kComparingCopies = "comparing the hosts' copies of the files";
constexpr std::int64_t kSamples = 256;
constexpr std::int64_t kSampleSize = 4096;
constexpr std::int64_t kSumStep = std::int64_t{256} << 10;

// How one rank sees a file. Ranks with the same version see the same copy.
struct Sighting {
  std::uint64_t rank = 0;
  std::uint64_t version = 0;
  bool needs_whole = false;
};

using Sightings = std::map<std::string_view, std::vector<Sighting>>;

// A stretch of a copy, or its samples.
struct CopySum {
  std::uint32_t crc = 0;
  std::int64_t size = 0;
  friend bool operator==(const CopySum&, const CopySum&) = default;
};

void put_sighting(BinaryWriter& out, std::string_view path, const Sighting& sighting) {
  out.text(path);
  out.number(sighting.rank);
  out.number(sighting.version);
  out.fixed(sighting.needs_whole);
}

void add_sightings(std::string_view encoded, Sightings& sightings) {
  for (BinaryReader in(encoded); !in.done();) {
    std::vector<Sighting>& of_file = sightings[in.text()];
    of_file.push_back({in.number(), in.number(), in.fixed<bool>()});
  }
}

// On a shared file system all ranks see one version of each file, and this is empty.
std::string keep_copied_files(std::vector<std::string>& messages) {
  Sightings all;
  for (const std::string& message : messages) add_sightings(message, all);
  BinaryWriter out;
  for (const auto& [path, seen] : all) {
    if (std::ranges::count(seen, seen[0].version, &Sighting::version) == std::ssize(seen)) continue;
    for (const Sighting& sighting : seen) put_sighting(out, path, sighting);
  }
  return out.take();
}

CopySum sum_samples(const File& file) {
  const std::int64_t step = std::max(kSampleSize, file.size() / kSamples);
  CopySum sum{0, file.size()};
  for (std::int64_t end = file.size(); end > 0; end -= step) {
    const std::int64_t size = std::min(end, kSampleSize);
    sum.crc = crc32_of(bytes_of(file.read_string(end - size, size)), sum.crc);
  }
  return sum;
}

CopySum sum_share(const File& file, std::int64_t index, std::int64_t shares, Communicator& group) {
  const std::int64_t share = (file.size() + shares - 1) / shares;
  const std::int64_t begin = std::min(index * share, file.size());
  CopySum sum{0, std::min(share, file.size() - begin)};
  std::vector<std::byte> buffer(kSumStep);
  for (std::int64_t done = 0; done < sum.size; done += kSumStep) {
    const std::span<std::byte> bytes = std::span(buffer).first(std::min(kSumStep, sum.size - done));
    file.read(begin + done, bytes);
    sum.crc = crc32_of(bytes, sum.crc);
    group.pulse();
  }
  return sum;
}

// The ranks that see one copy divide it among them, in their order.
std::string sum_own_copies(const Sightings& copied, Stores stores, Communicator& group) {
  BinaryWriter out;
  for (const auto& [path, seen] : copied) {
    const auto own =
        std::ranges::find(seen, static_cast<std::uint64_t>(group.rank()), &Sighting::rank);
    if (own == seen.end()) continue;
    const auto index = std::ranges::count(seen.begin(), own, own->version, &Sighting::version);
    const auto file = stores.at(std::string(path)).open(std::string(path));
    CopySum sum;
    if (std::ranges::any_of(seen, &Sighting::needs_whole)) {
      sum = sum_share(*file, index, std::ranges::count(seen, own->version, &Sighting::version),
                      group);
    } else if (index == 0) {
      sum = sum_samples(*file);
    }
    out.fixed(sum.crc);
    out.integer(sum.size);
    group.pulse();
  }
  return out.take();
}

void require_equal_sums(const Sightings& copied, const std::vector<std::string>& messages) {
  std::vector<BinaryReader> of_ranks(messages.begin(), messages.end());
  for (const auto& [path, seen] : copied) {
    std::map<std::uint64_t, CopySum> by_version;
    for (const Sighting& sighting : seen) {
      BinaryReader& in = of_ranks[sighting.rank];
      const CopySum part{in.fixed<std::uint32_t>(), in.integer()};
      CopySum& sum = by_version[sighting.version];
      sum = {crc32_join(sum.crc, part.crc, part.size), sum.size + part.size};
    }
    for (const Sighting& other : seen) {
      if (by_version[other.version] == by_version[seen[0].version]) continue;
      fail<FormatError>("{}: ranks {} and {} see different files at this path", printable(path),
                        seen[0].rank, other.rank);
    }
  }
}

}  // namespace

void require_equal_copies(Communicator& group, Stores stores, Engine& engine,
                          const std::vector<Piece>& pieces) {
  const auto list_versions = [&] {
    BinaryWriter out;
    std::unordered_set<const SourceFile*> seen{nullptr};
    std::unordered_set<std::string_view> paths;
    for (const Piece& piece : pieces) {
      const SourceFile* source = piece.source.file.get();
      if (!seen.insert(source).second || !paths.insert(source->path).second) continue;
      if (stores.at(source->path).kind(source->path) == PathKind::missing) continue;
      // The file itself, and not what a compressed record in it decodes to.
      const auto file = engine.open({source->path, source->version});
      // Mounts of one remote file may give it different versions, though it is no copy.
      const bool needs_whole = engine.verifies() && file->is_local() &&
                               piece.source.checksum.kind == Checksum::Kind::none;
      put_sighting(out, source->path,
                   {static_cast<std::uint64_t>(group.rank()), file->version(), needs_whole});
    }
    return out.take();
  };
  const std::string encoded = group.round(kComparingCopies, list_versions, keep_copied_files);
  if (encoded.empty()) return;

  Sightings copied;
  add_sightings(encoded, copied);
  group.round(
      kComparingCopies, [&] { return sum_own_copies(copied, stores, group); },
      [&](std::vector<std::string>& sums) {
        require_equal_sums(copied, sums);
        return std::string();
      });
}

}  // namespace shardwright
