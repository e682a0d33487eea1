#include "formats/common/publish/publication.h"

#include <algorithm>
#include <array>
#include <random>

#include "formats/common/publish/open_uploads.h"
#include "formats/common/publish/replacement.h"
#include "formats/common/recognize/recognize.h"
#include "formats/store/urls.h"
#include "shard/binary.h"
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
      own_or_resumed_(request.resumed && request.resumed->directory() == directory_
                          ? request.resumed
                          : std::make_shared<HiddenFiles>(directory_, request.id)),
      temporary_path_(hidden_.path("tmp")) {}

void Publication::refuse_existing() const {
  fail<UsageError>("{}: already exists; to replace it, ask for {}", printable(request_.path),
                   overwrite_option());
}

void Publication::require_replaceable(Store& files) const {
  if (!request_.overwrite) refuse_existing();
  if (files.abilities(directory_).renames_files) return;
  fail<UsageError>(
      "{}: already exists, and this file system cannot rename a file, so a crash would lose both "
      "checkpoints. Write to a new path, or for a mounted bucket to its s3:// URL",
      printable(request_.path));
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
  for (std::string path = directory_;
       !is_url(path) && path != "." && files.kind(path) == PathKind::missing;
       path = parent_directory(path)) {
    if (std::ranges::count(made_, path) == 0) made_.push_back(path);
  }
  pending_ = true;
  files.make_directories(directory_);
}

void Publication::begin_in_bucket(Store& files) {
  pending_ = true;
  hidden_.lock(files);
  const std::string key = '/' + UrlParts(hidden_.path("lock")).path;
  if (std::ranges::none_of(std::array{"//", "/./", "/../"},
                           [&](const char* odd) { return key.find(odd) != key.npos; }))
    return;
  // Some servers tidy such a key as if it were a path, but not in a listing, on which every commit
  // relies.
  files.refresh();
  if (!HiddenFiles::names_in(files, directory_).empty()) return;
  files.refresh();
  hidden_.unlock(files);
  fail<UsageError>("{}: this server does not keep a key with //, /./ or /../ in it",
                   printable(request_.path));
}

// Tries several times, because another write that fails removes the directories that it made while
// they are empty, and that may happen between the two steps here.
void Publication::begin(Store& files) {
  if (is_url(directory_)) return begin_in_bucket(files);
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

void Publication::require_undisturbed(Store& files) const {
  if (!is_url(directory_) || files.kind(hidden_.path(kUploadsSuffix)) == PathKind::file) return;
  fail<IoError>(
      "{}: this write was stopped or cut off for so long that another has cleared it away",
      printable(request_.path));
}

void Publication::publish(Store& files) {
  if (request_.overwrite && !is_url(final_path_) && files.kind(final_path_) == PathKind::file)
    files.set_permissions(temporary_path_, files.permissions(final_path_));
  publish_by(files, [&] { files.rename(temporary_path_, final_path_, request_.overwrite); });
}

void Publication::publish_by(Store& files, const std::function<void()>& rename) {
  if (request_.sync) files.sync_directory(directory_);
  sync_made_directories(files);
  // A network file system can report a failure of a rename that took place.
  pending_ = false;
  try {
    switch_by(rename);
  } catch (const Error&) {
    pending_ = !is_in_doubt_ && files.kind(temporary_path_) != PathKind::missing;
    throw;
  }
  if (request_.sync) files.sync_directory(directory_);
}

void Publication::switch_by(const std::function<void()>& request) {
  is_in_doubt_ = is_url(directory_);
  request();
  is_in_doubt_ = false;
}

void Publication::finish(Store& files, const std::vector<std::string>& obsolete) try {
  remove_files(files, obsolete);
  if (request_.has_stray_uploads && !abort_uploads(files, hidden_)) return hidden_.give_up();
  hidden_.remove_all(files);
} catch (const IoError&) {
  hidden_.give_up();  // The checkpoint stands, and the next write tries again.
}

void Publication::sync_made_directories(Store& files) const {
  if (!request_.sync) return;
  for (const std::string& path : made_) files.sync_directory(parent_directory(path));
  if (!request_.resumed || is_url(directory_)) return;
  // Nothing says which of them the earlier write made.
  try {
    for (std::string path = directory_; path != parent_directory(path);)
      files.sync_directory(path = parent_directory(path));
  } catch (const IoError&) {
    // It has made none in a directory that this user cannot even open.
  }
}

void Publication::abandon(Store& files, const std::vector<std::string>& others) noexcept {
  if (is_in_doubt_) return hidden_.give_up();
  if (pending_ && !is_url(directory_)) {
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
  const auto file = create_file(files, layout.path, 0, is_private);
  std::int64_t end = 0;
  const auto append = [&](std::int64_t at, std::span<const std::byte> bytes) {
    if (at > end) file->write(end, bytes_of(std::string(at - end, '\0')));
    if (!bytes.empty()) file->write(at, bytes);
    end = at + std::ssize(bytes);
  };
  for (const Literal* literal : layout.literals_in_order()) literal->stream(append);
  append(layout.size, {});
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

void remove_files(Store& files, const std::vector<std::string>& paths) {
  if (paths.empty()) return;
  overlap_requests(paths[0], paths.size(), [&](std::size_t i) { files.remove(paths[i]); });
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
