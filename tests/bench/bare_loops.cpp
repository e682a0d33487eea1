// What the hardware needs for the same bytes, with no parsing and no planning.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "shard/huge_pages.h"
#include "tests/bench/measure.h"
#include "tests/bench/stream_copy.h"

namespace shardwright::bench {
namespace {

// Small enough that the checksum finds the bytes in the processor's cache.
constexpr std::int64_t kReadSize = 256 << 10;
constexpr std::int64_t kMappedStep = 4 << 10;
constexpr std::int64_t kWindow = 32 << 20;
constexpr std::int64_t kPage = 4096;
constexpr std::int64_t kWriteSize = 4 << 20;

// Goes round and round a buffer. With `parts` above 1 it keeps one of so many runs of each row.
struct BareReader {
  std::byte* room_for(std::int64_t size) {
    if (used + size > buffer.nbytes()) used = 0;
    return buffer.data() + std::exchange(used, used + size);
  }
  void take(const std::byte* bytes, std::int64_t size) {
    if (checksum) sum = crc(sum, bytes, size);
    const std::int64_t rows = size / kPage;
    stream_rows(bytes, kPage, rows, kPage / parts, room_for(rows * (kPage / parts)));
  }

  void by_pread(int file, std::int64_t offset, std::int64_t end) {
    while (offset < end) {
      const std::int64_t size = std::min(kReadSize, end - offset);
      std::byte* into = parts == 1 ? room_for(size) : staging.data();
      if (::pread(file, into, size, offset) != size) throw IoError("cannot read");
      if (parts > 1) take(into, size);
      if (parts == 1 && checksum) sum = crc(sum, into, size);
      offset += size;
    }
  }
  void by_mapping(int file, std::int64_t offset, std::int64_t end) {
    for (offset -= offset % kPage; offset < end; offset += kWindow) {
      const std::int64_t size = std::min(kWindow, end - offset);
      void* window = ::mmap(nullptr, size, PROT_READ, MAP_SHARED, file, offset);
      if (window == MAP_FAILED) throw IoError("cannot map");
      for (std::int64_t at = 0; at < size; at += kMappedStep)
        take(static_cast<const std::byte*>(window) + at, std::min(kMappedStep, size - at));
      ::munmap(window, size);
    }
  }

  Tensor buffer;
  bool checksum;
  int parts;
  Tensor staging = Tensor::zeros({kReadSize}, DType::uint8);
  std::int64_t used = 0;
  std::uint32_t sum = 0;
};

/// Writes one file through the page cache, from an offset on, and syncs it.
class BareWriter {
 public:
  BareWriter(const std::string& path, std::int64_t offset)
      : file_(::open(path.c_str(), O_WRONLY | O_CREAT, 0666)), offset_(offset) {}
  void write(const std::byte* data, std::int64_t size) {
    if (::pwrite(file_, data, size, offset_) != size) throw IoError("cannot write");
    offset_ += size;
  }
  void finish(bool syncs = true) const {
    if ((syncs && ::fsync(file_) != 0) || ::close(file_) != 0) throw IoError("cannot sync");
  }

 private:
  int file_;
  std::int64_t offset_;
};

}  // namespace

/// Reads this rank's ranges, each [path, offset, size], into a buffer of `target` bytes. With
/// `fresh`, that is new memory, advised to use huge pages.
Json time_bare_read(const Json& request, const Group& group) {
  BareReader reader{
      Tensor::empty({std::max(request.at("target").get<std::int64_t>(), kReadSize)}, DType::uint8),
      request.at("checksum"), request.at("parts")};
  if (request.value("fresh", false)) {
    warm_free_memory(reader.buffer.nbytes());
    advise_huge_pages(reader.buffer.data(), reader.buffer.nbytes());
  } else {
    touch(reader.buffer);
  }
  warm_page_cache(request);
  const auto read = request.at("mapped") ? &BareReader::by_mapping : &BareReader::by_pread;
  Json result = measure(group, [&] {
    for (const Json& range : request.at("ranges").at(group.rank())) {
      const int file = ::open(range.at(0).get<std::string>().c_str(), O_RDONLY);
      const std::int64_t offset = range.at(1);
      (reader.*read)(file, offset, offset + range.at(2).get<std::int64_t>());
      ::close(file);
    }
  });
  result["crc"] = reader.sum;
  return result;
}

/// Copies this rank's ranges, which add up to `share` bytes, into its part of one file.
Json time_bare_copy(const Json& request, const Group& group) {
  std::vector<std::byte> buffer(kWriteSize);
  return measure(group, [&] {
    BareWriter out(request.at("out"), group.rank() * request.at("share").get<std::int64_t>());
    for (const Json& range : request.at("ranges").at(group.rank())) {
      const std::string path = range.at(0);
      const int file = ::open(path.c_str(), O_RDONLY);
      std::int64_t offset = range.at(1);
      for (const std::int64_t end = offset + range.at(2).get<std::int64_t>(); offset < end;) {
        const std::int64_t got =
            ::pread(file, buffer.data(), std::min(kWriteSize, end - offset), offset);
        if (got <= 0) throw IoError("cannot read " + path);
        out.write(buffer.data(), got);
        offset += got;
      }
      ::close(file);
    }
    out.finish(request.value("sync", true));
  });
}

Json time_bare_write(const std::string& folder, const std::vector<Tensor>& slices,
                     const Group& group) {
  return measure(group, [&] {
    BareWriter file(folder + "/" + std::to_string(group.rank()), 0);
    for (const Tensor& slice : slices) {
      for (std::int64_t at = 0; at < slice.nbytes(); at += kWriteSize)
        file.write(slice.data() + at, std::min(kWriteSize, slice.nbytes() - at));
    }
    file.finish();
  });
}

}  // namespace shardwright::bench
