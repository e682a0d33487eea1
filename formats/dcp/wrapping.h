#pragma once

#include <optional>
#include <string>
#include <vector>

#include "formats/torch/container.h"

namespace shardwright::dcp {

/// The zip around a chunk that has been parsed and found sound. Chunks of one dtype and shape have
/// the same bytes around their elements, but for a few checksums. Comparing those bytes takes a
/// tenth of the time of parsing them, and proves that parsing would give the same.
class Wrapping {
 public:
  /// `view` is what `container`, which fills `frame`, resolved to. Gives nothing for an unusual
  /// archive.
  static std::optional<Wrapping> of(const Frame& frame, DType dtype, const ByteSource& bytes,
                                    const torch_save::ZipContainer& container,
                                    const StoredView& view);

  /// What another frame resolves to, if it is wrapped like this one.
  std::optional<StoredView> resolve(const Frame& frame, DType dtype, const ByteSource& bytes) const;

 private:
  // The positions in `around_` of a record's checksum: in the directory, and in its descriptor or
  // local header.
  struct SumPlaces {
    std::size_t listed = 0;
    std::size_t repeated = 0;
  };

  void read_around(const Frame& frame, const ByteSource& bytes, char* out) const;

  DType dtype_ = DType::uint8;
  Shape shape_;
  std::int64_t size_ = 0;
  // As for a frame at offset 0.
  StoredView view_;
  // All bytes but the storage's.
  std::string around_;
  SumPlaces storage_sum_;
  // Each archive has an id of its own, which a load has no use for.
  std::optional<SumPlaces> id_sum_;
  std::size_t id_begin_ = 0;
  std::size_t id_size_ = 0;
};

}  // namespace shardwright::dcp
