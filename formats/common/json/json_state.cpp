#include "formats/common/json/json_state.h"

#include <simdjson.h>

#include "formats/common/recognize/recognize.h"
#include "shard/fail.h"
#include "shard/limits.h"

namespace shardwright {
namespace {

bool is_beyond_json(std::string_view word) {
  constexpr std::size_t kMostDigits = 18;
  if (word.starts_with('-')) word.remove_prefix(1);
  return word == "NaN" || word == "Infinity" ||
         (word.size() > kMostDigits && word.find_first_not_of("0123456789") == word.npos);
}

std::string with_odd_numbers_quoted(std::string_view json) {
  std::string result;
  result.reserve(json.size());
  while (!json.empty()) {
    std::size_t length = std::max<std::size_t>(json.find_first_of("\"{}[],: \t\r\n"), 1);
    if (json[0] == '"') {
      while (length < json.size() && json[length] != '"') length += json[length] == '\\' ? 2 : 1;
      ++length;
    }
    const std::string_view token = json.substr(0, length);
    const std::string_view mark = is_beyond_json(token) ? "\"" : "";
    result.append(mark).append(token).append(mark);
    json.remove_prefix(token.size());
  }
  return result;
}

Value value_of_json(simdjson::dom::element node) {
  if (simdjson::dom::object object; node.get(object) == simdjson::SUCCESS) {
    Dict dict;
    for (const auto item : object) dict[std::string(item.key)] = value_of_json(item.value);
    return dict;
  }
  if (simdjson::dom::array array; node.get(array) == simdjson::SUCCESS) {
    List list;
    for (const simdjson::dom::element item : array) list.push_back(value_of_json(item));
    return list;
  }
  if (std::string_view text; node.get(text) == simdjson::SUCCESS) return std::string(text);
  if (bool flag = false; node.get(flag) == simdjson::SUCCESS) return flag;
  if (std::int64_t integer = 0; node.get(integer) == simdjson::SUCCESS) return integer;
  if (double real = 0; node.get(real) == simdjson::SUCCESS) return real;
  return None{};
}

}  // namespace

Value read_json_state(const File& file) {
  if (is_no_checkpoint(read_head(file))) refuse_unknown_file(file, "JSON");
  if (file.size() > kLargestJsonState)
    fail<FormatError>("{}: has over {} bytes", printable(file.path()), kLargestJsonState);
  std::string bytes = file.read_string(0, file.size());
  blank_comments(bytes);
  const std::string json = with_odd_numbers_quoted(skip_text_lead(bytes));
  simdjson::dom::parser parser;
  simdjson::dom::element root;
  auto error = parser.allocate(json.size(), limits::kNesting);
  if (error == simdjson::SUCCESS) error = parser.parse(json).get(root);
  if (error != simdjson::SUCCESS) {
    fail<FormatError>("{}: truncated or corrupt JSON: {}", printable(file.path()),
                      simdjson::error_message(error));
  }
  return value_of_json(root);
}

}  // namespace shardwright
