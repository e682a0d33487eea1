#pragma once

#include <set>
#include <span>

#include "formats/common/publish/replacement.h"
#include "formats/store/urls.h"

namespace shardwright {

/// The suffix of the hidden directory into which a write moves the old files.
inline constexpr std::string_view kAsideSuffix = "old";

/// The three places where a file can be during a replacement: the destination itself, and the
/// hidden directories of the new files and of the old ones.
struct ReplacementPlaces {
  ReplacementPlaces(Store& files, const HiddenFiles& hidden)
      : files(files),
        home(hidden.directory()),
        staging(hidden.path(kStagingSuffix)),
        aside(hidden.path(kAsideSuffix)) {}

  /// The listing also shows a link that leads nowhere.
  std::set<std::string> names_in(const std::string& place) const {
    if (files.kind(place) != PathKind::directory) return {};
    if (place != home && files.examine(place).is_link) return {};
    const std::vector<std::string> names = files.list(place);
    return {names.begin(), names.end()};
  }
  void move(const std::string& name, const std::string& from, const std::string& to,
            bool replace = false) const {
    files.rename(path_inside(from, name, home), path_inside(to, name, home), replace);
  }

  void move_all(std::span<const std::string> names, const std::string& from,
                const std::string& to) const {
    overlap_requests(home, names.size(), [&](std::size_t i) { move(names[i], from, to); });
  }

  Store& files;
  std::string home;
  std::string staging;
  std::string aside;
};

}  // namespace shardwright
