#pragma once

#include <deque>

#include "formats/torch/container.h"

namespace shardwright::torch_save {

/// The form of PyTorch's first releases: a tar of the members "storages", "tensors" and "pickle".
class TarContainer final : public Container {
 public:
  TarContainer(const ByteSource& bytes, std::int64_t size);
  static bool starts(std::string_view head);

 private:
  struct Member {
    std::int64_t offset = 0;
    std::int64_t end = 0;
  };

  void read_storages(const ByteSource& bytes, Member member);
  void read_tensors(const ByteSource& bytes, Member member);
  void add(std::int64_t key, TensorRecord tensor);
  const TensorRecord& storage_at(const pickle::Graph& graph, pickle::Ref key) const;

  std::deque<std::string> keys_;
};

}  // namespace shardwright::torch_save
