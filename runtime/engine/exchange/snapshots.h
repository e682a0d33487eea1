#pragma once

#include <vector>

#include "runtime/engine/local/engine.h"

namespace shardwright {

/// Keeps copies right when their sources are also targets, as when two names are swapped in place.
class Snapshots {
 public:
  /// Removes the pieces that would copy memory onto itself, and notes what the rest write.
  Snapshots(Engine& engine, std::vector<Piece>& pieces);

  /// If the piece's source is memory that will be written, points it at a copy made now.
  void protect(Piece& piece);

 private:
  Engine& engine_;
  std::vector<std::pair<const std::byte*, const std::byte*>> written_;
  bool is_merged_ = false;
};

}  // namespace shardwright
