#include "formats/store/remote/s3_uploads.h"

#include <random>
#include <sstream>

#include "formats/store/remote/module.h"
#include "formats/store/remote/s3_client.h"
#include "formats/store/remote/s3_signature.h"
#include "formats/store/urls.h"
#include "shard/binary.h"
#include "shard/fail.h"

namespace shardwright::remote {
namespace {

constexpr const char* kMarkHeader = "x-amz-meta-shardwright-upload";

constexpr const char* kChecksumHeader = "x-amz-checksum-crc32";

std::string new_mark() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

S3Request part_request(const Upload& upload, std::int64_t number) {
  return {upload.path,
          "write",
          HttpRequest{.method = "PUT"},
          {{"partNumber", std::to_string(number + 1)}, {"uploadId", upload.id}}};
}

// A receipt is the part's ETag and then, after a space, its checksum if it has one.
std::string list_of_parts(const Upload& upload) {
  pugi::xml_document document;
  pugi::xml_node root = document.append_child("CompleteMultipartUpload");
  root.append_attribute("xmlns") = "http://s3.amazonaws.com/doc/2006-03-01/";
  int number = 0;
  for (const std::string& receipt : upload.receipts) {
    pugi::xml_node part = root.append_child("Part");
    const std::size_t space = receipt.find(' ');
    if (upload.has_checksums) part.append_child("ChecksumCRC32").text() = &receipt[space + 1];
    part.append_child("ETag").text() = ('"' + receipt.substr(0, space) + '"').c_str();
    part.append_child("PartNumber").text() = ++number;
  }
  std::ostringstream text;
  document.save(text, "", pugi::format_raw);
  return text.str();
}

// AWS takes the checksums of parts only if the upload has announced them, and its completion lists
// them.
Upload begin_upload(const std::string& path, bool has_checksums, std::string mark) {
  Upload upload{.path = path, .mark = std::move(mark), .has_checksums = has_checksums};
  S3Request request{.path = path,
                    .action = "create",
                    .http = HttpRequest{.method = "POST", .headers = {{kMarkHeader, upload.mark}}},
                    .query = {{"uploads", ""}},
                    .answer = "InitiateMultipartUploadResult"};
  if (has_checksums) request.http.headers["x-amz-checksum-algorithm"] = "CRC32";
  const S3Response response = call_s3(request);
  upload.id = response.xml().child_value("UploadId");
  if (upload.id.empty()) fail<IoError>("{}: cannot create: no upload was begun", printable(path));
  upload.may_have_twin = response.follows_lost_answer;
  return upload;
}

S3Request request_for_headers(const std::string& path) {
  const auto as_text = [](const HttpResponse&) { return std::optional<std::int64_t>(); };
  return {path, "examine", {.headers = {{"range", "bytes=0-0"}}, .accept = as_text}};
}

bool has_been_completed(const Upload& upload) {
  return try_s3(request_for_headers(upload.path)).header(kMarkHeader) == upload.mark;
}

// For a file whose size is not known. Its parts are large, since there can be only so many.
class StreamedObject final : public OutputFile {
 public:
  StreamedObject(Uploads& uploads, std::string path) : uploads_(uploads), path_(std::move(path)) {}
  StreamedObject(const StreamedObject&) = delete;
  StreamedObject& operator=(const StreamedObject&) = delete;
  ~StreamedObject() override {
    try {
      if (upload_) uploads_.abort(*upload_);
    } catch (const std::exception&) {
      // The next write there ends it.
    }
  }

  void write(std::int64_t offset, std::span<const std::byte> bytes) override {
    if (offset != size_) throw Error("internal error: an object is written out of order");
    size_ += std::ssize(bytes);
    while (!bytes.empty()) {
      if (part_.size() == kPartSize) send_part();
      const auto some = bytes.first(std::min(bytes.size(), kPartSize - part_.size()));
      part_.insert(part_.end(), some.begin(), some.end());
      bytes = bytes.subspan(some.size());
    }
  }

  void finish(bool /*sync*/) override {
    if (!upload_) return put_object(path_, part_);
    send_part();
    uploads_.complete(*upload_, /*replace=*/true);
    upload_.reset();
  }

 private:
  static constexpr std::size_t kPartSize = std::size_t{64} << 20;

  void send_part() {
    if (!upload_) upload_ = uploads_.begin(path_);
    if (std::ssize(upload_->receipts) == Uploads::kMostParts)
      fail<IoError>("{}: an object that is written piece by piece holds 625 GiB", printable(path_));
    upload_->receipts.push_back(uploads_.put_part(*upload_, std::ssize(upload_->receipts), part_));
    part_.clear();
  }

  Uploads& uploads_;
  std::string path_;
  std::optional<Upload> upload_;
  std::vector<std::byte> part_;
  std::int64_t size_ = 0;
};

}  // namespace

void put_object(const std::string& path, std::span<const std::byte> bytes) {
  S3Request request{
      path, "write", {.method = "PUT", .headers = {{kMarkHeader, new_mark()}}, .body = bytes}};
  if (AwsSettings::now()->sends_checksums)
    request.http.headers[kChecksumHeader] = checksum_header(bytes);
  call_s3(request);
}

// A copy keeps the mark, but may get a new ETag.
std::string stamp_of_object(const std::string& path) {
  const S3Request request = request_for_headers(path);
  const S3Response response = try_s3(request);
  if (response.status == 416) return "empty";  // It has no first byte.
  if (!response.succeeded()) fail_s3(request, response);
  return first_of({response.header(kMarkHeader), unquoted(response.header("etag"))});
}

Upload S3Uploads::begin(const std::string& path) {
  return begin_upload(path, AwsSettings::now()->sends_checksums, new_mark());
}

std::string S3Uploads::put_part(const Upload& upload, std::int64_t number,
                                std::span<const std::byte> bytes) {
  S3Request request = part_request(upload, number);
  request.http.body = bytes;
  const std::string checksum = upload.has_checksums ? checksum_header(bytes) : "";
  if (upload.has_checksums) request.http.headers[kChecksumHeader] = checksum;
  return unquoted(call_s3(request).header("etag")) + ' ' + checksum;
}

std::map<std::int64_t, std::string> S3Uploads::confirm_parts(
    const Upload& upload, const std::map<std::int64_t, std::string>& receipts) {
  S3Request request{.path = upload.path,
                    .action = "list the parts",
                    .http = HttpRequest(),
                    .query = {{"uploadId", upload.id}},
                    .answer = "ListPartsResult"};
  std::map<std::int64_t, std::string> confirmed;
  for (auto asked = decltype(request.query)(); asked != request.query;) {
    asked = request.query;
    const S3Response response = try_s3(request);
    if (response.status == 403 || response.status == 404 || response.status == 501) return {};
    if (!response.succeeded()) fail_s3(request, response);
    const pugi::xml_node page = response.xml();
    for (const pugi::xml_node& part : page.children("Part")) {
      const auto known = receipts.find(part.child("PartNumber").text().as_llong() - 1);
      if (known != receipts.end() &&
          known->second.starts_with(unquoted(part.child_value("ETag")) + ' '))
        confirmed.insert(*known);
    }
    if (!page.child("IsTruncated").text().as_bool()) break;
    request.query["part-number-marker"] = page.child_value("NextPartNumberMarker");
  }
  return confirmed;
}

void S3Uploads::complete(const Upload& upload, bool replace) {
  const std::string parts = list_of_parts(upload);
  S3Request request{
      .path = upload.path,
      .action = "write",
      .http = HttpRequest{.method = "POST", .body = bytes_of(parts), .may_take_long = true},
      .query = {{"uploadId", upload.id}},
      .answer = "CompleteMultipartUploadResult"};
  request.http.headers["content-type"] = "application/xml";
  if (!replace) request.http.headers["if-none-match"] = "*";
  const S3Response response = try_s3(request);
  if (response.succeeded()) return;
  // The precondition only guards against other programs. Our own writers hold a lock.
  if (!replace && (response.status == 501 || response.code == "NotImplemented"))
    return complete(upload, /*replace=*/true);
  if ((response.follows_lost_answer || response.is_passing) && has_been_completed(upload)) return;
  fail_s3(request, response);
}

void S3Uploads::abort(const Upload& upload) {
  const S3Request request{
      upload.path, "end an upload", HttpRequest{.method = "DELETE"}, {{"uploadId", upload.id}}};
  const S3Response response = try_s3(request);
  if (!response.succeeded() && response.status != 404) fail_s3(request, response);
}

std::vector<Upload> S3Uploads::open_uploads(const std::string& prefix) {
  const UrlParts parts(prefix);
  S3Request request{.path = prefix,
                    .action = "list the uploads",
                    .http = HttpRequest(),
                    .query = {{"encoding-type", "url"}, {"prefix", parts.path}, {"uploads", ""}},
                    .is_on_bucket = true,
                    .answer = "ListMultipartUploadsResult"};
  std::vector<Upload> uploads;
  for (auto asked = decltype(request.query)(); asked != request.query;) {
    asked = request.query;
    const S3Response response = call_s3(request);
    const pugi::xml_node page = response.xml();
    for (const pugi::xml_node& item : page.children("Upload")) {
      const std::string key = listed_key(page, item, "Key");
      if (!key.starts_with(parts.path)) continue;
      uploads.push_back(
          {fmt::format("s3://{}/{}", parts.authority, key), item.child_value("UploadId")});
    }
    if (!page.child("IsTruncated").text().as_bool()) break;
    request.query["key-marker"] = listed_key(page, page, "NextKeyMarker");
    request.query["upload-id-marker"] = page.child_value("NextUploadIdMarker");
  }
  return uploads;
}

void S3Uploads::copy(const std::string& from, const ObjectInfo& info, const std::string& to) {
  // One request copies up to 5 GiB, but several at once are faster.
  constexpr std::int64_t kCopiedPart = std::int64_t{1} << 30;
  const UrlParts source(from);
  const HttpRequest http{
      .method = "PUT",
      .headers = {{"x-amz-copy-source",
                   percent_encoded('/' + source.authority + '/' + source.path, "/")}},
      .may_take_long = true};
  if (info.size <= kCopiedPart) {
    call_s3({.path = to, .action = "write", .http = http, .answer = "CopyObjectResult"});
    return;
  }
  Upload upload = begin_upload(to, /*has_checksums=*/false, stamp_of_object(from));
  try {
    upload.receipts.resize((info.size + kCopiedPart - 1) / kCopiedPart);
    overlap_requests(to, upload.receipts.size(), [&](std::size_t index) {
      const auto number = static_cast<std::int64_t>(index);
      S3Request request = part_request(upload, number);
      request.http = http;
      request.http.headers["x-amz-copy-source-range"] = fmt::format(
          "bytes={}-{}", number * kCopiedPart, std::min((number + 1) * kCopiedPart, info.size) - 1);
      request.answer = "CopyPartResult";
      upload.receipts[index] = unquoted(call_s3(request).xml().child_value("ETag"));
    });
    complete(upload, /*replace=*/true);
  } catch (const IoError&) {
    abort(upload);
    throw;
  }
}

std::unique_ptr<OutputFile> S3Uploads::create(const std::string& path) {
  return std::make_unique<StreamedObject>(*this, path);
}

}  // namespace shardwright::remote
