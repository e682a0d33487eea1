#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace shardwright {

/// The memory that a tensor and its views share.
struct Storage {
  std::byte* data = nullptr;
  /// In elements, up to the last one of the tensor that it was made for.
  std::int64_t size = 0;
  std::shared_ptr<void> owner;
};

}  // namespace shardwright
