#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <shardwright/box.h>
#include <shardwright/device.h>
#include <shardwright/dtype.h>

namespace shardwright {

// Offsets, sizes and strides in this file count bytes.

/// A range of a file that must be decoded, such as a deflated zip record or an HDF5 chunk.
struct Encoding {
  enum class Step : std::uint8_t { none, deflate, zlib, zstd, shuffle, fletcher32 };

  std::int64_t offset = 0;
  std::int64_t stored_size = 0;
  std::int64_t size = 0;
  /// In the order of decoding. At most one is a compression.
  std::array<Step, 3> steps{};
  /// Of the elements whose bytes are shuffled.
  std::uint8_t element_size = 1;

  /// Whether decoding itself verifies a checksum.
  bool is_checked() const;
  // NOLINTNEXTLINE(modernize-use-nullptr): clang-tidy 14 misreads a defaulted comparison.
  friend auto operator<=>(const Encoding&, const Encoding&) = default;
};

/// A file that holds payload. A catalog has one of these for each file; the engine opens it only
/// if it takes something from it.
struct SourceFile {
  std::string path;
  /// File::version() when the catalog was read from this very file, else 0. The engine refuses a
  /// file that has changed since.
  std::uint64_t version = 0;
  /// If set, the source is just that range, and offsets and checksums are of its decoded bytes.
  std::optional<Encoding> encoding;
  /// The index that lists it, if the next save may give another file its name. A file that is
  /// opened after the catalog was read is the listed one only while that index is unchanged.
  std::shared_ptr<const SourceFile> index;
};

/// The CRC-32 (zlib's) that guards bytes `begin` to `end` of a file.
struct Checksum {
  enum class Kind : std::uint8_t {
    none,
    whole,   ///< One sum, `expected`, of the whole range.
    blocks,  ///< A sum for each `block_size` bytes from `begin` (the last may be short), as
             ///< little-endian uint32 at `table_offset` of the same file. See block_crc().
  };
  Kind kind = Kind::none;
  std::uint32_t expected = 0;
  std::int64_t begin = 0;
  std::int64_t end = 0;
  std::int64_t block_size = 0;
  std::int64_t table_offset = 0;
  std::uint64_t salt = 0;

  friend bool operator==(const Checksum&, const Checksum&) = default;
};

class BinaryWriter;
class Frame;
struct Computation;

/// A shard of a live tensor, in the memory of some rank.
struct HeldShard {
  int rank = 0;
  std::size_t tensor = 0;  ///< In a numbering that the ranks share.
  Box box;
};

/// Where stored bytes are: in `file`, in `memory`, or `held` by a rank, unless they are `computed`.
/// With zero strides, a few bytes of memory make a constant.
struct Source {
  std::shared_ptr<const SourceFile> file;
  std::shared_ptr<const std::byte> memory;
  Checksum checksum;
  /// If set, offsets and strides refer to an imagined row-major copy of the frame's tensor,
  /// starting at 0, until the engine has read the frame's header.
  std::shared_ptr<const Frame> frame;
  /// Offsets and strides likewise refer to a row-major copy, until its holder looks it up.
  std::shared_ptr<const HeldShard> held;
  /// Offsets and strides likewise refer to a row-major copy of its result. See computation.h.
  std::shared_ptr<const Computation> computed;
  Device device;  ///< Of `memory`.
};

/// What stored elements still need, in this order, before they are values of their dtype.
struct ElementOps {
  bool byte_swap = false;
  bool conjugate = false;
  bool negate = false;
  friend bool operator==(const ElementOps&, const ElementOps&) = default;
};

/// A strided array in a source. Whoever makes one has checked that it stays inside its storage.
struct StoredView {
  Source source;
  std::int64_t offset = 0;  ///< Of the first element, from the start of the file or memory.
  Strides strides;          ///< Not negative.
  ElementOps ops;
};

/// Random access to the bytes of one file.
class ByteSource {
 public:
  virtual ~ByteSource() = default;
  /// Fills `out` from `offset`, or throws.
  virtual void read(std::int64_t offset, std::span<std::byte> out) const = 0;
  /// Whether a read is only a copy, so that asking again costs next to nothing.
  virtual bool is_in_memory() const { return false; }

  using Request = std::pair<std::int64_t, std::span<std::byte>>;
  /// read() for each, at the same time where that is faster.
  virtual void read_all(std::span<const Request> requests) const {
    for (const auto& [offset, out] : requests) read(offset, out);
  }
};

/// A byte range that says in its own header where its tensor lies, as a DCP item does.
class Frame {
 public:
  Frame(std::int64_t offset, std::int64_t size, Shape shape, bool is_encoded = false)
      : offset(offset), size(size), shape(std::move(shape)), is_encoded(is_encoded) {}
  virtual ~Frame() = default;
  /// Parses the header, reading only inside the range, and returns a view of `shape` whose source
  /// has just its checksum set, and its file if the frame is encoded. Offsets are that file's.
  /// Called from many threads at once.
  virtual StoredView resolve(const ByteSource& bytes, const SourceFile& file) const = 0;
  /// For the rank that is to read it; decode_frame() is the reverse.
  virtual void encode(BinaryWriter& out) const = 0;
  /// A small frame is fetched whole, header and payload in one request.
  static bool is_small(std::int64_t size, bool is_encoded) {
    return !is_encoded && size <= std::int64_t{128} << 10;
  }
  bool is_small() const { return is_small(size, is_encoded); }

  const std::int64_t offset;
  const std::int64_t size;
  const Shape shape;
  /// Whether the whole range is compressed, header and all.
  const bool is_encoded;
};

/// What a cast may do to a value. Anything more is an error.
enum class CastLoss : std::uint8_t {
  none,
  rounding,    ///< Within the target's range. Floats are truncated to integers.
  saturation,  ///< A value outside the range also becomes the nearest inside it.
  overflow,    ///< A value outside the range becomes what PyTorch makes of it.
};

/// The way from stored elements to wanted ones: `ops`, then a cast to each later dtype in turn.
class Conversion {
 public:
  Conversion() = default;
  explicit Conversion(DType stored, ElementOps ops = {}) : ops(ops), dtypes_{stored} {}

  /// Appends a cast, unless the result has that dtype already.
  void cast_to(DType dtype, CastLoss loss = CastLoss::rounding);
  std::span<const DType> dtypes() const { return {dtypes_.data(), count_}; }
  DType stored() const { return dtypes_[0]; }
  DType result() const { return dtypes_[count_ - 1]; }
  /// Of the cast that gives dtypes()[step].
  CastLoss loss(std::size_t step) const { return losses_[step]; }
  /// Whether some value could lose more than a cast allows, so that each must be looked at.
  bool needs_checking() const;
  bool is_identity() const { return count_ == 1 && ops == ElementOps{}; }
  friend bool operator==(const Conversion&, const Conversion&) = default;

  ElementOps ops;

 private:
  std::array<DType, 8> dtypes_{};
  std::array<CastLoss, 8> losses_{};
  std::uint8_t count_ = 1;
};

/// One loop of a strided copy.
struct Axis {
  std::int64_t extent = 1;
  std::int64_t source_stride = 0;
  std::int64_t target_stride = 0;
};

/// A strided copy from a source into memory. No axes means one element.
struct Piece {
  Source source;
  std::int64_t offset = 0;
  std::byte* target = nullptr;
  std::vector<Axis> axes;
  Conversion conversion;
  /// The tensor's name, for messages; the caller of the planner keeps the text alive.
  std::string_view name;
  Device target_device;
};

/// Replaces an imagined row-major layout of `shape` by the real one: the offset and strides of
/// `view`.
void apply_layout(Piece& piece, const Shape& shape, const StoredView& view);

/// Replaces the imagined layout of a framed piece by the real one that its frame resolved to.
void apply_frame(Piece& piece, const StoredView& resolved);

}  // namespace shardwright
