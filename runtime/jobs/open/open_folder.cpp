#include "runtime/jobs/open/open_folder.h"

#include <algorithm>
#include <filesystem>
#include <utility>

#include "formats/store/paths.h"
#include "runtime/jobs/open/pooled_store.h"
#include "shard/binary.h"

namespace shardwright {
namespace {

// Ranks that give different paths must not walk a folder together. The job refuses them later.
bool is_one_directory(Communicator& group, Store& files, const std::string& path) {
  const auto answer = [&] {
    return (files.kind(expand_path(path)) == PathKind::directory ? "d" : "-") + path;
  };
  const auto decide = [](std::vector<std::string>& answers) {
    const bool any_sees_it = std::ranges::any_of(answers, [](auto& own) { return own[0] == 'd'; });
    for (std::string& own : answers) own.erase(0, 1);
    return std::string(any_sees_it && all_alike(answers) ? "yes" : "");
  };
  return !group.round(kOpening, answer, decide).empty();
}

// As rank 0 sees it, so that all ranks keep the same list.
void drop_companion_at(Communicator& group, const std::string& path,
                       std::vector<Companion>& companions) {
  if (companions.empty()) return;
  const std::string name = group.round(
      kOpening, [] { return std::string(); },
      [&](std::vector<std::string>&) {
        const auto same = std::ranges::find_if(
            companions, [&](const Companion& one) { return is_same_place(one.path, path); });
        return same != companions.end() ? same->name : "";
      });
  std::erase_if(companions, [&](const Companion& one) { return one.name == name; });
}

}  // namespace

OpenedFolder open_folder_together(Job& job, const std::string& path,
                                  const std::string& other_operand) {
  Communicator& group = job.group();
  Store& files = job.stores().at(path);
  FileVersions earlier = std::exchange(job.versions, {});
  OpenedFolder folder;
  folder.catalog = open_together(job, path);
  std::set<std::string> opened;
  for (const auto& file : job.versions) opened.insert(file.first);
  job.versions.merge(earlier);
  if (!is_one_directory(group, files, path)) return folder;
  PooledStore pooled(group, files);
  folder.companions = find_companions(pooled, folder.catalog, opened);
  drop_companion_at(group, other_operand, folder.companions);
  return folder;
}

Catalog open_companion_together(Job& job, const Companion& companion) {
  if (companion.kind == Companion::Kind::checkpoint) return open_together(job, companion.path);
  PooledStore pooled(job.group(), job.stores().at(companion.path));
  return open_plain_companion(pooled, companion);
}

bool is_same_place(const std::string& first, const std::string& second) {
  std::error_code missing;
  return std::filesystem::equivalent(expand_path(first), expand_path(second), missing);
}

}  // namespace shardwright
