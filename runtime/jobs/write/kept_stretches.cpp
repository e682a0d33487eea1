#include "runtime/jobs/write/kept_stretches.h"

#include <algorithm>

#include "formats/store/forwarding_store.h"
#include "shard/binary.h"
#include "shard/crc.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

// The engine refuses a file that changes while it is read, but these get their checksums meanwhile.
class ChangingFiles final : public ForwardingStore {
 public:
  using ForwardingStore::ForwardingStore;

  std::unique_ptr<File> open(const std::string& path) override {
    return std::make_unique<ChangingFile>(ForwardingStore::open(path));
  }

 private:
  class ChangingFile final : public File {
   public:
    explicit ChangingFile(std::unique_ptr<File> file) : file_(std::move(file)) {}
    const std::string& path() const override { return file_->path(); }
    std::int64_t size() const override { return file_->size(); }
    std::uint64_t version() const override { return 0; }
    bool is_local() const override { return file_->is_local(); }
    void read(std::int64_t offset, std::span<std::byte> out) const override {
      file_->read(offset, out);
    }

   private:
    std::unique_ptr<File> file_;
  };
};

// The same regions, which take their bytes from where they lie in the file.
FileLayout mirror_of(const FileLayout& layout) {
  const Source itself{std::make_shared<const SourceFile>(SourceFile{layout.path})};
  FileLayout mirror{layout.path, layout.size};
  for (const Region& region : layout.regions) {
    std::vector<Slot> slots;
    if (const Shape shape{region.size()}; shape[0] > 0)
      slots.push_back(
          {make_entry(DType::uint8, shape, {itself, region.offset, {1}}), Box::whole(shape)});
    mirror.regions.push_back(
        {region.offset, std::move(slots), region.checksum, region.crc_offsets, region.crc_before});
  }
  return mirror;
}

}  // namespace

WriteRun StretchRecorder::behind(WriteRun write) {
  return [this, write = std::move(write)](const PlaceInRegion& place,
                                          std::span<const std::byte> bytes) {
    const std::uint32_t crc = crc32_of(bytes);
    write(place, bytes);
    const std::int64_t begin = payload_.offset_of(place);
    const std::lock_guard lock(mutex_);
    stretches_.add({begin, begin + std::ssize(bytes), crc}, longest_);
  };
}

void clear_gaps(const FileLayout& layout, OutputFile& file) {
  std::vector<ByteRange> filled;
  for (const Region* region : regions_in_order(layout))
    filled.push_back({region->offset, region->offset + region->size()});
  for (const Literal* literal : layout.literals_in_order())
    filled.push_back({literal->offset, literal->end()});
  std::ranges::sort(filled, {}, &ByteRange::begin);
  const std::string zeros(std::size_t{1} << 20, '\0');
  for (const auto& [begin, end] : ranges_without({0, layout.size}, filled)) {
    for (std::int64_t at = begin; at < end; at += std::ssize(zeros))
      file.write(at, bytes_of(std::string_view(zeros).substr(0, end - at)));
  }
}

void check_stretches(Store& files, const EngineOptions& options, const FileLayout& layout,
                     std::span<const SummedRange> stretches, OutputFile& file,
                     const std::function<void(ByteRange, const SumParts&)>& keep) {
  ChangingFiles changing(files);
  Engine engine(changing, options);
  const FileLayout mirror = mirror_of(layout);
  const PayloadMap payload(mirror);
  StretchRecorder found(mirror, mirror.size);
  for (const SummedRange& stretch : stretches) {
    FileFiller sums = FileFiller::of_sums(file);
    const ByteRange range{stretch.begin, stretch.end};
    try {
      engine.stream(payload.batches({&range, 1}, found.behind(sums.writer())));
    } catch (const IoError&) {
      // What cannot be read is written again, and if that fails too it is reported.
    }
    if (found.take() == std::vector{stretch}) keep(range, sums.partial_sums());
  }
}

}  // namespace shardwright
