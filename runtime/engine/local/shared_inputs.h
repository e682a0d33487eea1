#pragma once

#include <functional>
#include <list>
#include <memory>
#include <mutex>

#include "runtime/engine/local/tile.h"

namespace shardwright {

/// Keeps the inputs that all rows of a computed tensor need, so that they are read once and not for
/// each tile. Thread-safe.
class SharedInputs {
 public:
  /// Holds at least this box of the computation's first input, which `fill` reads if need be. Null
  /// if there is no room for it within `limit` bytes, beside those that other threads are using.
  std::shared_ptr<const SharedInput> get(const std::shared_ptr<const Computation>& computation,
                                         const Box& box, std::int64_t limit,
                                         const std::function<void(const SharedInput&)>& fill);

 private:
  struct Item {
    SharedInput input;
    std::mutex filling;
    bool is_filled = false;
  };

  std::shared_ptr<Item> find_or_add(const std::shared_ptr<const Computation>& computation,
                                    const Box& box, std::int64_t limit);

  std::mutex mutex_;
  std::list<std::shared_ptr<Item>> items_;  // The oldest first.
};

}  // namespace shardwright
