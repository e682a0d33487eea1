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

std::string HiddenFiles::name(std::uint64_t id, std::string_view suffix) {
  return fmt::format("{}{}.{}", kHiddenPrefix, id_text(id), suffix);
}

std::vector<std::string> HiddenFiles::names_in(Store& files, const std::string& directory) {
  return files.list_starting(directory, kHiddenPrefix);
}

std::string HiddenFiles::path(std::string_view suffix) const {
  return path_inside(directory_, name(id_, suffix), directory_);
}

std::vector<std::string> HiddenFiles::paths(Store& files) const {
  std::vector<std::string> own;
  for (const std::string& name : names_in(files, directory_)) {
    if (owner_of(name) == id_) own.push_back(path_inside(directory_, name, directory_));
  }
  // A plan is judged by where its files are, so it must not outlast any of them.
  std::stable_partition(own.begin(), own.end(),
                        [&](auto& one) { return one == path(kPlanSuffix); });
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
    const std::vector<std::string> inner = paths_below(files, own);
    overlap_requests(own, inner.size(), [&](std::size_t i) {
      // The only folder that a write makes or replaces holds chat templates.
      for (const std::string& deeper : paths_below(files, inner[i])) {
        if (deeper.ends_with(".jinja")) files.remove(deeper);
      }
      files.remove(inner[i]);
    });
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

std::vector<std::string> without_bookkeeping(std::vector<std::string> names) {
  std::erase_if(names, [](const std::string& name) {
    // NFS and FUSE keep a removed file under the last two names while it is open.
    return HiddenFiles::owner_of(name) || name == "lost+found" || name.starts_with(".nfs") ||
           name.starts_with(".fuse_hidden");
  });
  return names;
}

}  // namespace shardwright
