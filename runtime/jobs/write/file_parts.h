#pragma once

#include <map>
#include <mutex>

#include "runtime/engine/job.h"
#include "runtime/jobs/write/file_filler.h"

// Where a file cannot be written at any offset, it is cut into parts of equal size. Each part has
// one owner, which puts it together in memory and passes it on whole.
namespace shardwright {

/// Bytes of checksums for a file's parts, by offset. None reaches from one part into the next.
/// Those of several ranks for one offset combine by exclusive or.
using Patches = std::map<std::int64_t, std::string>;
void merge_patches(Patches& into, const Patches& more);

/// Takes whole parts, in any order and on any thread.
class PartSink {
 public:
  virtual ~PartSink() = default;
  /// Whether it holds a part back until all before it have come.
  virtual bool keeps_order() const { return false; }
  /// Memory for a part, with any contents.
  virtual Buffer take_buffer() { return {}; }
  virtual void put(std::int64_t number, Buffer buffer, std::int64_t size) = 0;
};

/// Puts together one rank's parts of a file, numbers `first` to `end`. A part goes to the sink as
/// soon as its last byte is there. That may be a checksum of bytes that come much later, or that
/// another rank has, so a few parts wait until the end.
class FileParts final : private OutputFile {
 public:
  FileParts(std::int64_t part_size, std::int64_t first, std::int64_t end, PartSink& sink);

  /// What the payload of each part adds to the file's checksums, by the part's number.
  using Sums = std::map<std::int64_t, std::vector<std::uint32_t>>;
  /// Before all else: these parts have been passed on by an earlier write, which noted their sums.
  /// Those of the others are noted from now on.
  void resume(Sums kept);
  /// Of the parts that fill() has passed on since the last call. Not while batches are under way.
  Sums take_sums() { return std::exchange(noted_sums_, {}); }
  /// After fill(): the payload in the parts that were kept.
  std::int64_t bytes_kept() const { return bytes_kept_; }

  /// Passes the batches of the parts' payload to `preview`, for Job::with_streams().
  void preview(const FileLayout& layout, const Job::Stream& preview) const;
  /// Streams the payload. Returns the checksums that it has only a share of, or that lie in other
  /// parts. Parts are finished roughly in order, and at most `window` bytes out of it.
  Patches fill(const FileLayout& layout, const Job::Stream& stream, std::int64_t window);
  /// Given what all ranks' fill() have returned for these parts, passes on the last of them.
  void complete(const Patches& patches);

 private:
  struct Part {
    Buffer buffer;
    std::byte* bytes = nullptr;
    std::int64_t missing = 0;
    bool is_passed_on = false;
    bool is_kept = false;
  };

  void write(std::int64_t offset, std::span<const std::byte> bytes) override;
  void finish(bool /*sync*/) override {}
  void expect(std::int64_t begin, std::int64_t end);
  void expect_all(const FileLayout& layout);
  /// Calls `visit(offset, bytes)` for the stretch of `bytes` in each part.
  void cut(std::int64_t offset, std::span<const std::byte> bytes,
           const std::function<void(std::int64_t, std::span<const std::byte>)>& visit) const;
  /// Counts a part's payload in the checksums of `filler`, and returns its size.
  std::int64_t add_to_sums(std::int64_t number, FileFiller& filler,
                           const FileFiller::SumOf& sum_of) const;
  void add_kept_sums(FileFiller& filler);
  void note_sums(std::int64_t number, const std::byte* bytes);
  void keep_for_owner(std::int64_t offset, std::span<const std::byte> bytes);
  std::int64_t size_of_part(std::int64_t number) const;
  std::byte* open(std::int64_t number);
  void count(std::int64_t number, std::int64_t bytes);
  void pass_on_finished(std::int64_t before);

  std::int64_t part_size_;
  std::int64_t first_;
  PartSink& sink_;
  // Of these parts, in the file.
  std::int64_t begin_;
  std::int64_t end_;
  std::mutex mutex_;
  std::vector<Part> parts_;
  std::int64_t next_to_check_ = 0;
  std::vector<ByteRange> kept_;
  Sums kept_sums_;
  Sums noted_sums_;
  bool notes_sums_ = false;
  std::int64_t bytes_kept_ = 0;
  // During fill().
  std::vector<PlaceInRegion> summed_regions_;
  std::vector<const Literal*> literals_;
  Patches for_others_;
};

/// Writes a whole file from its start to its end, for a file system that allows nothing else. A
/// checksum that comes before its bytes takes a pass over the payload beforehand.
void write_in_order(FileLayout layout, OutputFile& file, const Job::Stream& stream);

}  // namespace shardwright
