#include "runtime/jobs/open/pooled_store.h"

#include <algorithm>
#include <set>

#include "shard/binary.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

// The rank of the first answer that is not empty. All others are empty or start as it does.
std::size_t first_of_equal(const std::vector<std::string>& answers, std::size_t compared,
                           const std::string& path) {
  std::size_t first = answers.size();
  for (std::size_t rank = 0; rank < answers.size(); ++rank) {
    if (answers[rank].empty()) continue;
    if (first == answers.size()) first = rank;
    if (answers[rank].compare(0, compared, answers[first], 0, compared) == 0) continue;
    fail<FormatError>("{}: ranks {} and {} see different files at this path", printable(path),
                      first, rank);
  }
  return first;
}

class PooledFile final : public File {
 public:
  /// `own` is null on a rank that cannot see it.
  PooledFile(Communicator& group, std::string path, std::unique_ptr<File> own, std::int64_t size,
             int server)
      : group_(group), path_(std::move(path)), own_(std::move(own)), size_(size), server_(server) {}

  const std::string& path() const override { return path_; }
  std::int64_t size() const override { return size_; }
  std::uint64_t version() const override { return own_ ? own_->version() : 0; }

  void read(std::int64_t offset, std::span<std::byte> out) const override {
    require_range(offset, std::ssize(out));
    const auto answer = [&] {
      if (!own_) return std::string();
      const std::string bytes = own_->read_string(offset, std::ssize(out));
      return digest_of(bytes) + (group_.rank() == server_ ? bytes : "");
    };
    const std::string bytes =
        group_.round(kOpening, answer, [&](std::vector<std::string>& answers) {
          return answers[first_of_equal(answers, sizeof(std::size_t), path_)].substr(
              sizeof(std::size_t));
        });
    std::copy_n(bytes_of(bytes).begin(), out.size(), out.begin());
  }

 private:
  Communicator& group_;
  std::string path_;
  std::unique_ptr<File> own_;
  std::int64_t size_;
  int server_;
};

}  // namespace

PathKind PooledStore::kind(const std::string& path) {
  const auto answer = [&] {
    const PathKind own = own_.kind(path);
    return own == PathKind::missing ? std::string() : encode_fixed(own);
  };
  const std::string found = group_.round(kOpening, answer, [&](std::vector<std::string>& kinds) {
    const std::size_t first = first_of_equal(kinds, sizeof(PathKind), path);
    return first < kinds.size() ? kinds[first] : encode_fixed(PathKind::missing);
  });
  return BinaryReader(found).fixed<PathKind>();
}

std::vector<std::string> PooledStore::list(const std::string& directory) {
  const bool is_missing = kind(directory) == PathKind::missing;
  std::set<std::string> names;
  for (const std::string& encoded : group_.all_gather(kOpening, [&] {
         BinaryWriter out;
         if (is_missing || own_.kind(directory) != PathKind::missing) {
           for (const std::string& name : own_.list(directory)) out.text(name);
         }
         return out.take();
       })) {
    for (BinaryReader in(encoded); !in.done();) names.emplace(in.text());
  }
  return {names.begin(), names.end()};
}

std::unique_ptr<File> PooledStore::open(const std::string& path) {
  // If no rank has it, each gets the usual error from its own door.
  const bool is_missing = kind(path) == PathKind::missing;
  std::unique_ptr<File> own;
  const auto answer = [&] {
    if (is_missing || own_.kind(path) != PathKind::missing) own = own_.open(path);
    return own ? encode_fixed(own->size()) : std::string();
  };
  const std::string found = group_.round(kOpening, answer, [&](std::vector<std::string>& sizes) {
    const std::size_t first = first_of_equal(sizes, sizeof(std::int64_t), path);
    if (first == sizes.size())
      fail<IoError>("{}: removed while it was being opened", printable(path));
    return sizes[first] + encode_fixed(static_cast<int>(first));
  });
  BinaryReader in(found);
  const auto size = in.fixed<std::int64_t>();
  return std::make_unique<PooledFile>(group_, path, std::move(own), size, in.fixed<int>());
}

}  // namespace shardwright
