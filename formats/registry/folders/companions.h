#pragma once

#include <set>
#include <string>
#include <vector>

#include "formats/store/store.h"
#include "shard/catalog.h"

// A checkpoint's folder often holds more state than the checkpoint itself, such as optimizer.pt
// beside the weights. A load takes only the checkpoint. A job on the whole folder must not.
namespace shardwright {

struct Companion {
  enum class Kind {
    checkpoint,  ///< A file, a folder or a pattern, for open_checkpoint().
    json,
    opaque,    ///< State in a format that is not read, and so only bytes.
    unusable,  ///< Named as state, but with none in it, such as a failed download.
  };
  /// Relative to the folder.
  std::string name;
  std::string path;
  Kind kind = Kind::checkpoint;
  /// Whether it only describes or repeats the checkpoint, which is complete without it.
  bool is_optional = false;
};

/// The files of state in the folder of `catalog` that are no part of it, by name. `opened` has the
/// paths that were opened to read the catalog.
std::vector<Companion> find_companions(Store& files, const Catalog& catalog,
                                       const std::set<std::string>& opened);

/// Reads one of any kind but `checkpoint`. An opaque one is a tensor of its bytes. Throws
/// FormatError for one that is damaged or unusable.
Catalog open_plain_companion(Store& files, const Companion& companion);

}  // namespace shardwright
