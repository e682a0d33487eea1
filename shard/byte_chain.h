#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace shardwright {

/// Takes the next bytes of a stream. They last only for the call.
using ByteSink = std::function<void(std::string_view)>;
/// Passes some bytes to a sink. It must give the same bytes at every call, and must own whatever it
/// makes them from.
using ByteProducer = std::function<void(const ByteSink&)>;

/// Bytes of a known size, of which the large stretches are made only when they are needed. So a
/// format can wrap or encode a large value again without holding a second copy of it.
class ByteChain {
 public:
  /// Bytes in memory, followed by `produced_size` bytes from `produce`.
  struct Link {
    std::string bytes;
    std::int64_t produced_size = 0;
    ByteProducer produce;
  };

  ByteChain() = default;
  explicit ByteChain(std::string bytes) : tail_(std::move(bytes)) {}

  void append(std::string_view bytes) { tail_ += bytes; }
  void append(std::int64_t size, ByteProducer produce);
  void append(const ByteChain& other);

  std::int64_t size() const { return linked_size_ + std::ssize(tail_); }
  bool empty() const { return size() == 0; }
  /// The bytes are those of the links, and then those of the tail.
  const std::vector<Link>& links() const { return links_; }
  const std::string& tail() const { return tail_; }
  std::string& tail() { return tail_; }

  /// Gives `sink` all the bytes, in order.
  void stream(const ByteSink& sink) const;
  std::uint32_t crc32() const;
  /// All the bytes in one string.
  std::string joined() const;

 private:
  std::vector<Link> links_;
  std::int64_t linked_size_ = 0;
  std::string tail_;
};

}  // namespace shardwright
