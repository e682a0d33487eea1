#include "runtime/jobs/open/pooled_store.h"

#include <algorithm>
#include <set>

#include "shard/binary.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

// What the lowest rank that sees a path has found there.
template <class Fact>
struct Sighting {
  /// -1 if no rank sees it.
  int rank = -1;
  /// All that see the path must agree on this.
  Fact fact{};
  /// Only that rank needs to send this.
  std::string bytes;
};

// Collective.
template <class Fact>
Sighting<Fact> first_sighting(Communicator& group, const std::string& path,
                              const std::function<Sighting<Fact>()>& look) {
  return group.reduce(kOpening, look, [&](Sighting<Fact>& first, Sighting<Fact>&& later) {
    if (first.rank < 0) {
      first = std::move(later);
    } else if (later.rank >= 0 && later.fact != first.fact) {
      fail<FormatError>("{}: ranks {} and {} see different files at this path", printable(path),
                        first.rank, later.rank);
    }
  });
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
  // Each read is collective.
  RequestLimits request_limits() const override { return {}; }

  void read(std::int64_t offset, std::span<std::byte> out) const override {
    require_range(offset, std::ssize(out));
    const auto found = first_sighting<std::string>(group_, path_, [&]() -> Sighting<std::string> {
      if (!own_) return {};
      const std::string bytes = own_->read_string(offset, std::ssize(out));
      return {group_.rank(), digest_of(bytes), group_.rank() == server_ ? bytes : ""};
    });
    std::copy_n(bytes_of(found.bytes).begin(), out.size(), out.begin());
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
  const auto found = first_sighting<PathKind>(group_, path, [&]() -> Sighting<PathKind> {
    const PathKind own = own_.kind(path);
    return {own == PathKind::missing ? -1 : group_.rank(), own};
  });
  return found.fact;
}

std::vector<std::string> PooledStore::list(const std::string& directory) {
  const bool is_missing = kind(directory) == PathKind::missing;
  const auto list_own = [&] {
    if (!is_missing && own_.kind(directory) == PathKind::missing) return std::set<std::string>();
    const std::vector<std::string> own = own_.list(directory);
    return std::set(own.begin(), own.end());
  };
  const std::set<std::string> names =
      group_.reduce(kOpening, list_own, [](auto& all, auto later) { all.merge(later); });
  return {names.begin(), names.end()};
}

std::unique_ptr<File> PooledStore::open(const std::string& path) {
  // If no rank has it, each gets the usual error from its own store.
  const bool is_missing = kind(path) == PathKind::missing;
  std::unique_ptr<File> own;
  const auto found = first_sighting<std::int64_t>(group_, path, [&]() -> Sighting<std::int64_t> {
    if (!is_missing && own_.kind(path) == PathKind::missing) return {};
    own = own_.open(path);
    return {group_.rank(), own->size()};
  });
  if (found.rank < 0) fail<IoError>("{}: removed while it was being opened", printable(path));
  return std::make_unique<PooledFile>(group_, path, std::move(own), found.fact, found.rank);
}

}  // namespace shardwright
