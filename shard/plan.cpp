#include "shard/plan.h"

#include <algorithm>
#include <unordered_map>

#include "shard/computation.h"
#include "shard/fail.h"
#include "shard/geometry.h"
#include "shard/relay.h"
#include "shard/strided_loop.h"

namespace shardwright {
namespace {

// From this size on, a request of its own, straight into the target, beats sharing a staged one.
constexpr std::int64_t kStandaloneSize = std::int64_t{256} << 10;
constexpr std::int64_t kLine = 64;

std::int64_t stored_size(const Piece& piece) { return size_of(piece.conversion.stored()); }

class Cutter {
 public:
  Cutter(const PlanLimits& limits, std::vector<ReadPart>& parts) : limits_(limits), parts_(parts) {}

  void cut(Piece piece) {
    const std::int64_t element = stored_size(piece);
    simplify_axes(piece.axes, element, size_of(piece.conversion.result()));
    const Axis outer = piece.axes[0];
    const std::int64_t row = source_span(std::span(piece.axes).subspan(1), element);
    const std::int64_t limit = usable_size(piece);
    if (row > limit || (piece.source.file && has_wide_gap(piece))) {
      for (std::int64_t i = 0; i < outer.extent; ++i) cut(rows_of(piece, i, 1));
    } else if (row + outer.extent * outer.source_stride <= std::min(limit, kStandaloneSize)) {
      emit(std::move(piece));
    } else if (!cut_at_blocks(piece)) {
      const std::int64_t stride = std::max<std::int64_t>(outer.source_stride, 1);
      const std::int64_t room = limit - std::max<std::int64_t>(row - stride, 0);
      std::int64_t step = std::max<std::int64_t>(room / stride, 1);
      // Rows that become columns are best cut between the target's cache lines.
      if (piece.axes.size() > 1 && outer.target_stride < kLine && step > kLine)
        step -= step % kLine;
      step >= outer.extent ? emit(std::move(piece)) : emit_rows(piece, 0, outer.extent, step);
    }
  }

 private:
  // What is left of a read once it has been widened to checksum blocks at both ends.
  std::int64_t usable_size(const Piece& piece) const {
    return std::max(limits_.read_size - 2 * piece.source.checksum.block_size,
                    std::max(limits_.read_size / 2, stored_size(piece)));
  }

  bool has_wide_gap(const Piece& piece) const {
    const std::span<const Axis> axes = piece.axes;
    for (std::size_t d = 0; d < axes.size(); ++d) {
      const std::int64_t inner = source_span(axes.subspan(d + 1), stored_size(piece));
      if (axes[d].source_stride - inner > limits_.merge_gap) return true;
    }
    return false;
  }

  // Cuts a long run where its blocks begin, so that all but its ends are verbatim.
  bool cut_at_blocks(const Piece& piece) {
    const Checksum& checksum = piece.source.checksum;
    const std::int64_t element = stored_size(piece);
    const std::int64_t block = checksum.block_size;
    const std::int64_t start = piece.offset - checksum.begin;
    if (!limits_.avoids_staging || checksum.kind != Checksum::Kind::blocks ||
        piece.axes.size() != 1 || piece.axes[0].source_stride != element || block % element != 0 ||
        start % element != 0) {
      return false;
    }
    const std::int64_t count = piece.axes[0].extent;
    const std::int64_t per_block = block / element;
    const std::int64_t head = std::min(count, (block - start % block) % block / element);
    const std::int64_t tail = count - (count - head) % per_block;
    emit_rows(piece, 0, head, per_block);
    emit_rows(piece, head, tail, std::max<std::int64_t>(limits_.read_size / block, 1) * per_block);
    emit_rows(piece, tail, count, per_block);
    return true;
  }

  void emit_rows(const Piece& piece, std::int64_t first, std::int64_t end, std::int64_t step) {
    for (; first < end; first += step) emit(rows_of(piece, first, std::min(step, end - first)));
  }

  void emit(Piece piece) {
    const Checksum& checksum = piece.source.checksum;
    std::int64_t begin = piece.offset;
    std::int64_t end = begin + source_span(piece.axes, stored_size(piece));
    if (checksum.kind == Checksum::Kind::blocks) {
      begin -= (begin - checksum.begin) % checksum.block_size;
      end += (checksum.block_size - (end - checksum.begin) % checksum.block_size) %
             checksum.block_size;
      end = std::min(end, checksum.end);
    } else if (checksum.kind == Checksum::Kind::whole && limits_.stripe > 0) {
      const std::int64_t element = stored_size(piece);
      // A zstd frame is cut before its header is known, so its stripes count from its first
      // element.
      const std::optional<Encoding>& encoding = piece.source.file->encoding;
      const bool is_frame = encoding && encoding->steps[0] == Encoding::Step::zstd;
      const std::int64_t origin = is_frame ? checksum.begin : 0;
      // An element belongs to the stripe in which it starts.
      const auto start_of = [&](std::int64_t stripe) {
        const std::int64_t inside =
            std::max<std::int64_t>(origin + stripe * limits_.stripe - checksum.begin, 0);
        return std::min(checksum.begin + (inside + element - 1) / element * element, checksum.end);
      };
      const std::int64_t own = (begin - origin) / limits_.stripe;
      if (end - begin > element_count(piece.axes) * element && end <= start_of(own + 1)) {
        begin = std::min(begin, start_of(own));
        end = start_of(own + 1);
      }
    } else if (checksum.kind == Checksum::Kind::whole) {
      const Axis& outer = piece.axes[0];
      const std::int64_t row = source_span(std::span(piece.axes).subspan(1), stored_size(piece));
      if (outer.source_stride > row) {
        const std::int64_t lead = (begin - checksum.begin) % outer.source_stride;
        if (lead + row <= outer.source_stride) begin -= lead;
        end = std::min(begin + outer.extent * outer.source_stride, checksum.end);
      }
    }
    parts_.push_back({std::move(piece), begin, end});
  }

  const PlanLimits& limits_;
  std::vector<ReadPart>& parts_;
};

bool stands_alone(const ReadPart& part) {
  return part.end - part.begin >= kStandaloneSize && part.is_verbatim();
}

// Bytes `begin` to `end` of a file hold a piece. Parts of pieces whose stretches do not overlap
// come in the order of those stretches, however they are cut and widened.
struct Stretch {
  std::uint32_t file;
  std::uint32_t piece;
  std::int64_t begin;
  std::int64_t end;
};

std::pair<std::int64_t, std::int64_t> bytes_around(const Piece& piece) {
  if (const Frame* frame = piece.source.frame.get())
    return {frame->offset, frame->offset + frame->size};
  const Checksum& checksum = piece.source.checksum;
  if (checksum.kind == Checksum::Kind::whole) return {checksum.begin, checksum.end};
  return {piece.offset, piece.offset + source_span(piece.axes, stored_size(piece))};
}

// Of the pieces that come from files. Those are in the order of first use, so that a plan does not
// depend on addresses.
std::vector<Stretch> stretches_in_order(const std::vector<Piece>& pieces) {
  std::unordered_map<const SourceFile*, std::uint32_t> files;
  std::vector<Stretch> stretches;
  stretches.reserve(pieces.size());
  for (std::uint32_t i = 0; i < pieces.size(); ++i) {
    if (!pieces[i].source.file) continue;
    const auto file = files.try_emplace(pieces[i].source.file.get(), files.size()).first;
    const auto [begin, end] = bytes_around(pieces[i]);
    stretches.push_back({file->second, i, begin, end});
  }
  const auto place = [](const Stretch& one) { return std::tie(one.file, one.begin, one.piece); };
  if (!std::ranges::is_sorted(stretches, {}, place)) std::ranges::sort(stretches, {}, place);
  return stretches;
}

// Takes parts in file order, and merges those that are near into reads.
class Merger {
 public:
  Merger(const PlanLimits& limits, std::vector<Read>& reads) : limits_(limits), reads_(reads) {}

  void add(ReadPart&& part) {
    if (!joins(part)) {
      finish();
      open_.begin = open_.end = part.begin;
    }
    open_.end = std::max(open_.end, part.end);
    open_.parts.push_back(std::move(part));
  }

  // A plan may have a million parts, so no read keeps room for more than it has.
  void finish() {
    if (open_.parts.empty()) return;
    reads_.push_back(
        {open_.begin,
         open_.end,
         {std::move_iterator(open_.parts.begin()), std::move_iterator(open_.parts.end())}});
    open_.parts.clear();
  }

 private:
  bool joins(const ReadPart& part) const {
    return !open_.parts.empty() && &open_.file() == part.piece.source.file.get() &&
           part.begin >= open_.parts.back().begin && part.begin - open_.end <= limits_.merge_gap &&
           part.end - open_.begin <= limits_.read_size &&
           (part.begin < open_.end || !limits_.avoids_staging ||
            (!stands_alone(part) && !stands_alone(open_.parts.front())));
  }

  const PlanLimits& limits_;
  std::vector<Read>& reads_;
  Read open_;
};

}  // namespace

bool ReadPart::is_verbatim() const {
  return !piece.source.frame && is_plain_run(piece) && begin == piece.offset &&
         end - begin == piece.axes[0].extent * stored_size(piece);
}

std::int64_t Plan::bytes_read() const {
  std::int64_t total = bytes_for_computed;
  for (const Read& read : reads) total += read.end - read.begin;
  return total;
}

void collect_pieces(const Entry& entry, std::string_view name, const Box& box,
                    const Destination& destination, std::vector<Piece>& pieces) {
  require_readable(entry, name);
  if (box.empty()) return;
  const std::size_t first = pieces.size();
  entry.append_pieces(box, destination, pieces);
  std::int64_t covered = 0;
  for (Piece& piece : std::span(pieces).subspan(first)) {
    piece.name = name;
    covered += element_count(piece.axes);
  }
  if (covered != numel(box.shape)) {
    fail<FormatError>("cannot read tensor {}: {} elements are stored for {}, which has {}",
                      quote(name), covered, to_string(box), numel(box.shape));
  }
}

Plan make_plan(std::vector<Piece> pieces, const PlanLimits& limits) {
  Plan plan;
  std::vector<ReadPart> parts;
  Cutter cutter(limits, parts);
  for (Piece& piece : pieces) {
    if (piece.source.file) continue;
    if (piece.source.computed) {
      const std::int64_t most = limits.read_size / stored_size(piece);
      cut_computed(std::move(piece), std::max<std::int64_t>(most, 1),
                   [&](Piece cut) { plan.computed.push_back(std::move(cut)); });
      continue;
    }
    cutter.cut(std::move(piece));
    for (ReadPart& part : parts) plan.copies.push_back(std::move(part.piece));
    parts.clear();
  }

  Merger merger(limits, plan.reads);
  const std::vector<Stretch> stretches = stretches_in_order(pieces);
  for (auto next = stretches.begin(); next != stretches.end();) {
    // Only the parts of pieces that overlap, as columns do, need sorting among themselves.
    const Stretch first = *next;
    for (std::int64_t end = first.begin + 1;
         next != stretches.end() && next->file == first.file && next->begin < end; ++next) {
      end = std::max(end, next->end);
      Piece& piece = pieces[next->piece];
      plan.bytes_needed += element_count(piece.axes) * stored_size(piece);
      if (piece.source.frame) {
        parts.push_back({std::move(piece), next->begin, next->end});
      } else {
        cutter.cut(std::move(piece));
      }
    }
    if (!std::ranges::is_sorted(parts, {}, &ReadPart::begin))
      std::ranges::stable_sort(parts, {}, &ReadPart::begin);
    for (ReadPart& part : parts) merger.add(std::move(part));
    parts.clear();
  }
  merger.finish();
  return plan;
}

}  // namespace shardwright
