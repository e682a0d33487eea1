#include "runtime/checkpointer/folder/leftovers.h"

#include <algorithm>

#include "formats/common/publish/publication.h"
#include "formats/native/tables.h"
#include "runtime/checkpointer/folder/marked_steps.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

constexpr std::string_view kSaving = ".saving-";
constexpr std::string_view kRemoving = ".removing-";
constexpr std::string_view kLockSuffix = ".lock";
constexpr std::size_t kIdSize = 16;

// What follows `prefix` and an id in a name, if it starts so.
std::optional<std::string_view> after_id(std::string_view name, std::string_view prefix) {
  const std::size_t end = prefix.size() + kIdSize;
  const bool has_id = name.starts_with(prefix) && name.size() >= end &&
                      name.find_first_not_of("0123456789abcdef", prefix.size()) >= end;
  return has_id ? std::optional(name.substr(end)) : std::nullopt;
}

std::string inside(const std::string& folder, std::string_view name) {
  return path_inside(folder, name, folder);
}

// Only the lock's holder can publish, so other ranks that outlive it do not matter.
void trash_if_orphaned(Store& files, const std::string& folder, const std::string& name) {
  const std::string workspace = inside(folder, name);
  const auto exists = [&] { return files.kind(workspace) == PathKind::directory; };
  WriteLock lock(workspace + std::string(kLockSuffix));
  if (!lock.take_over(files, exists(), [&] { return last_change_in(files, workspace); })) return;
  if (exists())
    move_to_trash(files, folder, name, std::stoull(name.substr(kSaving.size()), nullptr, 16));
  lock.remove(files);
}

// Files that are no part of the checkpoint stay, in a directory that is no step.
void empty_trashed(Store& files, const std::string& folder, const std::string& name) {
  const std::string path = inside(folder, name);
  if (files.kind(path) != PathKind::directory || files.examine(path).is_link) return;
  for (const std::string& file : files.list(path)) {
    if (file == native::kIndexName || native::is_data_file_name(file) ||
        HiddenFiles::owner_of(file)) {
      files.remove(inside(path, file));
    }
  }
  const std::vector<std::string> rest = files.list(path);
  if (rest.empty()) return files.remove(path);
  // NFS keeps a removed file under such a name while it is open.
  if (std::ranges::all_of(rest, [](const std::string& file) { return file.starts_with(".nfs"); }))
    return;
  const std::string kept = fmt::format("{}.extras-{}", name.substr(kRemoving.size() + kIdSize + 1),
                                       name.substr(kRemoving.size(), kIdSize));
  files.rename(path, inside(folder, kept), false);
}

}  // namespace

Workspace::Workspace(std::string folder, std::uint64_t id)
    : folder_(std::move(folder)),
      id_(id),
      path_(inside(folder_, fmt::format("{}{}", kSaving, id_text(id)))),
      lock_(path_ + std::string(kLockSuffix)) {}

void Workspace::release(Store& files) noexcept {
  if (!lock_.is_own()) return;
  try {
    const std::string name = path_.substr(path_.rfind('/') + 1);
    if (files.kind(path_) != PathKind::missing) move_to_trash(files, folder_, name, id_);
    lock_.remove(files);
    empty_trashed(files, folder_, fmt::format("{}{}-{}", kRemoving, id_text(id_), name));
  } catch (const std::exception&) {
    lock_.give_up();  // What stays is a leftover for the next save.
  }
}

void move_to_trash(Store& files, const std::string& folder, const std::string& name,
                   std::uint64_t id) {
  files.rename(inside(folder, name),
               inside(folder, fmt::format("{}{}-{}", kRemoving, id_text(id), name)), false);
}

std::vector<std::string> clear_leftovers(Store& files, const std::string& folder) {
  std::vector<std::string> warnings;
  const auto for_each_name = [&](const auto& clear) {
    for (const std::string& name : files.list(folder)) {
      try {
        clear(name);
      } catch (const Error& error) {
        // Another job may be clearing too.
        if (files.kind(inside(folder, name)) != PathKind::missing)
          warnings.push_back(fmt::format("a leftover stays: {}", error.what()));
      }
    }
  };
  for_each_name([&](const std::string& name) {
    const auto rest = after_id(name, kSaving);
    if (rest == "" || rest == kLockSuffix)
      trash_if_orphaned(files, folder, name.substr(0, name.size() - rest->size()));
  });
  for_each_name([&](const std::string& name) {
    if (after_id(name, kRemoving).value_or("").starts_with('-')) empty_trashed(files, folder, name);
  });
  try {
    clear_marks(files, folder, files.list(folder));
  } catch (const Error& error) {
    warnings.push_back(fmt::format("a leftover stays: {}", error.what()));
  }
  return warnings;
}

}  // namespace shardwright
