#include "launch/command/text.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "runtime/names/advice/mismatch.h"

namespace shardwright::command {

std::string count_of(std::size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string format_table(const std::vector<std::vector<std::string>>& rows,
                         std::string_view alignment) {
  constexpr std::size_t kWidest = 72;  // One long cell must not push every row off the screen.
  std::vector<std::size_t> widths(alignment.size());
  for (const auto& row : rows) {
    // A last cell to the left has nothing to line up after it.
    for (std::size_t i = 0; i < row.size(); ++i) {
      if (i + 1 == row.size() && alignment[i] == '<') break;
      widths[i] = std::max(widths[i], std::min(row[i].size(), kWidest));
    }
  }
  std::string text;
  for (const auto& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      text += alignment[i] == '<' ? fmt::format("{:<{}}  ", row[i], widths[i])
                                  : fmt::format("{:>{}}  ", row[i], widths[i]);
    }
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text;
}

std::string format_names(std::string_view heading, const std::vector<std::string>& names) {
  constexpr std::size_t kMostLines = 5;
  if (names.empty()) return {};
  return fmt::format("{} ({}):\n  {}\n", heading, names.size(),
                     fmt::join(summarise_names(names, kMostLines), "\n  "));
}

std::string format_casts(const std::vector<LoadReport::Cast>& casts) {
  std::vector<std::string> names;
  names.reserve(casts.size());
  for (const LoadReport::Cast& cast : casts) names.push_back(cast.name);
  return format_names("Cast", names);
}

Json json_of(const std::vector<LoadReport::Cast>& casts) {
  Json array = Json::array();
  for (const LoadReport::Cast& cast : casts) {
    array.push_back({{"name", cast.name},
                     {"from", to_string(cast.from)},
                     {"to", to_string(cast.to)},
                     {"narrows", cast.narrows}});
  }
  return array;
}

std::string format_json(const Json& json) {
  return json.dump(2, ' ', true, Json::error_handler_t::replace) + "\n";
}

}  // namespace shardwright::command
