#include "formats/store/store.h"

#include <algorithm>
#include <atomic>
#include <filesystem>

#include "formats/store/activity.h"
#include "formats/store/paths.h"
#include "formats/store/patience.h"
#include "formats/store/urls.h"
#include "shard/binary.h"
#include "shard/fail.h"
#include "shard/huge_pages.h"

namespace shardwright {
namespace {

void overlap_on(std::size_t threads, const std::string& place, std::size_t count,
                const std::function<void(std::size_t)>& request) {
  std::atomic<std::size_t> next = 0;
  const auto take_requests = [&] {
    try {
      for (std::size_t i = next++; i < count; i = next++) request(i);
    } catch (...) {
      next = count;
      throw;
    }
  };
  threads = std::min(threads, count);
  if (threads <= 1) return take_requests();
  std::vector<std::future<void>> helpers;
  while (helpers.size() < threads) helpers.push_back(start_helper(take_requests));
  // A remote request gives up by itself, so waiting for one is no hang.
  for (std::future<void>& helper : helpers)
    is_url(place) ? await_helper(helper, ActivityListener::notify) : helper.get();
}

}  // namespace

std::shared_ptr<const std::byte> File::map(std::int64_t, std::int64_t) const { return nullptr; }

void File::require_range(std::int64_t offset, std::int64_t count) const {
  if (offset < 0 || count < 0 || offset > size() || count > size() - offset) {
    fail<FormatError>("{}: truncated: {} bytes are needed at offset {}, but the file has only {}",
                      printable(path()), count, offset, size());
  }
}

void File::read_all(std::span<const Request> requests) const {
  const auto read_one = [&](std::size_t i) { read(requests[i].first, requests[i].second); };
  overlap_on(request_limits().in_flight, path(), requests.size(), read_one);
}

std::string File::read_string(std::int64_t offset, std::int64_t count) const {
  require_range(offset, count);
  std::string bytes;
  reserve_large(bytes, count);
  bytes.resize(count);
  read(offset, writable_bytes_of(bytes));
  return bytes;
}

std::shared_ptr<const SourceFile> File::as_source() const {
  return std::make_shared<const SourceFile>(SourceFile{path(), version()});
}

std::vector<std::string> Store::list_starting(const std::string& directory,
                                              std::string_view prefix) {
  std::vector<std::string> names = list(directory);
  std::erase_if(names, [&](const std::string& name) { return !name.starts_with(prefix); });
  return names;
}

void require_still_there(Store& files, const std::shared_ptr<const SourceFile>& file) {
  if (!file || file->version == 0) return;
  try {
    if (files.open(file->path)->version() == file->version) return;
  } catch (const IoError&) {
    if (files.kind(file->path) != PathKind::missing) throw;
  }
  fail<IoError>("{}: changed while it was being read: it has been replaced or removed",
                printable(file->path));
}

void write_new_file(Store& files, const std::string& path, std::string_view content, bool sync) {
  const auto file = files.create(path, 0);
  if (!content.empty()) file->write(0, bytes_of(content));
  file->finish(sync);
}

void copy_file(Store& files, const std::string& from, const std::string& to, bool sync) {
  constexpr std::int64_t kStep = 4 << 20;
  const auto source = files.open(from);
  auto target = files.create(to, 0);
  try {
    for (std::int64_t at = 0; at < source->size(); at += kStep)
      target->write(at, bytes_of(source->read_string(at, std::min(kStep, source->size() - at))));
    target->finish(sync);
  } catch (const Error&) {
    target.reset();
    files.remove(to);
    throw;
  }
}

void overlap_requests(const std::string& place, std::size_t count,
                      const std::function<void(std::size_t)>& request) {
  constexpr std::size_t kAtOnce = 32;
  overlap_on(is_url(place) ? kAtOnce : 1, place, count, request);
}

void Permissions::narrow_to(const Permissions& other) {
  mode &= other.mode;
  // The group's bits are also the limit for everyone whom an access control list names.
  if (group != other.group || acl != other.acl) mode &= ~0070U | (mode & 0007U) << 3;
}

std::string path_inside(const std::string& directory, std::string_view name,
                        std::string_view origin) {
  const std::filesystem::path relative(name);
  if (name.empty() || name.find('\0') != std::string_view::npos || relative.is_absolute() ||
      std::find(relative.begin(), relative.end(), "..") != relative.end()) {
    fail<FormatError>("{}: names the file {}, which is not inside the checkpoint",
                      printable(origin), quote(name));
  }
  // In a web address, "%", "?" and "#" mean something.
  const bool is_web = directory.starts_with("http") && is_url(directory);
  return directory / (is_web ? std::filesystem::path(percent_encoded(name, "/")) : relative);
}

std::string parent_directory(const std::string& path) {
  if (is_url(path)) {
    std::string own = without_last_slash(path);
    if (UrlParts(path).path.empty()) return own;
    own.resize(own.rfind('/') + 1);
    return own.ends_with("//") ? own : without_last_slash(own);
  }
  std::filesystem::path own(path);
  if (!own.has_filename()) own = own.parent_path();
  return own.has_parent_path() ? own.parent_path() : ".";
}

bool is_same_file(const std::string& a, const std::string& b) {
  const std::string first = expand_path(a);
  const std::string second = expand_path(b);
  if (is_url(first) || is_url(second)) return path_from(first, second) == ".";
  std::error_code missing;
  return std::filesystem::equivalent(first, second, missing);
}

}  // namespace shardwright
