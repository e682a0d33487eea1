#pragma once

#include <map>

#include "runtime/jobs/write/kept_stretches.h"
#include "runtime/jobs/write/resumer.h"

namespace shardwright {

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

/// One rank's part in making and filling the files of a writer on a file system. What it refers to
/// must outlive it.
class RankWriter {
 public:
  RankWriter(RankLayouts& layouts, Resumer& resumer, Store& files)
      : layouts_(layouts), resumer_(resumer), files_(files) {}

  /// Of the files that this rank owns, in order.
  std::vector<FileDescription> describe_files(bool creates_them);
  /// The path of the file with this number and description.
  std::string path_of(const FileDescription& file, std::size_t index) const;

  /// Collective. For a resumed write, once its files are described: finds what is whole of them,
  /// which the rest then leaves alone. Returns the bytes of all ranks.
  std::int64_t keep_whole_stretches(bool shares_files);

  /// Collective. For ranks that can share a file, once all files are made. `sizes` are their
  /// payloads', and are needed only if the ranks fill each other's files.
  WriteAccount fill_shared_files(const std::vector<std::int64_t>& sizes);
  /// Collective. For ranks that cannot: each file is made and filled by its owner alone.
  void write_own_files();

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

  std::vector<Share> shares_of_all(const std::vector<std::int64_t>& sizes) const;
  std::string relative_path(const FileLayout& layout) const;
  std::string full_path(const std::string& relative) const;
  std::unique_ptr<OutputFile> create(const std::string& path, std::int64_t size);
  std::unique_ptr<OutputFile> start_file(const FileLayout& layout);
  std::unique_ptr<OutputFile> restart_file(const FileLayout& layout);
  void finish(OutputFile& file, const std::string& path, bool sync);
  std::map<std::size_t, std::vector<SummedRange>> stretches_to_check(bool shares_files) const;
  std::span<const ByteRange> kept_of(std::size_t file) const;
  void add_sums(const FileLayout& layout, SumParts sums);
  void fill(const Share& share, bool fills_boxes, OutputFile& file, const Job::Stream& stream);
  void take_stretches();
  void for_each_share(const std::vector<Share>& shares,
                      const std::function<void(const Share&, const Job::Stream&)>& write);

  RankLayouts& layouts_;
  Resumer& resumer_;
  Store& files_;
  const WriteRequest& request_ = layouts_.request;
  Communicator& group_ = layouts_.job.group();
  std::vector<Share> own_files_;
  WriteAccount account_;
  /// By file, of all ranks.
  std::map<std::size_t, std::vector<ByteRange>> kept_;
  /// Of the file that is being filled, and its number.
  std::optional<StretchRecorder> recorder_;
  std::size_t recorded_file_ = 0;
  /// What this rank has written in the present leg.
  std::vector<std::pair<std::size_t, SummedRange>> written_;
};

}  // namespace shardwright
