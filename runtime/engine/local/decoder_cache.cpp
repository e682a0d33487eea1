#include "runtime/engine/local/decoder_cache.h"

#include <condition_variable>
#include <set>
#include <utility>

#include "formats/common/codec/decoder.h"
#include "formats/common/malformed.h"

namespace shardwright {
namespace {

// What a decoder takes beside its buffers.
constexpr std::int64_t kDecoderOverhead = 1024;
// These stay whatever the budget: to lose a long stream's place makes the time quadratic.
constexpr std::size_t kLeastDecoders = 4;

}  // namespace

// Threads take turns at a decoder, lowest offset first, so that it seldom has to go back.
class DecoderCache::Stream {
 public:
  explicit Stream(const Encoding& encoding) : decoder_(make_decoder(encoding)) {}

  /// Returns the decoder's memory.
  std::int64_t read(const File& file, std::int64_t offset, std::span<std::byte> out) {
    const Turn turn(*this, offset);
    decoder_->read(file, offset, out);
    return decoder_->memory();
  }

 private:
  class Turn {
   public:
    Turn(Stream& stream, std::int64_t offset) : stream_(stream) {
      std::unique_lock lock(stream.mutex_);
      const auto own = stream.waiting_.insert(offset);
      stream.freed_.wait(lock, [&] { return !stream.is_busy_ && stream.waiting_.begin() == own; });
      stream.waiting_.erase(own);
      stream.is_busy_ = true;
    }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() {
      const std::lock_guard lock(stream_.mutex_);
      stream_.is_busy_ = false;
      stream_.freed_.notify_all();
    }

   private:
    Stream& stream_;
  };

  std::unique_ptr<Decoder> decoder_;
  std::mutex mutex_;
  std::condition_variable freed_;
  std::multiset<std::int64_t> waiting_;
  bool is_busy_ = false;
};

class DecoderCache::DecodedFile final : public File {
 public:
  DecodedFile(DecoderCache& cache, std::shared_ptr<const File> file, const Encoding& encoding)
      : cache_(cache),
        file_(std::move(file)),
        encoding_(encoding),
        name_(fmt::format("{}: the data packed at offset {}", file_->path(), encoding.offset)) {
    file_->require_range(encoding.offset, encoding.stored_size);
  }

  // Messages use it, and the ledger tells files apart by it.
  const std::string& path() const override { return name_; }
  std::int64_t size() const override { return encoding_.size; }
  std::uint64_t version() const override { return file_->version(); }
  bool is_local() const override { return file_->is_local(); }
  void require_unchanged() const override { file_->require_unchanged(); }

  void read(std::int64_t offset, std::span<std::byte> out) const override try {
    cache_.read(*file_, encoding_, offset, out);
  } catch (const Malformed& fault) {
    fault.blame(name_);
  }

 private:
  DecoderCache& cache_;
  std::shared_ptr<const File> file_;
  Encoding encoding_;
  std::string name_;
};

std::shared_ptr<const File> DecoderCache::open(std::shared_ptr<const File> file,
                                               const Encoding& encoding) {
  return std::make_shared<DecodedFile>(*this, std::move(file), encoding);
}

void DecoderCache::read(const File& file, const Encoding& encoding, std::int64_t offset,
                        std::span<std::byte> out) {
  const Key key{file.path(), encoding};
  std::unique_lock lock(mutex_);
  auto place = places_.find(key);
  if (place == places_.end()) {
    kept_.push_front({key, std::make_shared<Stream>(encoding)});
    place = places_.emplace(key, kept_.begin()).first;
  }
  const auto kept = place->second;
  const std::shared_ptr<Stream> stream = kept->stream;
  lock.unlock();
  const std::int64_t memory = stream->read(file, offset, out) + kDecoderOverhead;
  lock.lock();
  used_ += memory - std::exchange(kept->memory, memory);
  kept_.splice(kept_.begin(), kept_, kept);
  for (auto old = kept_.end();
       old != kept_.begin() && used_ > memory_ && kept_.size() > kLeastDecoders;) {
    if ((--old)->stream.use_count() > 1) continue;  // A thread is at it.
    used_ -= old->memory;
    places_.erase(old->key);
    old = kept_.erase(old);
  }
}

}  // namespace shardwright
