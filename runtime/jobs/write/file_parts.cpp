#include "runtime/jobs/write/file_parts.h"

#include <algorithm>
#include <cstring>

#include "shard/binary.h"
#include "shard/crc.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

constexpr std::int64_t kSumBytes = sizeof(std::uint32_t);

// Passes on parts that come in any order, in the right one.
class InOrderSink final : public PartSink {
 public:
  explicit InOrderSink(OutputFile& file) : file_(file) {}

  bool keeps_order() const override { return true; }
  void put(std::int64_t number, Buffer buffer, std::int64_t size) override {
    const std::lock_guard lock(mutex_);
    waiting_.emplace(number, std::pair(std::move(buffer), size));
    for (; !waiting_.empty() && waiting_.begin()->first == next_; ++next_) {
      auto [memory, count] = std::move(waiting_.extract(next_).mapped());
      file_.write(written_, memory.take(count));
      written_ += count;
    }
  }

 private:
  OutputFile& file_;
  std::mutex mutex_;
  std::map<std::int64_t, std::pair<Buffer, std::int64_t>> waiting_;
  std::int64_t next_ = 0;
  std::int64_t written_ = 0;
};

class DiscardingFile : public OutputFile {
 public:
  void write(std::int64_t /*offset*/, std::span<const std::byte> /*bytes*/) override {}
  void finish(bool /*sync*/) override {}
};

// Makes what is written to it part of a layout's literals.
class LiteralEditor final : public DiscardingFile {
 public:
  explicit LiteralEditor(FileLayout& layout) : layout_(layout) {
    std::erase_if(layout.literals, [](const Literal& one) { return one.end() == one.offset; });
    std::ranges::sort(layout.literals, {}, &Literal::offset);
    sorted_ = std::ssize(layout.literals);
  }

  void write(std::int64_t offset, std::span<const std::byte> bytes) override {
    const std::string text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    const std::lock_guard lock(mutex_);
    const auto first = layout_.literals.begin();
    const auto after =
        std::ranges::upper_bound(first, first + sorted_, offset, {}, &Literal::offset);
    if (after != first && offset < (after - 1)->end()) {
      (after - 1)->bytes.replace(offset - (after - 1)->offset, text.size(), text);
    } else {
      layout_.literals.push_back({offset, text});
    }
  }

 private:
  FileLayout& layout_;
  std::ptrdiff_t sorted_ = 0;
  std::mutex mutex_;
};

bool has_sum_before_bytes(const Region& region) {
  return !region.crc_offsets.empty() || (region.checksum.kind == Checksum::Kind::blocks &&
                                         region.checksum.table_offset < region.offset);
}

}  // namespace

void merge_patches(Patches& into, const Patches& more) {
  for (const auto& [offset, bytes] : more) {
    std::string& known = into[offset];
    known.resize(bytes.size());
    for (std::size_t i = 0; i < bytes.size(); ++i)
      known[i] = static_cast<char>(known[i] ^ bytes[i]);
  }
}

FileParts::FileParts(std::int64_t part_size, std::int64_t first, std::int64_t end, PartSink& sink)
    : part_size_(part_size),
      first_(first),
      sink_(sink),
      begin_(first * part_size),
      end_(end * part_size),
      parts_(end - first) {}

void FileParts::resume(Sums kept) {
  notes_sums_ = true;
  for (const auto& [number, sums] : kept) {
    Part& part = parts_.at(number - first_);
    part.is_kept = part.is_passed_on = true;
    kept_.push_back({number * part_size_, (number + 1) * part_size_});
  }
  kept_sums_ = std::move(kept);
}

void FileParts::preview(const FileLayout& layout, const Job::Stream& preview) const {
  const std::vector<const Region*> regions = regions_in_order(layout);
  for (const auto& [begin, end] : ranges_without({begin_, end_}, kept_))
    preview(batches_of_range(regions, begin, end, end_, {}));
}

std::int64_t FileParts::add_to_sums(std::int64_t number, FileFiller& filler,
                                    const FileFiller::SumOf& sum_of) const {
  const auto end_of = [](const PlaceInRegion& one) { return one.region->offset + one.region_size; };
  const std::int64_t begin = number * part_size_;
  const std::int64_t end = begin + size_of_part(number);
  std::int64_t payload = 0;
  for (auto next = std::ranges::upper_bound(summed_regions_, begin, {}, end_of);
       next != summed_regions_.end() && next->region->offset < end; ++next) {
    const std::int64_t from = std::max(begin, next->region->offset);
    const std::int64_t count = std::min(end, end_of(*next)) - from;
    filler.add_to_sums({next->region, next->region_size, from - next->region->offset}, count,
                       sum_of);
    payload += count;
  }
  return payload;
}

// A part cannot be read back from an upload, so it is asked now what add_kept_sums() will ask.
void FileParts::note_sums(std::int64_t number, const std::byte* bytes) {
  DiscardingFile nowhere;
  FileFiller trial = FileFiller::of_sums(nowhere);
  std::vector<std::uint32_t> sums;
  add_to_sums(number, trial, [&](std::int64_t offset, std::int64_t size, std::uint32_t) {
    return sums.emplace_back(
        crc32_of({bytes + offset % part_size_, static_cast<std::size_t>(size)}));
  });
  const std::lock_guard lock(mutex_);
  noted_sums_[number] = std::move(sums);
}

void FileParts::add_kept_sums(FileFiller& filler) {
  for (const auto& part : std::exchange(kept_sums_, {})) {
    std::size_t next = 0;
    bytes_kept_ +=
        add_to_sums(part.first, filler, [&](std::int64_t, std::int64_t size, std::uint32_t before) {
          return crc32_join(before, part.second.at(next++), size);
        });
  }
}

void FileParts::expect(std::int64_t begin, std::int64_t end) {
  for (begin = std::max(begin, begin_), end = std::min(end, end_); begin < end;) {
    const std::int64_t stop = std::min(end, (begin / part_size_ + 1) * part_size_);
    parts_[begin / part_size_ - first_].missing += stop - begin;
    begin = stop;
  }
}

void FileParts::expect_all(const FileLayout& layout) {
  for (const Region& region : layout.regions) {
    expect(region.offset, region.offset + region.size());
    for (const std::int64_t at : region.crc_offsets) expect(at, at + kSumBytes);
    if (const Checksum& sums = region.checksum; sums.kind == Checksum::Kind::blocks) {
      const std::int64_t blocks = (sums.end - sums.begin + sums.block_size - 1) / sums.block_size;
      expect(sums.table_offset, sums.table_offset + blocks * kSumBytes);
    }
  }
  for (const Literal& literal : layout.literals) {
    if (literal.produce) expect(literal.offset, literal.end());
  }
}

Patches FileParts::fill(const FileLayout& layout, const Job::Stream& stream, std::int64_t window) {
  end_ = std::min(end_, layout.size);
  literals_ = layout.literals_in_order();
  expect_all(layout);
  const std::vector<const Region*> regions = regions_in_order(layout);
  FileFiller filler(*this, /*sync=*/false);
  const WriteRun write_run = filler.writer();
  if (notes_sums_) {
    for (const Region* region : regions) summed_regions_.push_back({region, region->size()});
    add_kept_sums(filler);
  }

  const auto stream_range = [&](std::int64_t at, std::int64_t end) {
    while (at < end) {
      // A sink that keeps the order needs a stop now and then, or one slow read would let all the
      // others pile up.
      const std::int64_t stop = sink_.keeps_order() ? std::min(end, at + window) : end;
      // Batches have whole elements, which may reach over the ends of the range.
      const auto write_inside = [&](const PlaceInRegion& place, std::span<const std::byte> bytes) {
        const std::int64_t offset = place.region->offset + place.at;
        const std::int64_t from = std::max(offset, at);
        const std::int64_t to = std::min(offset + std::ssize(bytes), stop);
        if (from >= to) return;
        write_run({place.region, place.region_size, place.at + from - offset},
                  bytes.subspan(from - offset, to - from));
      };
      pass_on_finished(stop);
      stream(batches_of_range(regions, at, stop, window, write_inside));
      at = stop;
    }
  };
  std::int64_t reached = begin_;
  const auto stream_until = [&](std::int64_t end) {
    for (const ByteRange& range : ranges_without({reached, end}, kept_))
      stream_range(range.begin, range.end);
  };
  // A large literal can only be made from its start, so it takes its turn between the batches.
  for (const Literal* literal : literals_) {
    if (!literal->produce || literal->end() <= begin_ || literal->offset >= end_) continue;
    stream_until(literal->offset);
    literal->stream([&](std::int64_t offset, std::span<const std::byte> bytes) {
      cut(offset, bytes, [&](std::int64_t from, std::span<const std::byte> some) {
        if (from >= begin_ && from < end_) write(from, some);
      });
    });
    reached = std::min(literal->end(), end_);
  }
  stream_until(end_);
  pass_on_finished(end_);

  for (std::size_t i = 0; i < parts_.size(); ++i) {
    if (!parts_[i].is_passed_on) open(first_ + static_cast<std::int64_t>(i));
  }
  literals_.clear();
  notes_sums_ = false;
  summed_regions_ = {};
  for (const auto& [offset, sum] : filler.partial_sums())
    cut(offset, bytes_of(object_bytes(sum)), std::bind_front(&FileParts::keep_for_owner, this));
  return std::move(for_others_);
}

void FileParts::complete(const Patches& patches) {
  for (const auto& [offset, bytes] : patches) {
    if (offset >= begin_ && offset < end_) write(offset, bytes_of(bytes));
  }
  if (!std::ranges::all_of(parts_, &Part::is_passed_on))
    throw Error("internal error: a part of a file lacks some of its bytes");
}

void FileParts::cut(
    std::int64_t offset, std::span<const std::byte> bytes,
    const std::function<void(std::int64_t, std::span<const std::byte>)>& visit) const {
  while (!bytes.empty()) {
    const auto some = bytes.first(std::min(std::ssize(bytes), part_size_ - offset % part_size_));
    visit(offset, some);
    offset += std::ssize(some);
    bytes = bytes.subspan(some.size());
  }
}

void FileParts::keep_for_owner(std::int64_t offset, std::span<const std::byte> bytes) {
  const std::lock_guard lock(mutex_);
  for_others_[offset].assign(reinterpret_cast<const char*>(bytes.data()), bytes.size());
}

void FileParts::write(std::int64_t offset, std::span<const std::byte> bytes) {
  cut(offset, bytes, [&](std::int64_t at, std::span<const std::byte> some) {
    if (at < begin_ || at >= end_) return keep_for_owner(at, some);
    if (parts_[at / part_size_ - first_].is_kept) return;
    std::memcpy(open(at / part_size_) + at % part_size_, some.data(), some.size());
    count(at / part_size_, std::ssize(some));
  });
}

std::int64_t FileParts::size_of_part(std::int64_t number) const {
  return std::min(part_size_, end_ - number * part_size_);
}

std::byte* FileParts::open(std::int64_t number) {
  const std::lock_guard lock(mutex_);
  Part& part = parts_[number - first_];
  if (part.is_passed_on) throw Error("internal error: a part of a file got too many bytes");
  if (part.bytes != nullptr) return part.bytes;
  const std::int64_t begin = number * part_size_;
  const std::int64_t end = begin + size_of_part(number);
  part.buffer = sink_.take_buffer();
  part.bytes = part.buffer.take(end - begin).data();
  if (part.missing < end - begin) std::memset(part.bytes, 0, end - begin);
  for (auto next = std::ranges::upper_bound(literals_, begin, {}, &Literal::end);
       next != literals_.end() && (*next)->offset < end; ++next) {
    const Literal& literal = **next;
    if (literal.produce) continue;
    const std::int64_t from = std::max(literal.offset, begin);
    std::memcpy(part.bytes + (from - begin), literal.bytes.data() + (from - literal.offset),
                std::min(literal.end(), end) - from);
  }
  return part.bytes;
}

void FileParts::count(std::int64_t number, std::int64_t bytes) {
  std::unique_lock lock(mutex_);
  Part& part = parts_[number - first_];
  part.missing -= bytes;
  if (part.missing != 0) return;
  part.is_passed_on = true;
  Buffer buffer = std::exchange(part.buffer, {});
  lock.unlock();
  if (notes_sums_) note_sums(number, part.bytes);
  sink_.put(number, std::move(buffer), size_of_part(number));
}

// For the parts that no write will come to, as they have only small literals.
void FileParts::pass_on_finished(std::int64_t before) {
  for (; next_to_check_ < std::ssize(parts_) && (first_ + next_to_check_) * part_size_ < before;
       ++next_to_check_) {
    if (parts_[next_to_check_].is_passed_on || parts_[next_to_check_].missing > 0) continue;
    open(first_ + next_to_check_);
    count(first_ + next_to_check_, 0);
  }
}

void write_in_order(FileLayout layout, OutputFile& file, const Job::Stream& stream) {
  constexpr std::int64_t kPart = std::int64_t{1} << 20;
  constexpr std::int64_t kWindow = std::int64_t{16} << 20;
  if (std::ranges::any_of(layout.regions, has_sum_before_bytes)) {
    LiteralEditor sums(layout);
    FileFiller filler = FileFiller::of_sums(sums);
    stream(batches_of_share(layout, 0, payload_size(layout), filler.writer()));
    for (Region& region : layout.regions) region = {region.offset, std::move(region.slots)};
  }
  InOrderSink sink(file);
  FileParts parts(kPart, 0, (layout.size + kPart - 1) / kPart, sink);
  parts.complete(parts.fill(layout, stream, kWindow));
}

}  // namespace shardwright
