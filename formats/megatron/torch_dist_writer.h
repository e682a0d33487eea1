#pragma once

#include "formats/common/publish/directory_writer.h"
#include "formats/megatron/torch_dist_keys.h"

namespace shardwright::megatron {

/// Writes one `torch_dist` directory. Each tensor of the model is one chunk, since Megatron's ranks
/// read whole chunks, and each of them must go through the list of all.
class TorchDistWriter final : public DirectoryWriter {
 public:
  /// `model` is what to write, and `place` says where and how.
  TorchDistWriter(const WriteRequest& model, const WriteRequest& place, const Formats& formats);

  bool is_sharded() const override { return false; }
  /// The last file has the extra states.
  std::size_t file_count() const override { return starts_.size(); }
  FileLayout file(std::size_t index) const override {
    return lay_out(index, preparation.generation);
  }
  FileLayout lay_out(std::size_t index, std::uint64_t generation) const;

 private:
  struct Chunk {
    std::size_t tensor = 0;
    const KeyedTensor::Part* part = nullptr;
  };

  std::string index_name() const override;
  std::string file_name(std::size_t index, const std::string& receipt) const override;
  CheckpointFiles find_own(const Directory& destination) const override;
  void examine(Store& files, const std::vector<std::string>& staying) override;
  void complete(Store& files, const std::vector<std::string>& receipts) override;

  std::string find_config(Store& files) const;
  Value common_state() const;
  ByteChain metadata(const std::vector<std::string>& receipts) const;

  const WriteRequest& model_;
  TorchDistKeys keys_;
  std::vector<Chunk> chunks_;
  // Where each file of tensors starts in `chunks_`, and then their end.
  std::vector<std::size_t> starts_;
  std::string config_;
};

}  // namespace shardwright::megatron
