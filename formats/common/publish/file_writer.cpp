#include "formats/common/publish/file_writer.h"

#include <atomic>
#include <ctime>

#include "formats/common/publish/progress_log.h"
#include "formats/common/publish/replacement.h"
#include "formats/store/paths.h"
#include "formats/store/urls.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

// A large directory is searched once a minute, or filling one would take quadratic time.
void clear_leftovers_beside(const Formats& formats, Store& files, const std::string& path) {
  constexpr std::size_t kManyNames = 1000;
  const std::string directory = parent_directory(path);
  static std::atomic<std::size_t> last_large;
  const std::size_t directory_and_minute =
      std::hash<std::string>()(fmt::format("{} {}", directory, std::time(nullptr) / 60));
  if (last_large == directory_and_minute) return;
  std::vector<std::string> names;
  try {
    names = is_url(directory) ? HiddenFiles::names_in(files, directory) : files.list(directory);
  } catch (const IoError&) {
    return;  // It may not exist yet, or a user may be allowed to write to it and not to list it.
  }
  if (names.size() > kManyNames) last_large = directory_and_minute;
  clear_ended_writes(
      formats, files, directory,
      ProgressLog::spare_others(files, directory, base_name(path), std::move(names)));
}

}  // namespace

FileWriter::FileWriter(const WriteRequest& request, const Formats& formats, FileLayout layout,
                       std::vector<std::string> warnings)
    : request_(request),
      formats_(formats),
      publication_(request, formats, parent_directory(request.path), request.path),
      layout_(std::move(layout)),
      warnings_(std::move(warnings)) {
  layout_.path = publication_.temporary_path();
}

void FileWriter::prepare(Store& files) {
  const PathKind kind = files.kind(request_.path);
  if (kind == PathKind::directory || kind == PathKind::other || request_.path.ends_with('/')) {
    fail<UsageError>("{}: this format is one file, and this is not the path of a regular file",
                     printable(request_.path));
  }
  if (kind == PathKind::file) publication_.require_replaceable(files);
  preparation.is_private = kind == PathKind::file && files.permissions(request_.path).is_private();
  clear_leftovers_beside(formats_, files, request_.path);
  publication_.begin(files);
}

void FileWriter::commit(Store& files, const std::vector<std::string>& /*receipts*/) {
  if (!is_url(request_.path)) {
    publication_.publish(files);
    return publication_.hidden().unlock(files);
  }
  // Some servers ignore the precondition that the name be free.
  std::optional<DirectoryLock> lock;
  if (!request_.overwrite) {
    lock.emplace(files, directory());
    if (files.kind(request_.path) != PathKind::missing) publication_.refuse_existing();
  }
  publication_.publish(files);
  lock.reset();
  publication_.finish(files);
}

}  // namespace shardwright
