#include "formats/common/publish/publication.h"

#include <algorithm>
#include <random>

#include "formats/common/publish/replacement.h"
#include "formats/common/recognize/recognize.h"
#include "shard/caller.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

std::string overwrite_option() {
  return std::string(for_caller({"--overwrite", "overwrite=True", "SaveOptions::overwrite"}));
}

}  // namespace

std::uint64_t random_id() {
  std::random_device random;
  return std::uint64_t{random()} << 32 | random();
}

std::string id_text(std::uint64_t id) { return fmt::format("{:016x}", id); }

Publication::Publication(const WriteRequest& request, const Formats& formats, std::string directory,
                         std::string final_path)
    : request_(request),
      formats_(formats),
      directory_(std::move(directory)),
      final_path_(std::move(final_path)),
      hidden_(directory_, request.id),
      temporary_path_(hidden_.path("tmp")) {}

void Publication::refuse_existing() const {
  fail<UsageError>("{}: already exists; to replace it, ask for {}", printable(request_.path),
                   overwrite_option());
}

void Publication::require_empty(const std::vector<std::string>& names) const {
  if (names.empty() || request_.overwrite) return;
  fail<UsageError>("{}: is not empty: it holds {}; to write beside that, ask for {}",
                   printable(request_.path), list_briefly(names), overwrite_option());
}

std::unique_ptr<DirectoryLock> Publication::lock_destination(Store& files) const {
  const PathKind kind = files.kind(directory_);
  if (kind == PathKind::missing) return nullptr;
  if (kind != PathKind::directory) {
    fail<UsageError>("{}: already exists, and is not the directory that this format needs",
                     printable(directory_));
  }
  clear_ended_writes(formats_, files, directory_, files.list(directory_));
  return std::make_unique<DirectoryLock>(files, directory_);
}

void Publication::make_directory(Store& files) {
  for (std::string path = directory_; path != "." && files.kind(path) == PathKind::missing;
       path = parent_directory(path)) {
    if (std::ranges::count(made_, path) == 0) made_.push_back(path);
  }
  pending_ = true;
  files.make_directories(directory_);
}

// Tries several times, because another write that fails removes the directories that it made while
// they are empty, and that may happen between the two steps here.
void Publication::begin(Store& files) {
  constexpr int kTries = 4;
  for (int tries = 1;; ++tries) {
    try {
      make_directory(files);
      return hidden_.lock(files);
    } catch (const IoError&) {
      if (tries == kTries || files.kind(hidden_.path("lock")) != PathKind::missing) throw;
    }
  }
}

void Publication::publish(Store& files) {
  if (request_.overwrite && files.kind(final_path_) == PathKind::file)
    files.set_permissions(temporary_path_, files.permissions(final_path_));
  publish_by(files, [&] { files.rename(temporary_path_, final_path_, request_.overwrite); });
}

void Publication::publish_by(Store& files, const std::function<void()>& rename) {
  if (request_.sync) files.sync_directory(directory_);
  sync_made_directories(files);
  // A network file system can report a failure of a rename that took place.
  pending_ = false;
  try {
    rename();
  } catch (const Error&) {
    pending_ = files.kind(temporary_path_) != PathKind::missing;
    throw;
  }
  if (request_.sync) files.sync_directory(directory_);
}

void Publication::sync_made_directories(Store& files) const {
  if (!request_.sync) return;
  for (const std::string& path : made_) files.sync_directory(parent_directory(path));
}

void Publication::abandon(Store& files, const std::vector<std::string>& others) noexcept {
  if (pending_) {
    remove_quietly(files, others);
    remove_quietly(files, {temporary_path_});
  }
  if (hidden_.is_locked()) tidy_up_after(formats_, files, hidden_);
  if (pending_) remove_quietly(files, made_);
}

std::unique_ptr<OutputFile> create_file(Store& files, const std::string& path, std::int64_t size,
                                        bool is_private) {
  std::unique_ptr<OutputFile> file = files.create(path, size);
  if (is_private) files.set_permissions(path, Permissions::owner_only());
  return file;
}

void write_file(Store& files, const FileLayout& layout, bool is_private, bool sync) {
  const auto file = create_file(files, layout.path, layout.size, is_private);
  for (const Literal& literal : layout.literals)
    literal.stream([&](std::int64_t at, auto bytes) { file->write(at, bytes); });
  file->finish(sync);
}

std::optional<Permissions> narrowest_permissions(Store& files, const std::string& directory,
                                                 const std::vector<std::string>& names) {
  std::optional<Permissions> narrowest;
  for (const std::string& name : names) {
    const std::string path = path_inside(directory, name, directory);
    if (files.kind(path) != PathKind::file) continue;
    const Permissions own = files.permissions(path);
    if (!narrowest) narrowest = own;
    narrowest->narrow_to(own);
  }
  return narrowest;
}

void remove_quietly(Store& files, const std::vector<std::string>& paths) noexcept {
  for (const std::string& path : paths) {
    try {
      files.remove(path);
    } catch (const std::exception&) {
      continue;
    }
  }
}

}  // namespace shardwright
