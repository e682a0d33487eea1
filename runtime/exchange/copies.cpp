#include "runtime/exchange/copies.h"

#include <algorithm>
#include <map>
#include <unordered_set>

#include "shard/binary.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

constexpr std::string_view kComparingCopies = "comparing the hosts' copies of the files";
constexpr std::int64_t kSamples = 256;
constexpr std::int64_t kSampleSize = 4096;

std::uint64_t fingerprint(const File& file) {
  const std::int64_t step = std::max(kSampleSize, file.size() / kSamples);
  std::string samples = encode_fixed(file.size());
  for (std::int64_t end = file.size(); end > 0; end -= step) {
    samples +=
        file.read_string(std::max<std::int64_t>(end - kSampleSize, 0), std::min(end, kSampleSize));
  }
  return std::hash<std::string>()(samples);
}

// Each message has paths with a number for each. Calls `differ` where two ranks' numbers do.
void compare(const std::vector<std::string>& messages,
             const std::function<void(std::string_view, std::size_t, std::size_t)>& differ) {
  std::unordered_map<std::string_view, std::pair<std::size_t, std::uint64_t>> first_seen;
  for (std::size_t rank = 0; rank < messages.size(); ++rank) {
    for (BinaryReader in(messages[rank]); !in.done();) {
      const std::string_view path = in.text();
      const std::uint64_t number = in.number();
      const auto& first = first_seen.try_emplace(path, rank, number).first->second;
      if (first.second != number) differ(path, first.first, rank);
    }
  }
}

}  // namespace

void require_equal_copies(Communicator& group, FileSystem& files, Engine& engine,
                          const std::vector<Piece>& pieces) {
  std::map<std::string_view, const SourceFile*> visible;
  const auto list_versions = [&] {
    BinaryWriter out;
    std::unordered_set<const SourceFile*> seen{nullptr};
    for (const Piece& piece : pieces) {
      const SourceFile* file = piece.source.file.get();
      if (!seen.insert(file).second || files.kind(file->path) == PathKind::missing) continue;
      if (!visible.emplace(file->path, file).second) continue;
      out.text(file->path);
      out.number(engine.open(*file)->version());
    }
    return out.take();
  };
  // On a shared file system all see one version, and nothing more is read.
  const std::string copied =
      group.round(kComparingCopies, list_versions, [](std::vector<std::string>& versions) {
        std::unordered_set<std::string_view> listed;
        BinaryWriter out;
        compare(versions, [&](std::string_view path, std::size_t, std::size_t) {
          if (listed.insert(path).second) out.text(path);
        });
        return out.take();
      });
  if (copied.empty()) return;

  const auto take_samples = [&] {
    BinaryWriter out;
    for (BinaryReader in(copied); !in.done();) {
      const auto own = visible.find(in.text());
      if (own == visible.end()) continue;
      out.text(own->first);
      out.number(fingerprint(*files.open(own->second->path)));
      group.pulse();
    }
    return out.take();
  };
  group.round(kComparingCopies, take_samples, [](std::vector<std::string>& fingerprints) {
    compare(fingerprints, [](std::string_view path, std::size_t first, std::size_t second) {
      fail<FormatError>("{}: ranks {} and {} see different files at this path", printable(path),
                        first, second);
    });
    return std::string();
  });
}

}  // namespace shardwright
