#include "formats/common/ranks/piece_reader.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "formats/common/malformed.h"
#include "shard/binary.h"
#include "shard/dtype_traits.h"
#include "shard/strided_loop.h"

namespace shardwright {
namespace {

constexpr std::int64_t kReadAtOnce = 1 << 20;
// Reading across a gap of this size costs less than another request.
constexpr std::int64_t kCheapGap = 4096;
constexpr std::size_t kMostOpenFiles = 16;

// The bytes of an element of any dtype, followed by zeros.
using ElementBytes = std::array<std::uint8_t, 16>;

template <class T>
T leading(const ElementBytes& bytes) {
  T value;
  std::memcpy(&value, bytes.data(), sizeof value);
  return value;
}

void apply_ops(ElementBytes& bytes, DType dtype, ElementOps ops) {
  const std::int64_t part = size_of(component_of(dtype));
  for (std::int64_t at = 0; at < size_of(dtype); at += part) {
    if (ops.byte_swap) std::reverse(bytes.begin() + at, bytes.begin() + at + part);
    // The second part of a complex number is the imaginary one.
    if (ops.negate == (ops.conjugate && at > 0)) continue;
    if (is_floating_point(component_of(dtype))) {
      bytes[at + part - 1] ^= 0x80;
    } else {
      const std::uint64_t negated = 0 - leading<std::uint64_t>(bytes);
      std::memcpy(bytes.data(), &negated, part);
    }
  }
}

double widen(const ElementBytes& bytes, DType dtype) {
  if (dtype == DType::float64) return leading<double>(bytes);
  if (dtype == DType::float32) return leading<float>(bytes);
  const std::uint32_t bits = leading<std::uint16_t>(bytes);
  if (dtype == DType::bfloat16) return std::bit_cast<float>(bits << 16);
  const int exponent = static_cast<int>(bits >> 10 & 31);
  const std::uint32_t fraction = bits & 1023;
  const double beyond = fraction == 0 ? HUGE_VAL : std::nan("");
  const double size = exponent == 31  ? beyond
                      : exponent == 0 ? std::ldexp(fraction, -24)
                                      : std::ldexp(fraction + 1024, exponent - 25);
  return bits >> 15 != 0 ? -size : size;
}

// To the nearest value of `dtype`, with ties to even.
double round_to(double value, DType dtype) {
  if (std::isnan(value)) return std::numeric_limits<double>::quiet_NaN();
  if (dtype == DType::float64 || value == 0 || std::isinf(value)) return value;
  const int fraction_bits = dtype == DType::float16 ? 10 : dtype == DType::bfloat16 ? 7 : 23;
  const int highest_exponent = dtype == DType::float16 ? 15 : 127;
  const int last_bit = std::max(std::ilogb(value), 1 - highest_exponent) - fraction_bits;
  const double rounded = std::ldexp(std::nearbyint(std::ldexp(value, -last_bit)), last_bit);
  return std::ilogb(rounded) > highest_exponent ? std::copysign(HUGE_VAL, value) : rounded;
}

// Makes every bit of the result depend on every bit of `word`.
std::uint64_t scramble(std::uint64_t word) {
  for (int round = 0; round < 3; ++round) word = (word ^ word >> 31) * 0x9e3779b97f4a7c15;
  return word ^ word >> 32;
}

// The axes in the order of storage, outermost first. Their target strides count row-major
// positions.
std::vector<Axis> in_stored_order(std::vector<Axis> axes) {
  std::int64_t positions = 1;
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
    axis->target_stride = positions;
    positions *= axis->extent;
  }
  std::ranges::stable_sort(axes, std::greater(), &Axis::source_stride);
  return axes;
}

// The length of the stretches in which the elements lie without a large gap.
std::int64_t stretch_of(const std::vector<Axis>& stored_order, std::int64_t element_size) {
  std::int64_t stretch = element_size;
  for (auto axis = stored_order.rbegin(); axis != stored_order.rend(); ++axis) {
    if (axis->source_stride > stretch + kCheapGap) break;
    stretch += (axis->extent - 1) * axis->source_stride;
  }
  return stretch;
}

template <class Visit>
void for_each_place(std::span<const Axis> axes, std::int64_t offset, std::int64_t position,
                    const Visit& visit) {
  if (axes.empty()) return visit(offset, position);
  for (std::int64_t i = 0; i < axes[0].extent; ++i) {
    for_each_place(axes.subspan(1), offset + i * axes[0].source_stride,
                   position + i * axes[0].target_stride, visit);
  }
}

}  // namespace

// The stored bytes of one piece, from its first element on.
class PieceReader::Stream {
 public:
  Stream(PieceReader& reader, const Piece& piece)
      : piece_(piece), file_(reader.open(piece.source.file->path)) {}

  std::string read(std::int64_t at, std::int64_t size) try {
    const std::optional<Encoding>& encoding = piece_.source.file->encoding;
    if (!encoding) return file_->read_string(piece_.offset + at, size);
    if (!decoder_) decoder_ = make_decoder(*encoding);
    std::string bytes(size, '\0');
    decoder_->read(*file_, piece_.offset + at, writable_bytes_of(bytes));
    return bytes;
  } catch (const Malformed& fault) {
    fault.blame(file_->path());
  }

 private:
  const Piece& piece_;
  std::shared_ptr<const File> file_;
  std::unique_ptr<Decoder> decoder_;
};

std::optional<Piece> sole_piece(const Entry& entry, const Box& box) {
  if (box.empty() || !entry.defect().empty()) return std::nullopt;
  std::vector<Piece> pieces;
  entry.append_pieces(box, {.strides = Strides(box.shape.size(), 0)}, pieces);
  if (pieces.size() != 1 || !pieces[0].source.file) return std::nullopt;
  return std::move(pieces[0]);
}

bool is_row_major(const Piece& piece) {
  std::int64_t stride = size_of(piece.conversion.stored());
  for (auto axis = piece.axes.rbegin(); axis != piece.axes.rend(); ++axis) {
    if (axis->source_stride != stride) return false;
    stride *= axis->extent;
  }
  return true;
}

bool is_roundable(DType dtype) {
  return dtype == DType::float16 || dtype == DType::bfloat16 || dtype == DType::float32 ||
         dtype == DType::float64;
}

std::shared_ptr<const File> PieceReader::open(const std::string& path) {
  if (const auto known = open_.find(path); known != open_.end()) return known->second;
  if (open_.size() == kMostOpenFiles) open_.clear();
  return open_.emplace(path, files_.open(path)).first->second;
}

void PieceReader::resolve_frame(Piece& piece) {
  const Source& source = piece.source;
  if (source.frame)
    apply_frame(piece, source.frame->resolve(*open(source.file->path), *source.file));
}

bool PieceReader::have_equal_bytes(const Piece& a, const Piece& b, std::int64_t size) {
  Stream first(*this, a);
  Stream second(*this, b);
  for (std::int64_t at = 0; at < size; at += kReadAtOnce) {
    const std::int64_t count = std::min(kReadAtOnce, size - at);
    if (first.read(at, count) != second.read(at, count)) return false;
  }
  return true;
}

// A sum does not depend on the order of its terms, so the piece is read from front to back.
std::uint64_t PieceReader::digest(const Piece& piece, std::optional<DType> precision) {
  const DType dtype = piece.conversion.stored();
  const std::int64_t size = size_of(dtype);
  const std::vector<Axis> axes = in_stored_order(piece.axes);
  const std::int64_t span = source_span(axes, size);
  const std::int64_t window_size = std::min(stretch_of(axes, size), kReadAtOnce);
  const bool has_ops = piece.conversion.ops != ElementOps{};

  Stream stream(*this, piece);
  std::string window;
  std::int64_t window_start = 0;
  std::uint64_t sum = 0;
  for_each_place(axes, 0, 0, [&](std::int64_t offset, std::int64_t position) {
    if (offset < window_start || offset + size > window_start + std::ssize(window)) {
      window = stream.read(offset, std::min(window_size, span - offset));
      window_start = offset;
    }
    ElementBytes bytes{};
    std::memcpy(bytes.data(), &window[offset - window_start], size);
    if (has_ops) apply_ops(bytes, dtype, piece.conversion.ops);
    auto words = std::bit_cast<std::array<std::uint64_t, 2>>(bytes);
    if (precision)
      words[0] = std::bit_cast<std::uint64_t>(round_to(widen(bytes, dtype), *precision));
    sum += scramble(scramble(scramble(position + 1) + words[0]) + words[1]);
  });
  return sum;
}

}  // namespace shardwright
