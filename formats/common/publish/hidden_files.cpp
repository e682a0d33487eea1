#include "formats/common/publish/hidden_files.h"

#include <algorithm>
#include <charconv>

#include "formats/common/publish/publication.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

constexpr std::string_view kHiddenPrefix = ".shardwright-";

// None unless it is a directory itself, since a link could lead to anybody's files.
std::vector<std::string> paths_below(Store& files, const std::string& path) {
  if (files.kind(path) != PathKind::directory || files.examine(path).is_link) return {};
  std::vector<std::string> paths = files.list(path);
  for (std::string& name : paths) name = path_inside(path, name, path);
  return paths;
}

}  // namespace

std::optional<std::uint64_t> HiddenFiles::owner_of(std::string_view name) {
  if (!name.starts_with(kHiddenPrefix)) return std::nullopt;
  name.remove_prefix(kHiddenPrefix.size());
  std::uint64_t id = 0;
  std::from_chars(name.data(), name.data() + name.size(), id, 16);
  return name.starts_with(id_text(id) + '.') ? std::optional(id) : std::nullopt;
}

std::string HiddenFiles::path(std::string_view suffix) const {
  return path_inside(directory_, fmt::format("{}{}.{}", kHiddenPrefix, id_text(id_), suffix),
                     directory_);
}

std::vector<std::string> HiddenFiles::paths(Store& files) const {
  std::vector<std::string> own;
  for (const std::string& name : files.list(directory_)) {
    if (owner_of(name) == id_) own.push_back(path_inside(directory_, name, directory_));
  }
  return own;
}

void HiddenFiles::unlock(Store& files) noexcept try {
  lock_.remove(files);
} catch (const std::exception&) {
  // The next write removes it.
}

void HiddenFiles::remove_all(Store& files) {
  for (const std::string& own : paths(files)) {
    // Version 0.1 could leave a user's files in a directory of this name.
    if (own == path("lock") || (own == path("tmp") && files.kind(own) == PathKind::directory))
      continue;
    for (const std::string& inner : paths_below(files, own)) {
      // The only folder that a write makes or replaces holds chat templates.
      for (const std::string& deeper : paths_below(files, inner)) {
        if (deeper.ends_with(".jinja")) files.remove(deeper);
      }
      files.remove(inner);
    }
    files.remove(own);
  }
  unlock(files);
}

bool HiddenFiles::take_over(Store& files, bool has_more_than_lock) {
  return lock_.take_over(files, has_more_than_lock, [&] {
    std::int64_t latest = 0;
    for (const std::string& name : files.list(directory_)) {
      // A native checkpoint's data files have the id in their names too.
      if (name.find(id_text(id_)) == std::string::npos) continue;
      const std::string own = path_inside(directory_, name, directory_);
      latest = std::max(latest, files.examine(own).modified);
      for (const std::string& inner : paths_below(files, own))
        latest = std::max(latest, files.examine(inner).modified);
    }
    return latest;
  });
}

DirectoryLock::DirectoryLock(Store& files, const std::string& directory)
    : files_(files),
      directory_(directory),
      path_(HiddenFiles(directory, kId).path("lock")),
      lock_(wait_for_lock(files, path_)) {}

DirectoryLock::~DirectoryLock() { remove_quietly(files_, {path_}); }

std::vector<std::string> without_bookkeeping(std::vector<std::string> names) {
  std::erase_if(names, [](const std::string& name) {
    // NFS and FUSE keep a removed file under the last two names while it is open.
    return HiddenFiles::owner_of(name) || name == "lost+found" || name.starts_with(".nfs") ||
           name.starts_with(".fuse_hidden");
  });
  return names;
}

}  // namespace shardwright
