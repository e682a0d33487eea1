#include "formats/store/stores.h"

namespace shardwright {

// Mounted file systems are the only store.
Store& Stores::at(const std::string& /*path*/) const {
  return only_ != nullptr ? *only_ : posix_store();
}

}  // namespace shardwright
