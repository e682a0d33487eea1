#include "shard/byte_chain.h"

#include <utility>

#include "shard/binary.h"
#include "shard/crc.h"

namespace shardwright {

void ByteChain::append(std::int64_t size, ByteProducer produce) {
  if (size == 0) return;
  linked_size_ += std::ssize(tail_) + size;
  links_.push_back({std::exchange(tail_, {}), size, std::move(produce)});
}

void ByteChain::append(const ByteChain& other) {
  for (const Link& link : other.links_) {
    append(link.bytes);
    append(link.produced_size, link.produce);
  }
  append(other.tail_);
}

void ByteChain::stream(const ByteSink& sink) const {
  for (const Link& link : links_) {
    if (!link.bytes.empty()) sink(link.bytes);
    link.produce(sink);
  }
  if (!tail_.empty()) sink(tail_);
}

std::uint32_t ByteChain::crc32() const {
  std::uint32_t sum = 0;
  stream([&](std::string_view bytes) { sum = crc32_of(bytes_of(bytes), sum); });
  return sum;
}

std::string ByteChain::joined() const {
  std::string all;
  all.reserve(size());
  stream([&](std::string_view bytes) { all += bytes; });
  return all;
}

}  // namespace shardwright
