#include "shard/fail.h"

#include <fmt/ranges.h>

#include <array>

namespace shardwright {

std::string quote(std::string_view text) {
#if FMT_VERSION >= 90000
  return fmt::format("{:?}", text);
#else
  // fmt 8 quotes only the items of a list, and reads up to three bytes past a letter that is cut
  // short. So it gets three spaces to read, which come back as they are or escaped.
  const std::string padded = std::string(text) + "   ";
  std::string list = fmt::format("{}", std::array{std::string_view(padded)});
  list.resize(list.size() - std::string_view("\"]").size());
  for (int space = 0; space < 3; ++space)
    list.resize(list.size() - (list.ends_with(' ') ? 1 : std::string_view("\\x20").size()));
  return list.substr(1) + '"';
#endif
}

std::string printable(std::string_view text) {
  const std::string quoted = quote(text);
  return quoted.substr(1, quoted.size() - 2);
}

}  // namespace shardwright
