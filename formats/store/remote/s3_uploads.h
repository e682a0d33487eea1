#pragma once

#include "formats/store/object_store.h"

namespace shardwright::remote {

class S3Uploads final : public Uploads {
 public:
  Upload begin(const std::string& path) override;
  std::string put_part(const Upload& upload, std::int64_t number,
                       std::span<const std::byte> bytes) override;
  std::map<std::int64_t, std::string> confirm_parts(
      const Upload& upload, const std::map<std::int64_t, std::string>& receipts) override;
  void complete(const Upload& upload, bool replace) override;
  void abort(const Upload& upload) override;
  std::vector<Upload> open_uploads(const std::string& prefix) override;

  /// As ObjectStore::copy().
  void copy(const std::string& from, const ObjectInfo& info, const std::string& to);
  /// As Store::create(). The file must be written in order, and appears when it is finished.
  std::unique_ptr<OutputFile> create(const std::string& path);
};

/// Writes an object in one request.
void put_object(const std::string& path, std::span<const std::byte> bytes);
/// As Store::stamp().
std::string stamp_of_object(const std::string& path);

}  // namespace shardwright::remote
