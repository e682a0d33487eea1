#pragma once

// formats/common/codec/ decodes compressed and filtered ranges of files: deflate, zstd, and HDF5's
// shuffle and checksum. It may use shard/. Start with Decoder, below, which gives random access on
// top of a Decompressor's single pass.

#include <memory>

#include "shard/piece.h"

namespace shardwright {

/// Random access to the decoded bytes of an Encoding, in a few MiB of memory. Reads that move
/// forward take time linear in the size, even in several interleaved runs; any other read decodes
/// from the start again. For one thread at a time. Faults are Malformed.
class Decoder {
 public:
  virtual ~Decoder() = default;
  /// `file` has the stored bytes, and is the same file in every call.
  virtual void read(const ByteSource& file, std::int64_t offset, std::span<std::byte> out) = 0;
  /// The bytes that it keeps between reads.
  virtual std::int64_t memory() const = 0;
};

/// Reads nothing yet.
std::unique_ptr<Decoder> make_decoder(const Encoding& encoding);

/// A Decoder together with its file, which must outlive it.
class DecodedBytes final : public ByteSource {
 public:
  DecodedBytes(const ByteSource& file, const Encoding& encoding);
  /// For a range of zstd, which does not say its size: decodes it once to find out. Throws
  /// Malformed if it holds more than `limit` bytes.
  DecodedBytes(const ByteSource& file, std::int64_t offset, std::int64_t stored_size,
               std::int64_t limit);

  const Encoding& encoding() const { return encoding_; }
  void read(std::int64_t offset, std::span<std::byte> out) const override {
    decoder_->read(file_, offset, out);
  }

 private:
  const ByteSource& file_;
  Encoding encoding_;
  std::unique_ptr<Decoder> decoder_;
};

/// The source that stands for a decoded range of `file`.
std::shared_ptr<const SourceFile> encoded_source(const SourceFile& file, const Encoding& encoding);

/// No deflate stream expands more than this.
inline constexpr std::int64_t kHighestDeflateRatio = 1032;

/// The limit on structure, such as a pickle, that is compressed to `stored_size`. Pickles shrink
/// about tenfold, and small ones may do better.
constexpr std::int64_t most_expanded(std::int64_t stored_size) {
  return (256 << 10) + 32 * stored_size;
}

}  // namespace shardwright
