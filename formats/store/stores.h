#pragma once

#include <string>

#include "formats/store/store.h"

namespace shardwright {

/// Chooses the store that serves a path. Code outside this folder never names a store: it asks
/// here, once for each checkpoint, and passes the answer down. Cheap to copy, and thread-safe.
class Stores {
 public:
  /// The usual choice, by the form of the path.
  Stores() = default;
  /// Sends every path to one store, which must outlive this. Tests use it to inject faults.
  Stores(Store& only) : only_(&only) {}  // NOLINT(google-explicit-constructor)

  /// Never fails: a path that no store serves is refused by expand_path().
  Store& at(const std::string& path) const;

 private:
  Store* only_ = nullptr;
};

}  // namespace shardwright
