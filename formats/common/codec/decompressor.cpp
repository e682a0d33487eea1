#include "formats/common/codec/decompressor.h"

#include <isa-l/igzip_lib.h>
#include <zstd.h>
#include <zstd_errors.h>

#include "formats/common/malformed.h"

namespace shardwright {
namespace {

// 8 MiB, which is enough for all levels but the "ultra" ones. PyTorch's needs 2 MiB.
constexpr int kLargestZstdWindowLog = 23;

class Inflater final : public Decompressor {
 public:
  explicit Inflater(bool has_wrapper) {
    isal_inflate_init(&state_);
    state_.crc_flag = has_wrapper ? ISAL_ZLIB : ISAL_DEFLATE;
  }

  bool advance(std::span<const std::byte>& in, std::span<std::byte>& out) override {
    if (state_.block_state == ISAL_BLOCK_FINISH) {
      in = {};
      return true;
    }
    state_.next_in = reinterpret_cast<std::uint8_t*>(const_cast<std::byte*>(in.data()));
    state_.avail_in = static_cast<std::uint32_t>(in.size());
    state_.next_out = reinterpret_cast<std::uint8_t*>(out.data());
    state_.avail_out = static_cast<std::uint32_t>(out.size());
    const int status = isal_inflate(&state_);
    if (status == ISAL_INCORRECT_CHECKSUM) fail<Malformed>("corrupt: its checksum is wrong");
    if (status != ISAL_DECOMP_OK) fail<Malformed>("corrupt: it cannot be inflated");
    in = in.last(state_.avail_in);
    out = out.last(state_.avail_out);
    return state_.block_state == ISAL_BLOCK_FINISH;
  }

  std::int64_t memory() const override { return sizeof state_; }

 private:
  inflate_state state_{};
};

class ZstdDecompressor final : public Decompressor {
 public:
  ZstdDecompressor() {
    if (!context_) throw std::bad_alloc();
    ZSTD_DCtx_setParameter(context_.get(), ZSTD_d_windowLogMax, kLargestZstdWindowLog);
  }

  bool advance(std::span<const std::byte>& in, std::span<std::byte>& out) override {
    if (is_between_frames_ && in.empty()) return true;
    ZSTD_inBuffer source{in.data(), in.size(), 0};
    ZSTD_outBuffer target{out.data(), out.size(), 0};
    const std::size_t status = ZSTD_decompressStream(context_.get(), &target, &source);
    if (ZSTD_getErrorCode(status) == ZSTD_error_frameParameter_windowTooLarge) {
      fail<Malformed>("its zstd window is too large; the limit is {} bytes",
                      1 << kLargestZstdWindowLog);
    }
    if (ZSTD_isError(status) != 0) fail<Malformed>("corrupt zstd: {}", ZSTD_getErrorName(status));
    in = in.subspan(source.pos);
    out = out.subspan(target.pos);
    return is_between_frames_ = status == 0;
  }

  std::int64_t memory() const override {
    return static_cast<std::int64_t>(ZSTD_sizeof_DCtx(context_.get()));
  }

 private:
  std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> context_{ZSTD_createDCtx(), ZSTD_freeDCtx};
  bool is_between_frames_ = false;
};

}  // namespace

std::unique_ptr<Decompressor> make_decompressor(Encoding::Step step) {
  if (step == Encoding::Step::zstd) return std::make_unique<ZstdDecompressor>();
  return std::make_unique<Inflater>(step == Encoding::Step::zlib);
}

}  // namespace shardwright
