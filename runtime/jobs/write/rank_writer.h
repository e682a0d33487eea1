#pragma once

#include "formats/common/publish/hidden_files.h"
#include "formats/common/writer.h"
#include "runtime/engine/job.h"
#include "runtime/jobs/write/spool.h"

namespace shardwright {

/// Which rank can produce which bytes.
enum class Holders {
  any_rank,       ///< The entries are in files: ranks take equal shares of the bytes.
  rank_of_shard,  ///< They are in memory: rank i has the boxes of shard i.
};

/// One rank's part in making and filling the files of a writer. File i is made by rank i modulo the
/// number of ranks, its owner. No call is collective. What it refers to must outlive it.
class RankWriter {
 public:
  RankWriter(Store& files, Engine& engine, Communicator& group, const WriteRequest& request,
             const Writer& writer, Holders holders)
      : files_(files),
        engine_(engine),
        group_(group),
        request_(request),
        writer_(writer),
        holders_(holders) {}

  /// The payload size and receipt of each file that this rank owns, encoded.
  std::string describe_files(bool creates_them);

  /// For ranks that can share a file, once all files are made. `sizes` are their payloads'.
  void fill_shared_files(const std::vector<std::int64_t>& sizes);

  // For ranks that cannot: a file is then opened once, by its owner.

  /// Puts what this rank holds of other ranks' files into spools among `hidden`.
  void write_spools(const HiddenFiles& hidden);
  /// Once all ranks have done that, makes and fills this rank's files.
  void write_own_files(const HiddenFiles& hidden);

  /// What rank 0 needs to know of the filling, for complete_files().
  std::string take_account() { return account_.take(); }
  /// On rank 0, given every rank's account. Writes the sums of what ranks have shared, and checks
  /// that the files that they wrote alone are seen whole from here.
  void complete_files(const std::vector<std::string_view>& accounts);

 private:
  bool owns(std::size_t index) const;
  bool gathers_boxes() const;
  std::unique_ptr<OutputFile> create(const std::string& path, std::int64_t size);
  std::unique_ptr<OutputFile> start_file(const FileLayout& layout);
  SumParts fill(const FileLayout& layout, OutputFile& file, std::int64_t begin, std::int64_t end);
  void fill_shared(std::size_t index, std::int64_t begin, std::int64_t end);
  void note(const FileLayout& layout, bool is_written_alone, const SumParts& sums);

  Store& files_;
  Engine& engine_;
  Communicator& group_;
  const WriteRequest& request_;
  const Writer& writer_;
  Holders holders_;
  BinaryWriter account_;
};

}  // namespace shardwright
