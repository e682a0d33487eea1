#pragma once

#include <list>
#include <map>
#include <memory>
#include <mutex>

#include "formats/store/store.h"

namespace shardwright {

/// The decoders of one job's encoded sources. It keeps the most recently used, so that a read goes
/// on where the last one stopped. Thread-safe.
class DecoderCache {
 public:
  explicit DecoderCache(std::int64_t memory) : memory_(memory) {}

  /// The decoded bytes of a range of `file`, as a file that must not outlive the cache.
  std::shared_ptr<const File> open(std::shared_ptr<const File> file, const Encoding& encoding);

 private:
  class DecodedFile;
  class Stream;
  using Key = std::pair<std::string, Encoding>;
  struct Kept {
    Key key;
    std::shared_ptr<Stream> stream;
    std::int64_t memory = 0;
  };

  void read(const File& file, const Encoding& encoding, std::int64_t offset,
            std::span<std::byte> out);

  std::int64_t memory_;
  std::mutex mutex_;
  std::int64_t used_ = 0;
  std::list<Kept> kept_;  // The most recently used first.
  std::map<Key, std::list<Kept>::iterator> places_;
};

}  // namespace shardwright
