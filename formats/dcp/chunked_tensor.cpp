#include "formats/dcp/chunked_tensor.h"

#include "formats/dcp/chunk_frame.h"

namespace shardwright::dcp {
namespace {

std::shared_ptr<const Frame> frame_of(const Chunking& chunking, std::size_t chunk,
                                      const ItemRange& range) {
  return std::make_shared<ChunkFrame>(range.offset, range.size, chunking.dtype,
                                      chunking.chunks[chunk].box.shape, range.is_zstd);
}

class ChunkedTensor final : public Entry {
 public:
  ChunkedTensor(std::shared_ptr<const Chunking> chunking, std::shared_ptr<const DataFiles> files,
                std::span<const ItemRange> ranges)
      : Entry(chunking->dtype, chunking->shape, Role::plain),
        chunking_(std::move(chunking)),
        files_(std::move(files)),
        ranges_(ranges.begin(), ranges.end()) {
    // The engine knows a large frame by its address, so as to read its header only once. A small
    // one is made when a rank wants it, and most are other ranks'.
    for (std::size_t i = 0; i < ranges.size(); ++i) {
      if (Frame::is_small(ranges[i].size, ranges[i].is_zstd)) continue;
      large_frames_.resize(ranges.size());
      large_frames_[i] = frame_of(*chunking_, i, ranges[i]);
    }
  }

  void append_pieces(const Box& box, const Destination& destination,
                     std::vector<Piece>& pieces) const override {
    for (std::size_t i = 0; i < ranges_.size(); ++i) {
      const std::size_t before = pieces.size();
      append_overlap(chunking_->chunks[i], dtype, box, destination, pieces);
      if (pieces.size() == before) continue;
      Source& source = pieces.back().source;
      source.file = (*files_)[ranges_[i].file];
      if (!large_frames_.empty()) source.frame = large_frames_[i];
      if (!source.frame) source.frame = frame_of(*chunking_, i, ranges_[i]);
    }
  }

  std::vector<Box> stored_boxes() const override {
    std::vector<Box> boxes;
    boxes.reserve(ranges_.size());
    for (const Chunk& chunk : chunking_->chunks) boxes.push_back(chunk.box);
    return boxes;
  }

 private:
  std::shared_ptr<const Chunking> chunking_;
  std::shared_ptr<const DataFiles> files_;
  std::vector<ItemRange> ranges_;
  std::vector<std::shared_ptr<const Frame>> large_frames_;
};

}  // namespace

EntryPtr make_chunked_tensor(std::shared_ptr<const Chunking> chunking,
                             std::shared_ptr<const DataFiles> files,
                             std::span<const ItemRange> ranges) {
  return std::make_shared<ChunkedTensor>(std::move(chunking), std::move(files), ranges);
}

std::vector<Chunk> located_chunks(const Chunking& chunking, const DataFiles& files,
                                  std::span<const ItemRange> ranges) {
  std::vector<Chunk> chunks = chunking.chunks;
  for (std::size_t i = 0; i < chunks.size(); ++i) {
    chunks[i].view.source.file = files[ranges[i].file];
    chunks[i].view.source.frame = frame_of(chunking, i, ranges[i]);
  }
  return chunks;
}

}  // namespace shardwright::dcp
