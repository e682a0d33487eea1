#pragma once

#include <memory>
#include <string>

#include "formats/store/listing_cache.h"

namespace shardwright {

/// Sends each path to the store that serves it. Code outside this folder never names a store: it
/// asks here, and passes the answer down. Cheap to copy, and thread-safe.
class Stores {
 public:
  /// The usual choice, by the form of the path.
  Stores() = default;
  /// Sends every path to one store, which must outlive this. Tests use it to inject faults.
  Stores(Store& only) : only_(&only) {}  // NOLINT(google-explicit-constructor)

  /// The same stores with a new cache, but all paths that are no URLs go to `store`, which must
  /// outlive the result.
  Stores with_files_through(Store& store) const;
  /// The same stores, with a new ListingCache in front of the remote ones. What files() then gives
  /// lasts as long as some copy of the result.
  Stores with_new_cache() const;
  /// The same, unless these have one already.
  Stores with_cache() const { return router_ ? *this : with_new_cache(); }
  /// Of such a result.
  ListingCache& cache() const;

  /// Serves paths of every kind, as when a model's files are copied from the hub into a bucket.
  Store& files() const;

 private:
  class Router;

  Store* only_ = nullptr;
  Store* for_files_ = nullptr;
  std::shared_ptr<Router> router_;
};

}  // namespace shardwright
