#include "formats/store/stores.h"

namespace shardwright {

// expand_path() has refused every URL, so what is left is a path of a mounted file system.
Store& Stores::at(const std::string& /*path*/) const {
  return only_ != nullptr ? *only_ : posix_store();
}

}  // namespace shardwright
