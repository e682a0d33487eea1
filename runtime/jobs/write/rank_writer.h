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

/// What some ranks have written, as far as rank 0 must check or complete it.
struct WriteAccount {
  struct File {
    /// Zero unless one rank has written all of it.
    std::int64_t size = 0;
    SumParts sums;
  };
  /// By path from the directory that holds the destination, which hosts may have in different
  /// places.
  std::map<std::string, File> files;

  static void merge(WriteAccount& into, const WriteAccount& later);
};

/// One rank's part in making and filling the files of a writer. File i is made by rank i modulo the
/// number of ranks, its owner. What it refers to must outlive it.
class RankWriter {
 public:
  /// The size of its payload and its receipt, by a file's number.
  using Descriptions = std::map<std::size_t, std::pair<std::int64_t, std::string>>;

  RankWriter(Job& job, const WriteRequest& request, const Writer& writer, Holders holders)
      : job_(job), request_(request), writer_(writer), holders_(holders) {}

  /// Of the files that this rank owns.
  Descriptions describe_files(bool creates_them);

  /// Collective. For ranks that can share a file, once all files are made. `sizes` are their
  /// payloads'.
  WriteAccount fill_shared_files(const std::vector<std::int64_t>& sizes);

  // For ranks that cannot: a file is then opened once, by its owner.
  /// Puts what this rank holds of other ranks' files into spools among `hidden`.
  void write_spools(const HiddenFiles& hidden);
  /// Collective. Once all ranks have done that, makes and fills this rank's files.
  WriteAccount write_own_files(const HiddenFiles& hidden, const std::vector<std::int64_t>& sizes);

  /// On rank 0, given the account of all ranks. Writes the sums of what ranks have shared, and
  /// checks that the files that they wrote alone are seen whole from here.
  void complete_files(const WriteAccount& account);

 private:
  /// Bytes `begin` to `end` of the payload of a file. They may reach beyond it on either side.
  struct Share {
    std::size_t file = 0;
    std::int64_t begin = 0;
    std::int64_t end = 0;
  };

  bool owns(std::size_t index) const;
  bool gathers_boxes() const;
  const FileLayout& layout_of(std::size_t index);
  std::string relative_path(const FileLayout& layout) const;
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
  // The last that was asked for. A rank mostly has one file, and a layout takes long to make.
  std::optional<std::pair<std::size_t, FileLayout>> layout_;
};

}  // namespace shardwright
