#pragma once

#include <map>
#include <optional>

#include "formats/store/uploads.h"
#include "runtime/engine/local/ledger.h"
#include "runtime/jobs/write/stretches.h"
#include "shard/binary.h"

// What the records of a ProgressLog say. Files are known by their numbers. The notes of several
// ranks and times are simply put end to end, and a later one counts for more than an earlier one.
namespace shardwright {

/// A part that the server has taken.
struct SentPart {
  std::string receipt;
  /// What its payload adds to the file's checksums, as FileParts has it.
  std::vector<std::uint32_t> sums;
};

struct BegunUpload {
  Upload upload;
  std::map<std::int64_t, SentPart> parts;
};

/// The parts that have been read of one checksummed range of the source.
struct SourceSums {
  /// A digest of the file's path, which may itself hold a secret.
  std::string file;
  std::optional<Encoding> encoding;
  Ledger::Range range;
};

/// All that some notes say.
struct NotedProgress {
  /// Throws FormatError unless these are notes.
  static NotedProgress read(std::string_view notes);

  /// The digest of what the files are made from.
  std::string plan;
  std::map<std::size_t, Stretches> stretches;
  std::map<std::size_t, BegunUpload> uploads;
  std::vector<SourceSums> sums;
  std::int64_t bytes_unverified = 0;
};

class ProgressNotes {
 public:
  void plan(std::string_view digest);
  void stretch(std::size_t file, const SummedRange& range);
  /// Parts of another upload for that file no longer count.
  void upload(std::size_t file, const Upload& upload);
  /// Of the upload that was last noted for that file.
  void part(std::size_t file, std::int64_t number, const SentPart& part);
  void sums(const SourceSums& sums);
  void unverified(std::int64_t bytes);

  std::string take() { return out_.take(); }

 private:
  BinaryWriter out_;
};

}  // namespace shardwright
