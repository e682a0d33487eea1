#pragma once

#include <map>

#include "formats/common/publish/hidden_files.h"
#include "formats/common/writer.h"
#include "runtime/engine/job.h"
#include "runtime/jobs/write/file_filler.h"

namespace shardwright {

/// Which rank can produce which bytes.
enum class Holders {
  any_rank,       ///< The entries are in files: ranks take equal shares of the bytes.
  rank_of_shard,  ///< They are in memory: rank i has the boxes of shard i.
};

/// The sums of which some ranks have written parts, for rank 0 to complete.
struct WriteAccount {
  /// By path from the directory that holds the destination, which hosts may have in different
  /// places.
  std::map<std::string, SumParts> sums;

  static void merge(WriteAccount& into, const WriteAccount& later);
};

/// What rank 0 is told of a file. The shards of a regular sharding are mostly described alike, and
/// equal descriptions travel once.
struct FileDescription {
  std::int64_t payload = 0;
  std::int64_t size = 0;
  std::string receipt;
  /// Its path, as in WriteAccount. Where the name has the file's number, that is cut out, and
  /// `after_number` has the rest.
  std::string path;
  std::optional<std::string> after_number;
};

/// One rank's part in making and filling the files of a writer. File i is made by rank i modulo the
/// number of ranks, its owner. What it refers to must outlive it.
class RankWriter {
 public:
  RankWriter(Job& job, const WriteRequest& request, const Writer& writer, Holders holders)
      : job_(job), request_(request), writer_(writer), holders_(holders) {}

  /// Of the files that this rank owns, in order.
  std::vector<FileDescription> describe_files(bool creates_them);
  /// Whether ranks that can share a file would write to those of others.
  bool fills_others_files() const { return holders_ == Holders::any_rank || gathers_boxes(); }

  /// Collective. For ranks that can share a file, once all files are made. `sizes` are their
  /// payloads', and are needed only if this fills_others_files().
  WriteAccount fill_shared_files(const std::vector<std::int64_t>& sizes);

  // For ranks that cannot: a file is then opened once, by its owner.
  /// Puts what this rank holds of other ranks' files into spools among `hidden`.
  void write_spools(const HiddenFiles& hidden);
  /// Collective. Once all ranks have done that, makes and fills this rank's files.
  void write_own_files(const HiddenFiles& hidden);

  // On rank 0.
  /// Given the account of all ranks, writes the sums of what they have shared.
  void complete_sums(const WriteAccount& account);
  /// Checks that the files, which their owners wrote alone, are seen whole from here.
  void require_whole(const std::vector<FileDescription>& files);

 private:
  /// Bytes `begin` to `end` of the payload of a file. They may reach beyond it on either side.
  struct Share {
    std::size_t file = 0;
    std::int64_t begin = 0;
    std::int64_t end = 0;
  };

  bool owns(std::size_t index) const;
  bool gathers_boxes() const;
  std::vector<Share> shares_of_all(const std::vector<std::int64_t>& sizes) const;
  const FileLayout& layout_of(std::size_t index);
  std::string relative_path(const FileLayout& layout) const;
  std::string full_path(const std::string& relative) const;
  std::unique_ptr<OutputFile> create(const std::string& path, std::int64_t size);
  std::unique_ptr<OutputFile> start_file(const FileLayout& layout);
  SumParts fill(const Share& share, OutputFile& file, const Job::Stream& stream);
  void for_each_share(const std::vector<Share>& shares,
                      const std::function<void(const Share&, const Job::Stream&)>& write);

  Job& job_;
  const WriteRequest& request_;
  const Writer& writer_;
  Holders holders_;
  Communicator& group_ = job_.group();
  Store& files_ = job_.stores().at(request_.path);
  std::vector<Share> own_files_;
  // The last that was asked for. A rank mostly has one file, and a layout takes long to make.
  std::optional<std::pair<std::size_t, FileLayout>> layout_;
};

}  // namespace shardwright
