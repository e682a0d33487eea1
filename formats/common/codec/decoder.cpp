#include "formats/common/codec/decoder.h"

#include <algorithm>
#include <list>

#include "formats/common/codec/decompressor.h"
#include "formats/common/malformed.h"

namespace shardwright {
namespace {

using Step = Encoding::Step;
using Buffer = std::vector<std::byte>;

constexpr std::int64_t kBlock = 128 << 10;
// A stream up to this size is decoded at once and kept, so any order of reads is cheap.
constexpr std::int64_t kLargestKept = 2 << 20;
// One for each byte of a shuffled complex128, and a few for threads that overtake each other.
constexpr std::size_t kMostCursors = 20;
constexpr std::int64_t kMostCursorMemory = 12 << 20;
constexpr std::int64_t kFletcherSize = 4;

// One step of decoding, which reads from the step before it.
class Layer : public Decoder {
 public:
  explicit Layer(std::int64_t size) : size(size) {}
  void read(const ByteSource& file, std::int64_t offset, std::span<std::byte> out) final {
    if (offset < 0 || offset > size || std::ssize(out) > size - offset) {
      fail<Malformed>("corrupt: {} bytes are needed at {}, but it decodes to only {}", out.size(),
                      offset, size);
    }
    if (!out.empty()) fill(file, offset, out);
  }

  std::int64_t size;

 private:
  virtual void fill(const ByteSource& file, std::int64_t offset, std::span<std::byte> out) = 0;
};

class StoredLayer final : public Layer {
 public:
  explicit StoredLayer(const Encoding& encoding)
      : Layer(encoding.stored_size), begin_(encoding.offset) {}
  std::int64_t memory() const override { return 0; }

 private:
  void fill(const ByteSource& file, std::int64_t offset, std::span<std::byte> out) override {
    file.read(begin_ + offset, out);
  }

  std::int64_t begin_;
};

// A place in a compressed stream, and the decoded bytes just before it.
class Cursor {
 public:
  Cursor(Layer& stored, Step step)
      : stored_(stored),
        decompressor_(make_decompressor(step)),
        most_input_(step == Step::zlib ? kBlock : 8 * kBlock) {}

  std::int64_t begin() const { return end_ - std::ssize(window_); }
  std::int64_t end() const { return end_; }
  bool has_ended() const { return decompressor_ == nullptr; }
  std::span<const std::byte> from(std::int64_t offset) const {
    return std::span(window_).subspan(offset - begin());
  }
  std::int64_t memory() const {
    return static_cast<std::int64_t>(window_.capacity() + input_.capacity()) +
           (has_ended() ? 0 : decompressor_->memory());
  }

  /// Decodes `count` more bytes, or all that are left. A block of the earlier ones stays.
  void advance(const ByteSource& file, std::int64_t count) {
    const std::int64_t kept = std::min(std::ssize(window_), kBlock);
    window_.erase(window_.begin(), window_.end() - kept);
    window_.resize(kept + count);
    std::span<std::byte> out = std::span(window_).subspan(kept);
    while (!out.empty() && !has_ended()) {
      if (unused_.empty()) fetch(file);
      const std::size_t before = unused_.size() + out.size();
      const bool may_end = decompressor_->advance(unused_, out);
      if (may_end && unused_.empty() && fetched_ == stored_.size) {
        decompressor_ = nullptr;
        input_ = Buffer();
      } else if (before == unused_.size() + out.size()) {
        fail<Malformed>("truncated or corrupt: the compressed data ends too early");
      }
    }
    window_.resize(window_.size() - out.size());
    end_ += count - std::ssize(out);
  }

 private:
  void fetch(const ByteSource& file) {
    input_.resize(std::min(std::clamp(fetched_ / 4, kBlock, most_input_), stored_.size - fetched_));
    stored_.read(file, fetched_, input_);
    fetched_ += std::ssize(input_);
    unused_ = input_;
  }

  Layer& stored_;
  std::unique_ptr<Decompressor> decompressor_;
  // Requests grow as a long stream goes on, which suits slow storage. Those of HDF5's zlib do not,
  // since a shuffled chunk needs many cursors at once.
  std::int64_t most_input_;
  Buffer input_;
  std::span<const std::byte> unused_;
  std::int64_t fetched_ = 0;
  Buffer window_;
  std::int64_t end_ = 0;
};

class CompressedLayer final : public Layer {
 public:
  CompressedLayer(std::unique_ptr<Layer> stored, Step step, std::int64_t size)
      : Layer(size), stored_(std::move(stored)), step_(step) {}

  std::int64_t memory() const override {
    std::int64_t total = stored_->memory();
    for (const Cursor& cursor : cursors_) total += cursor.memory();
    return total;
  }

  /// Decodes the stream to its end, or to just past `size`, and returns how far that is.
  std::int64_t scan(const ByteSource& file) {
    Cursor cursor(*stored_, step_);
    if (size <= kLargestKept) cursor.advance(file, size + 1);
    // Starting small, since a stream of unknown size is often tiny.
    for (std::int64_t count = 4096; !cursor.has_ended() && cursor.end() <= size;) {
      cursor.advance(file, count);
      count = std::min(2 * count, kBlock);
    }
    is_scanned_ = cursor.end() == size;
    return cursors_.emplace_front(std::move(cursor)).end();
  }
  void set_scanned_size(std::int64_t found) {
    size = found;
    is_scanned_ = true;
  }

 private:
  [[noreturn]] void wrong_size() const {
    fail<Malformed>("corrupt: it does not decode to the {} bytes that are expected", size);
  }

  void fill(const ByteSource& file, std::int64_t offset, std::span<std::byte> out) override try {
    // zlib's checksum comes last, where a reader of one slice would never get.
    if (!is_scanned_ && (size <= kLargestKept || step_ == Step::zlib) && scan(file) != size) {
      wrong_size();
    }
    Cursor& cursor = cursor_before(offset);
    while (!out.empty()) {
      if (offset < cursor.end()) {
        const std::size_t count = std::min(out.size(), cursor.from(offset).size());
        std::copy_n(cursor.from(offset).begin(), count, out.begin());
        offset += static_cast<std::int64_t>(count);
        out = out.subspan(count);
      } else if (cursor.has_ended()) {
        wrong_size();
      } else {
        cursor.advance(file, std::min(kBlock, size - cursor.end()));
      }
    }
  } catch (...) {
    cursors_.clear();
    throw;
  }

  // The list has the most recently used first.
  Cursor& cursor_before(std::int64_t offset) {
    auto best = cursors_.end();
    for (auto cursor = cursors_.begin(); cursor != cursors_.end(); ++cursor) {
      if (cursor->begin() > offset) continue;
      if (best == cursors_.end() || cursor->end() > best->end()) best = cursor;
    }
    if (best == cursors_.end()) {
      if (cursors_.size() == kMostCursors || memory() > kMostCursorMemory) cursors_.pop_back();
      return cursors_.emplace_front(*stored_, step_);
    }
    cursors_.splice(cursors_.begin(), cursors_, best);
    return *best;
  }

  std::unique_ptr<Layer> stored_;
  Step step_;
  bool is_scanned_ = false;
  std::list<Cursor> cursors_;
};

// HDF5's shuffle: the first bytes of all elements, then the second ones, and so on. Bytes that make
// no whole element stay at the end.
class ShuffledLayer final : public Layer {
 public:
  ShuffledLayer(std::unique_ptr<Layer> stored, std::int64_t element_size)
      : Layer(stored->size), stored_(std::move(stored)), width_(element_size) {}
  std::int64_t memory() const override { return stored_->memory(); }

 private:
  void fill(const ByteSource& file, std::int64_t offset, std::span<std::byte> out) override {
    const std::int64_t elements = size / width_;
    const std::int64_t end = std::clamp(elements * width_, offset, offset + std::ssize(out));
    Buffer plane;
    // Last plane first, or one cursor would run ahead to the next plane and lose its place.
    for (std::int64_t byte = width_ - 1; byte >= 0 && end > offset; --byte) {
      const std::int64_t first = (offset - byte + width_ - 1) / width_;
      plane.resize((end - byte + width_ - 1) / width_ - first);
      stored_->read(file, byte * elements + first, plane);
      for (std::int64_t i = 0, at = first * width_ + byte - offset; i < std::ssize(plane); ++i) {
        out[at + i * width_] = plane[i];
      }
    }
    stored_->read(file, end, out.subspan(end - offset));
  }

  std::unique_ptr<Layer> stored_;
  std::int64_t width_;
};

// HDF5's Fletcher-32, over big-endian 16-bit words. It follows the data.
class FletcherLayer final : public Layer {
 public:
  explicit FletcherLayer(std::unique_ptr<Layer> stored)
      : Layer(stored->size - kFletcherSize), stored_(std::move(stored)) {}
  std::int64_t memory() const override { return stored_->memory(); }

 private:
  void fill(const ByteSource& file, std::int64_t offset, std::span<std::byte> out) override {
    if (!is_verified_) verify(file);
    stored_->read(file, offset, out);
  }

  void verify(const ByteSource& file) {
    // The remainder modulo 65535, except that only zero gives zero.
    const auto fold = [](std::uint64_t sum) { return sum == 0 ? 0 : (sum - 1) % 0xffff + 1; };
    std::uint64_t low = 0;
    std::uint64_t high = 0;
    Buffer block;
    for (std::int64_t at = 0; at < size; at += kBlock) {
      block.resize(std::min(kBlock, size - at));
      stored_->read(file, at, block);
      if (block.size() % 2 != 0) block.emplace_back();
      for (std::size_t i = 0; i < block.size(); i += 2) {
        low += std::to_integer<unsigned>(block[i]) << 8 | std::to_integer<unsigned>(block[i + 1]);
        high += low;
      }
      low = fold(low);
      high = fold(high);
    }
    std::uint32_t expected = 0;
    stored_->read(file, size, std::as_writable_bytes(std::span(&expected, 1)));
    if (const std::uint64_t found = high << 16 | low; found != expected) {
      fail<Malformed>("corrupt: its checksum is {:08x} but should be {:08x}", found, expected);
    }
    is_verified_ = true;
  }

  std::unique_ptr<Layer> stored_;
  bool is_verified_ = false;
};

}  // namespace

std::unique_ptr<Decoder> make_decoder(const Encoding& encoding) {
  std::unique_ptr<Layer> layer = std::make_unique<StoredLayer>(encoding);
  const std::span<const Step> steps = encoding.steps;
  for (auto step = steps.begin(); step != steps.end(); ++step) {
    if (*step == Step::shuffle) {
      layer = std::make_unique<ShuffledLayer>(std::move(layer), encoding.element_size);
    } else if (*step == Step::fletcher32) {
      layer = std::make_unique<FletcherLayer>(std::move(layer));
    } else if (*step != Step::none) {
      const std::int64_t sums = std::count(step, steps.end(), Step::fletcher32);
      layer = std::make_unique<CompressedLayer>(std::move(layer), *step,
                                                encoding.size + sums * kFletcherSize);
    }
    if (layer->size < 0) break;
  }
  if (layer->size != encoding.size) {
    fail<Malformed>("corrupt: it has {} bytes, but {} are expected", layer->size, encoding.size);
  }
  return layer;
}

std::shared_ptr<const SourceFile> encoded_source(const SourceFile& file, const Encoding& encoding) {
  return std::make_shared<const SourceFile>(
      SourceFile{file.path, file.version, encoding, file.index});
}

DecodedBytes::DecodedBytes(const ByteSource& file, const Encoding& encoding)
    : file_(file), encoding_(encoding), decoder_(make_decoder(encoding)) {}

DecodedBytes::DecodedBytes(const ByteSource& file, std::int64_t offset, std::int64_t stored_size,
                           std::int64_t limit)
    : file_(file), encoding_{offset, stored_size, 0, {Step::zstd}} {
  auto layer = std::make_unique<CompressedLayer>(std::make_unique<StoredLayer>(encoding_),
                                                 Step::zstd, limit);
  encoding_.size = layer->scan(file);
  if (encoding_.size > limit) {
    fail<Malformed>("it expands too far: the limit is {} bytes, from these {}", limit, stored_size);
  }
  layer->set_scanned_size(encoding_.size);
  decoder_ = std::move(layer);
}

}  // namespace shardwright
