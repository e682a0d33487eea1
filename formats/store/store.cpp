#include "formats/store/store.h"

#include <algorithm>
#include <filesystem>
#include <future>

#include "formats/store/paths.h"
#include "shard/binary.h"
#include "shard/fail.h"
#include "shard/huge_pages.h"

namespace shardwright {

std::shared_ptr<const std::byte> File::map(std::int64_t, std::int64_t) const { return nullptr; }

void File::require_range(std::int64_t offset, std::int64_t count) const {
  if (offset < 0 || count < 0 || offset > size() || count > size() - offset) {
    fail<FormatError>("{}: truncated: {} bytes are needed at offset {}, but the file has only {}",
                      printable(path()), count, offset, size());
  }
}

void File::read_all(std::span<const Request> requests) const {
  const std::size_t threads = std::min<std::size_t>(request_limits().in_flight, requests.size());
  if (threads <= 1) return ByteSource::read_all(requests);
  std::vector<std::future<void>> reading;
  for (std::size_t first = 0; first < threads; ++first) {
    reading.push_back(std::async(std::launch::async, [=, this] {
      for (std::size_t i = first; i < requests.size(); i += threads)
        read(requests[i].first, requests[i].second);
    }));
  }
  for (std::future<void>& one : reading) one.get();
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
  return directory / relative;
}

std::string parent_directory(const std::string& path) {
  std::filesystem::path own(path);
  if (!own.has_filename()) own = own.parent_path();
  return own.has_parent_path() ? own.parent_path() : ".";
}

bool is_same_file(const std::string& a, const std::string& b) {
  std::error_code missing;
  return std::filesystem::equivalent(expand_path(a), expand_path(b), missing);
}

}  // namespace shardwright
