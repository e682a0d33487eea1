#include "formats/common/publish/checkpoint_files.h"

#include <shardwright/error.h>

namespace shardwright {

void FileCollector::add(const std::string& name) {
  if (directory_.has(name) && added_.insert(name).second) found_.names.push_back(name);
}

void FileCollector::add_index(const std::string& name,
                              const std::function<void(const File&)>& read) try {
  if (!directory_.has(name)) return;
  add(name);
  if (directory_.files.kind(directory_.path_of(name)) == PathKind::missing) {
    found_.is_damaged = true;  // A link that leads nowhere.
  } else {
    read(*directory_.open(name));
  }
} catch (const FormatError&) {
  found_.is_damaged = true;
}

}  // namespace shardwright
