#include "runtime/jobs/open/open_folder.h"

#include <algorithm>
#include <utility>

#include "formats/store/paths.h"
#include "runtime/jobs/open/pooled_store.h"
#include "runtime/jobs/open/read_once.h"

namespace shardwright {
namespace {

// Opening a checkpoint and finding its companions ask about the same paths several times, and on
// slow storage each question costs a round trip. For one thread.
class RememberingStore final : public ForwardingStore {
 public:
  using ForwardingStore::ForwardingStore;

  PathKind kind(const std::string& path) override {
    return kinds_.contains(path) ? kinds_[path] : kinds_[path] = ForwardingStore::kind(path);
  }
  std::vector<std::string> list(const std::string& path) override {
    return names_.contains(path) ? names_[path] : names_[path] = ForwardingStore::list(path);
  }

 private:
  std::map<std::string, PathKind> kinds_;
  std::map<std::string, std::vector<std::string>> names_;
};

// Ranks that give different paths must not walk a folder together. The job refuses them later.
bool is_one_directory(Communicator& group, Store& files, const std::string& path) {
  bool sees_it = false;
  const auto look = [&] {
    sees_it = files.kind(expand_path(path)) == PathKind::directory;
    return path;
  };
  return group.agree(kOpening, look) && group.any(kOpening, sees_it);
}

// Collective. Has every rank run `look` on the files that any rank sees at `path`.
void with_pooled_files(Job& job, Store& own, const std::string& path,
                       const std::function<void(Store&)>& look) {
  if (names_url(path)) return read_once(job, [&](const OpenContext& once) { look(once.files); });
  PooledStore pooled(job.group(), own);
  look(pooled);
}

// As rank 0 sees it, so that all ranks keep the same list.
void drop_companion_at(Communicator& group, const std::string& path,
                       std::vector<Companion>& companions) {
  if (companions.empty()) return;
  const std::string name = group.on_root(kOpening, [&] {
    const auto same = std::ranges::find_if(
        companions, [&](const Companion& one) { return is_same_file(one.path, path); });
    return same != companions.end() ? same->name : "";
  });
  std::erase_if(companions, [&](const Companion& one) { return one.name == name; });
}

}  // namespace

OpenedFolder open_folder_together(Job& job, const std::string& path,
                                  const std::string& other_operand, StepScope scope) {
  Communicator& group = job.group();
  RememberingStore files(job.stores().files());
  FileVersions earlier = std::exchange(job.versions, {});
  OpenedFolder folder;
  folder.catalog = open_together(job, files, path, scope);
  std::set<std::string> opened;
  for (const auto& file : job.versions) opened.insert(file.first);
  job.versions.merge(earlier);
  if (!is_one_directory(group, files, path)) return folder;
  with_pooled_files(job, files, path, [&](Store& pooled) {
    folder.companions = find_companions(pooled, folder.catalog, opened);
  });
  drop_companion_at(group, other_operand, folder.companions);
  return folder;
}

Catalog open_companion_together(Job& job, const Companion& companion) {
  if (companion.kind == Companion::Kind::checkpoint) return open_together(job, companion.path);
  Catalog catalog;
  with_pooled_files(job, job.stores().files(), companion.path,
                    [&](Store& pooled) { catalog = open_plain_companion(pooled, companion); });
  return catalog;
}

}  // namespace shardwright
