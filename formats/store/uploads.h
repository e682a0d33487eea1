#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

namespace shardwright {

/// An object that is being written in numbered parts. Nobody sees it until it is completed. Plain
/// data, so that any rank can add parts to it.
struct Upload {
  std::string path;
  std::string id;
  /// Stored with the object. It is its Store::stamp(), and so shows whether a completion whose
  /// answer was lost took place.
  std::string mark;
  /// Whether an answer to the request for it was lost, so that the path may have another upload
  /// that nobody knows of.
  bool may_have_twin = false;
  /// Whether the server checks each part against a CRC-32.
  bool has_checksums = false;
  /// What put_part() gave, in the order of the parts.
  std::vector<std::string> receipts;
};

/// How a bucket is written. Every call may come from any thread.
class Uploads {
 public:
  /// The size of all parts but the last. S3 takes at most 10,000, and R2 wants them equal.
  static std::int64_t part_size(std::int64_t object_size) {
    constexpr std::int64_t kMebibyte = 1 << 20;
    return std::max<std::int64_t>(object_size / kMostParts / kMebibyte + 1, 8) * kMebibyte;
  }
  static constexpr std::int64_t kMostParts = 10'000;

  virtual Upload begin(const std::string& path) = 0;
  /// Numbers start at 0.
  virtual std::string put_part(const Upload& upload, std::int64_t number,
                               std::span<const std::byte> bytes) = 0;
  /// Those of these receipts, by the number of the part, whose parts the server still has. None if
  /// the upload has ended, or the server refuses to say.
  virtual std::map<std::int64_t, std::string> confirm_parts(
      const Upload& upload, const std::map<std::int64_t, std::string>& receipts) = 0;
  /// Makes the object appear, whole. Without `replace`, an existing one is an error on the servers
  /// that heed preconditions.
  virtual void complete(const Upload& upload, bool replace) = 0;
  /// Does nothing if it has ended already.
  virtual void abort(const Upload& upload) = 0;
  /// Those whose paths start with `prefix`. MinIO finds only those of exactly that path.
  virtual std::vector<Upload> open_uploads(const std::string& prefix) = 0;

 protected:
  ~Uploads() = default;
};

}  // namespace shardwright
