// A spool is a series of batches, each after a head, and ends with an empty one.
#include "runtime/jobs/write/spool.h"

#include <utility>

#include "shard/crc.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

constexpr std::size_t kBatchSize = std::size_t{1} << 20;

struct BatchHead {
  std::uint32_t size = 0;
  std::uint32_t crc = 0;
};

// It depends on the place, so that a stretch of zeros does not pass for the end.
std::uint32_t batch_crc(std::int64_t place, std::string_view batch) {
  return block_crc(1, place, bytes_of(batch));
}

}  // namespace

void SpoolWriter::write(std::int64_t offset, std::span<const std::byte> bytes) {
  const std::string_view text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  for (std::size_t at = 0; at < text.size(); at += kBatchSize)
    append(offset + static_cast<std::int64_t>(at), false, text.substr(at, kBatchSize));
}

void SpoolWriter::add_sums(const SumParts& sums) {
  for (const auto& [offset, sum] : sums) append(offset, true, object_bytes(sum));
}

void SpoolWriter::append(std::int64_t offset, bool is_sum, std::string_view bytes) {
  const std::lock_guard lock(mutex_);
  batch_.integer(offset);
  batch_.number(is_sum ? 1 : 0);
  batch_.text(bytes);
  if (batch_.bytes().size() >= kBatchSize) flush();
}

void SpoolWriter::flush() {
  const std::string batch = std::exchange(batch_, {}).take();
  const std::string head =
      encode_fixed(BatchHead{static_cast<std::uint32_t>(batch.size()), batch_crc(size_, batch)});
  for (const std::string* part : {&head, &batch}) {
    spool_->write(size_, bytes_of(*part));
    size_ += std::ssize(*part);
  }
}

void SpoolWriter::finish(bool sync) {
  if (!batch_.bytes().empty()) flush();
  flush();
  spool_->finish(sync);
}

void replay_spool(const File& spool, OutputFile& file, SumParts& sums,
                  const std::function<void()>& pulse) {
  constexpr std::int64_t kHeadSize = sizeof(BatchHead);
  const auto require = [&](bool is_whole) {
    if (is_whole) return;
    fail<IoError>("{}: this host does not see what another has written to it",
                  printable(spool.path()));
  };
  for (std::int64_t at = 0;;) {
    require(kHeadSize <= spool.size() - at);
    const auto head = BinaryReader(spool.read_string(at, kHeadSize)).fixed<BatchHead>();
    require(head.size <= spool.size() - at - kHeadSize);
    const std::string batch = spool.read_string(at + kHeadSize, head.size);
    require(head.crc == batch_crc(at, batch));
    if (batch.empty()) return;
    for (BinaryReader in(batch); !in.done();) {
      const std::int64_t offset = in.integer();
      if (in.number() == 0) {
        file.write(offset, bytes_of(in.text()));
      } else {
        sums[offset] ^= BinaryReader(in.text()).fixed<std::uint32_t>();
      }
    }
    at += kHeadSize + head.size;
    pulse();
  }
}

}  // namespace shardwright
