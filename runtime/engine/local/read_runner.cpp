#include "runtime/engine/local/read_runner.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "formats/store/mapped_read_guard.h"
#include "runtime/device/host/cast.h"
#include "runtime/engine/local/sum_table.h"
#include "shard/crc.h"
#include "shard/fail.h"
#include "shard/strided_loop.h"

namespace shardwright {
namespace {

// Below this, setting up a mapping costs more than the copy that it saves.
constexpr std::int64_t kLeastMapped = std::int64_t{256} << 10;
constexpr std::int64_t kSmallPart = 16 << 10;
constexpr std::int64_t kReadsOfSums = 256;
constexpr std::int64_t kMostSumsAhead = 32 << 10;

}  // namespace

std::span<std::byte> Buffer::take(std::int64_t size) {
  if (size > memory_.nbytes()) {
    memory_ = Tensor();
    memory_ = Tensor::empty({size}, DType::uint8);
  }
  return {memory_.data(), static_cast<std::size_t>(size)};
}

void Buffer::shrink_to(std::int64_t size) {
  if (memory_.nbytes() > size) memory_ = Tensor();
}

/// The bytes of a read, wherever they are, by their offsets in the file.
class ReadRunner::Window final : public ByteSource {
 public:
  Window(const File& file, const Read& read, const std::byte* data)
      : file(file), begin(read.begin), end(read.end), data_(data) {}

  const std::byte* at(std::int64_t offset) const { return data_ + (offset - begin); }
  std::span<const std::byte> range(std::int64_t from, std::int64_t to) const {
    if (from < begin || to > end || from > to) {
      fail<FormatError>("{}: corrupt: the item near offset {} points outside itself",
                        printable(file.path()), from);
    }
    return {at(from), at(to)};
  }
  void read(std::int64_t offset, std::span<std::byte> out) const override {
    std::memcpy(out.data(), range(offset, offset + std::ssize(out)).data(), out.size());
  }
  bool is_in_memory() const override { return true; }

  const File& file;
  const std::int64_t begin;
  const std::int64_t end;

 private:
  const std::byte* data_;
};

// The bytes are mapped if that pays, read straight into the target if they are just what it should
// hold, and staged otherwise.
void ReadRunner::run(const Read& read, const File& file, Caching caching,
                     const std::byte* fetched) {
  const std::int64_t size = read.end - read.begin;
  shared_.tally.bytes_read += size;
  ++shared_.tally.reads;
  sums_table_ = -1;
  const std::optional<Encoding>& encoding = read.file().encoding;
  unchecked_end_ = encoding && encoding->is_checked() ? read.end : 0;
  open_.reset();
  is_mapped_ = false;
  joints_.clear();
  for (const ReadPart& part : read.parts) {
    if (part.piece.source.checksum.kind == Checksum::Kind::whole)
      joints_.insert(joints_.end(), {part.begin, part.end});
  }
  std::ranges::sort(joints_);

  const ReadPart& first = read.parts[0];
  const bool is_verbatim = read.parts.size() == 1 && first.is_verbatim();
  // Pages that the kernel has just zeroed are in the cache, where its own copy is the quickest.
  const bool is_left_to_kernel = is_verbatim &&
                                 first.piece.source.checksum.kind == Checksum::Kind::none &&
                                 shared_.fresh_pages.starts_in_fresh_page(first.piece);
  const bool may_map = size >= kLeastMapped && !is_left_to_kernel;
  if (fetched != nullptr) {
    serve_parts(read, Window(file, read, fetched), caching);
  } else if (const auto mapped = may_map ? file.map(read.begin, size) : nullptr) {
    is_mapped_ = true;
    // Only touching a mapped page shows that it can be read.
    if (caching == Caching::discarded) caching = Caching::cached;
    const MappedReadGuard guard({mapped.get(), static_cast<std::size_t>(size)});
    const auto require_sound = [&] {
      // The rest of a cut file's last page reads as zeros, with no fault.
      file.require_unchanged();
      if (guard.failed()) fail<IoError>("{}: cannot read: I/O error", printable(file.path()));
    };
    try {
      serve_parts(read, Window(file, read, mapped.get()), caching);
    } catch (const FormatError&) {
      require_sound();
      throw;
    }
    require_sound();
  } else if (is_verbatim) {
    shared_.fresh_pages.fault_in(first.piece);
    mover_.fill(first.piece, [&](const Piece& piece) {
      file.read(read.begin, {piece.target, static_cast<std::size_t>(size)});
      check_and_copy(first, piece, Window(file, read, piece.target), caching, true);
    });
    close_segment(file);
  } else {
    const std::span<std::byte> staged = staging_.take(size);
    file.read(read.begin, staged);
    serve_parts(read, Window(file, read, staged.data()), caching);
  }
  shared_.tally.bytes_arrived += size;
}

void ReadRunner::serve_parts(const Read& read, const Window& window, Caching caching) {
  const Frame* frame = nullptr;
  StoredView resolved;
  for (const ReadPart& part : read.parts) {
    // The copy prefetches what comes next. After a small part that is the next part, and not the
    // gap between them.
    const bool is_small = part.end - part.begin <= kSmallPart && &part != &read.parts.back();
    distance_to_next_ = is_small ? (&part + 1)->begin - part.begin : 0;
    if (!part.piece.source.frame) {
      serve(part, window, caching);
      continue;
    }
    ReadPart inner = part;
    Piece& piece = inner.piece;
    if (piece.source.frame.get() != frame) {
      frame = piece.source.frame.get();
      resolved = frame->resolve(window, read.file());
    }
    apply_frame(piece, resolved);
    const std::int64_t element = size_of(piece.conversion.stored());
    simplify_axes(piece.axes, element, size_of(piece.conversion.result()));
    Checksum& checksum = piece.source.checksum;
    if (!shared_.verify) checksum = {};
    const bool summed = checksum.kind != Checksum::Kind::none;
    inner.begin = summed ? checksum.begin : piece.offset;
    inner.end = summed ? checksum.end : piece.offset + source_span(piece.axes, element);
    window.range(inner.begin, inner.end);
    serve(inner, window, caching);
  }
  close_segment(window.file);
}

void ReadRunner::serve(const ReadPart& part, const Window& window, Caching caching) {
  shared_.fresh_pages.fault_in(part.piece);
  mover_.fill(part.piece, [&](const Piece& piece) {
    check_and_copy(part, piece, window, caching, caching == Caching::discarded);
  });
}

void ReadRunner::close_segment(const File& file) {
  if (!open_ || open_->segment.begin == open_->segment.end) return;
  shared_.ledger.add(file.path(), open_->file, open_->name, open_->checksum, open_->segment);
  open_->segment = {open_->segment.end, open_->segment.end};
}

void ReadRunner::extend_segment(const Window& window, std::int64_t end) {
  for (Segment& segment = open_->segment; segment.end < end;) {
    const auto joint = std::ranges::upper_bound(joints_, segment.end);
    const bool reaches_joint = joint != joints_.end() && *joint <= end;
    const std::int64_t stop = reaches_joint ? *joint : end;
    segment.crc = crc32_of(window.range(segment.end, stop), segment.crc);
    segment.end = stop;
    if (reaches_joint) close_segment(window.file);
  }
}

// Sums and copies in steps that fit the cache, so that the bytes come from memory only once.
void ReadRunner::check_and_copy(const ReadPart& part, const Piece& piece, const Window& window,
                                Caching caching, bool in_place) {
  const Checksum& checksum = piece.source.checksum;
  const std::byte* source = window.at(piece.offset);
  if (checksum.kind == Checksum::Kind::none) {
    shared_.tally.bytes_unchecked +=
        std::max<std::int64_t>(part.end - std::max(part.begin, unchecked_end_), 0);
    unchecked_end_ = std::max(unchecked_end_, part.end);
    if (!in_place)
      copy_in_steps(piece.axes, piece.conversion, source, piece.target, caching, nullptr,
                    distance_to_next_);
    return;
  }
  // Skipping the other columns saves nothing once they have been fetched into a buffer.
  if (shared_.column_sums && is_mapped_) {
    if (const auto columns = ColumnSums::columns_of(part))
      return sum_columns_and_copy(part, piece, *columns, window, caching);
  }

  if (checksum.kind == Checksum::Kind::whole && (!open_ || open_->checksum != checksum)) {
    close_segment(window.file);
    open_ = {piece.source.file, piece.name, checksum, {part.begin, part.begin}};
  }
  std::int64_t summed = part.begin;
  const auto sum_up_to = [&](std::int64_t end) {
    if (checksum.kind == Checksum::Kind::whole) return extend_segment(window, end);
    if (end > summed) verify_blocks(piece, window, std::exchange(summed, end), end);
  };
  if (!in_place) {
    const std::int64_t pitch = piece.axes[0].source_stride;
    const std::int64_t row =
        source_span(std::span(piece.axes).subspan(1), size_of(piece.conversion.stored()));
    const auto look = [&](std::int64_t first, std::int64_t count) {
      sum_up_to(piece.offset + (first + count - 1) * pitch + row);
    };
    try {
      copy_in_steps(piece.axes, piece.conversion, source, piece.target, caching, std::ref(look),
                    distance_to_next_);
    } catch (const CastRefusal&) {
      sum_up_to(part.end);  // If the value is damaged, that is the fault to report.
      throw;
    }
  }
  sum_up_to(part.end);
}

void ReadRunner::sum_columns_and_copy(const ReadPart& part, const Piece& piece,
                                      SummedColumns columns, const Window& window,
                                      Caching caching) {
  const std::int64_t pitch = part.piece.axes[0].source_stride;
  const std::byte* source = window.at(piece.offset);
  ColumnCrc crc(columns.width, pitch);
  const auto look = [&](std::int64_t first, std::int64_t count) {
    for (std::int64_t row = first; row < first + count; ++row) crc.add_row(source + row * pitch);
  };
  copy_in_steps(piece.axes, piece.conversion, source, piece.target, caching, std::ref(look));
  columns.term = crc.term(pitch - columns.first - columns.width);
  shared_.column_sums->add({SummedRows{window.file.path(), part.begin, part.end, pitch}, columns,
                            piece.source.file, piece.source.checksum, piece.name});
}

void ReadRunner::fetch_sums(const Checksum& checksum, const Window& window, std::int64_t begin) {
  const std::int64_t first = place_of_sum(checksum, begin);
  std::int64_t end = place_of_sum(checksum, std::min(window.end, checksum.end) - 1) + kSumSize;
  const BlockSumCache::Table table(window.file.path(), checksum.table_offset);
  sums_ = shared_.block_sums.find(table, first, end);
  if (sums_) return;
  // Across a network, a request costs more than the sums for many further reads do.
  if (!window.file.is_local()) {
    const std::int64_t ahead = std::min((end - first) * kReadsOfSums, kMostSumsAhead);
    end = std::min(end + ahead, place_of_sum(checksum, checksum.end - 1) + kSumSize);
  }
  BlockSums stretch{first, std::vector<std::uint32_t>((end - first) / kSumSize)};
  window.file.read(first, std::as_writable_bytes(std::span(stretch.sums)));
  shared_.block_sums.keep(table, sums_ = std::make_shared<const BlockSums>(std::move(stretch)));
  shared_.tally.bytes_read += end - first;
  ++shared_.tally.reads;
}

void ReadRunner::verify_blocks(const Piece& piece, const Window& window, std::int64_t begin,
                               std::int64_t end) {
  const Checksum& checksum = piece.source.checksum;
  const std::int64_t block = checksum.block_size;
  if (sums_table_ != checksum.table_offset) {
    sums_table_ = checksum.table_offset;
    summed_end_ = begin;
    fetch_sums(checksum, window, begin);
  }
  // Parts come in file order, and begin and end with whole blocks. So the blocks before summed_end_
  // that matter have passed.
  for (begin = std::max(begin, summed_end_); begin < end; begin = summed_end_) {
    const std::int64_t first = begin - (begin - checksum.begin) % block;
    const std::int64_t last = std::min(first + block, checksum.end);
    if (begin == first) block_sum_ = block_crc(checksum.salt, first, {});
    summed_end_ = std::min(last, end);
    block_sum_ = crc32_of(window.range(begin, summed_end_), block_sum_);
    if (summed_end_ < last) return;
    const std::uint32_t expected =
        sums_->sums[(place_of_sum(checksum, first) - sums_->offset) / kSumSize];
    if (block_sum_ != expected)
      shared_.ledger.report(window.file.path(), piece.name, {first, last, block_sum_}, expected);
  }
}

}  // namespace shardwright
