#include "formats/store/remote/ranged_file.h"

#include <ctime>

#include "formats/store/remote/retries.h"
#include "shard/fail.h"

namespace shardwright::remote {
namespace {

// A server that ignores ranges sends the whole file for each read, which only a small one is worth.
constexpr std::int64_t kLargestWithoutRanges = std::int64_t{4} << 20;

// Where the body of a response starts in the object, and the object's size.
struct Extent {
  std::int64_t begin = 0;
  std::int64_t total = -1;
};

std::int64_t number_after(const std::string& text, char mark) {
  const char* start = text.c_str() + (text.find(mark) + 1);
  char* end = nullptr;
  const std::int64_t number = std::strtoll(start, &end, 10);
  return end != start ? number : -1;
}

Extent extent_of(const HttpResponse& response) {
  if (response.status == 200) return {0, number_after(response.header("content-length"), ' ')};
  const std::string range = response.header("content-range");
  return response.status == 206 ? Extent{number_after(range, ' '), number_after(range, '/')}
                                : Extent();
}

Headers range_header(std::int64_t begin, std::int64_t size) {
  return {{"range", fmt::format("bytes={}-{}", begin, begin + size - 1)}};
}

void require_ranges(const std::string& path, const HttpResponse& response) {
  const std::int64_t total = extent_of(response).total;
  if (response.is_ok() && (total < 0 || (response.status == 200 && total > kLargestWithoutRanges)))
    fail_request(path, "read", response, "the server does not serve ranges; download the file");
}

class RangedFile final : public File {
 public:
  RangedFile(std::string path, ObjectInfo info, std::unique_ptr<ObjectAccess> access)
      : path_(std::move(path)), info_(std::move(info)), access_(std::move(access)) {}

  const std::string& path() const override { return path_; }
  std::int64_t size() const override { return info_.size; }
  std::uint64_t version() const override { return version_of(info_); }
  // A round trip takes about as long as a connection needs for a megabyte or two.
  RequestLimits request_limits() const override {
    return {.in_flight = 32, .merge_gap = std::int64_t{512} << 10};
  }

  void read(std::int64_t offset, std::span<std::byte> out) const override {
    require_range(offset, std::ssize(out));
    if (out.empty()) return;
    const HttpResponse last = with_retries(access_->origin(), [&] {
      HttpResponse response = fetch(offset, out);
      offset += response.received;
      out = out.subspan(response.received);
      // A server may send less than was asked for.
      if (response.received > 0 && response.is_ok()) response.is_passing = true;
      if (out.empty()) response.is_passing = false;
      return response;
    });
    if (out.empty()) return;
    const bool is_other = last.is_ok() && !last.is_passing && !is_this_version(last);
    if (is_other || last.status == 412 || last.status == 416 || last.status == 404) {
      fail<IoError>("{}: changed while it was being read: it has been {} (HTTP {})",
                    printable(path_), last.status == 404 ? "removed" : "replaced", last.status);
    }
    require_ranges(path_, last);
    fail_request(path_, "read", last, access_->explain(last));
  }

 private:
  // Some servers ignore a precondition, so each answer is checked as well.
  bool is_this_version(const HttpResponse& response) const {
    const std::string tag = access_->tag_of(response);
    return extent_of(response).total == size() && (tag.empty() || tag == info_.tag);
  }

  HttpResponse fetch(std::int64_t offset, std::span<std::byte> out) const {
    const auto accept = [&](const HttpResponse& response) -> std::optional<std::int64_t> {
      const std::int64_t begin = extent_of(response).begin;
      const bool starts_right =
          begin == offset || (response.status == 200 && size() <= kLargestWithoutRanges);
      return is_this_version(response) && starts_right ? std::optional(offset - begin)
                                                       : std::nullopt;
    };
    return access_->get(
        {.headers = range_header(offset, std::ssize(out)), .accept = accept, .target = out});
  }

  std::string path_;
  ObjectInfo info_;
  std::unique_ptr<ObjectAccess> access_;
};

}  // namespace

ObjectInfo find_object(const std::string& path, const ObjectAccess& access) {
  const auto as_text = [](const HttpResponse&) { return std::optional<std::int64_t>(); };
  const HttpResponse response = with_retries(access.origin(), [&] {
    return access.get({.headers = range_header(0, 1), .accept = as_text});
  });
  if (response.status == 404 && access.explain(response).empty()) return {};
  if (response.status == 416) return {PathKind::file};  // It has no first byte.
  if (!response.is_ok() || response.is_passing)
    fail_request(path, "open", response, access.explain(response));
  require_ranges(path, response);
  return {PathKind::file, extent_of(response).total,
          local_time(response.header("last-modified"), response), access.tag_of(response)};
}

std::unique_ptr<File> open_ranged(std::string path, ObjectInfo info,
                                  std::unique_ptr<ObjectAccess> access) {
  return std::make_unique<RangedFile>(std::move(path), std::move(info), std::move(access));
}

std::uint64_t version_of(const ObjectInfo& info) {
  if (info.tag.empty() && info.size > 0) return 0;
  return std::hash<std::string>()(fmt::format("{} {}", info.size, info.size > 0 ? info.tag : "")) |
         1;
}

std::int64_t local_time(const std::string& text, const HttpResponse& response) {
  const std::int64_t server_now = parse_time(response.header("date"));
  return parse_time(text) + (server_now > 0 ? std::time(nullptr) - server_now : 0);
}

}  // namespace shardwright::remote
