#include "shard/fail.h"

#include <fmt/ranges.h>

#include <array>

namespace shardwright {

std::string quote(std::string_view text) {
  // fmt 8 has no "{:?}", but quotes the items of a list in the same way.
  const std::string list = fmt::format("{}", std::array{text});
  return list.substr(1, list.size() - 2);
}

std::string printable(std::string_view text) {
  const std::string quoted = quote(text);
  return quoted.substr(1, quoted.size() - 2);
}

}  // namespace shardwright
