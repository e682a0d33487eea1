#include "formats/publication.h"

#include <random>

#include "shard/fail.h"

namespace shardwright {
namespace {

constexpr std::string_view kTemporaryPrefix = ".shardwright-";
constexpr std::string_view kTemporarySuffix = ".tmp";

}  // namespace

std::uint64_t random_id() {
  std::random_device random;
  return std::uint64_t{random()} << 32 | random();
}

std::string id_text(std::uint64_t id) { return fmt::format("{:016x}", id); }

Publication::Publication(const WriteRequest& request, std::string directory, std::string final_path)
    : request_(request),
      directory_(std::move(directory)),
      final_path_(std::move(final_path)),
      temporary_path_(path_inside(
          directory_,
          fmt::format("{}{}{}", kTemporaryPrefix, id_text(request.id), kTemporarySuffix),
          request.path)) {}

bool Publication::is_temporary(std::string_view name) {
  return name.starts_with(kTemporaryPrefix) && name.ends_with(kTemporarySuffix);
}

void Publication::refuse_existing() const {
  fail<UsageError>("{}: already exists; to replace it, ask for overwrite (--overwrite)",
                   printable(request_.path));
}

void Publication::begin(FileSystem& files) {
  for (std::string path = directory_; path != "." && files.kind(path) == PathKind::missing;
       path = parent_directory(path)) {
    made_.push_back(path);
  }
  pending_ = true;
  files.make_directories(directory_);
}

void Publication::publish(FileSystem& files) {
  if (request_.overwrite && files.kind(final_path_) == PathKind::file)
    files.copy_permissions(final_path_, temporary_path_);
  publish_by(files, [&] { files.rename(temporary_path_, final_path_, request_.overwrite); });
}

void Publication::publish_by(FileSystem& files, const std::function<void()>& rename) {
  if (request_.sync) {
    files.sync_directory(directory_);
    for (const std::string& path : made_) files.sync_directory(parent_directory(path));
  }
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

void Publication::abandon(FileSystem& files, const std::vector<std::string>& others) noexcept {
  if (!pending_) return;
  remove_quietly(files, others);
  remove_quietly(files, {temporary_path_});
  remove_quietly(files, made_);
}

void remove_quietly(FileSystem& files, const std::vector<std::string>& paths) noexcept {
  for (const std::string& path : paths) {
    try {
      files.remove(path);
    } catch (const std::exception&) {
      continue;
    }
  }
}

}  // namespace shardwright
