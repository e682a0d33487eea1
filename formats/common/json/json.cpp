#include "formats/common/json/json.h"

#include <simdjson.h>

#include <algorithm>

#include "formats/common/malformed.h"
#include "formats/common/recognize/recognize.h"
#include "shard/limits.h"

namespace shardwright {
namespace {

constexpr std::string_view kJsonSpace = " \t\r\n";

// It exceeds the size of `json` if the token does not end.
std::size_t token_size(std::string_view json) {
  if (json.starts_with("//")) return json.find('\n');
  if (json.starts_with("/*")) return std::min(json.find("*/", 2), json.size()) + 2;
  if (kJsonSpace.find(json[0]) != json.npos) return json.find_first_not_of(kJsonSpace);
  if (json[0] != '"') return std::max<std::size_t>(json.find_first_of("\"{}[],:/ \t\r\n"), 1);
  std::size_t size = 1;
  while (size < json.size() && json[size] != '"') size += json[size] == '\\' ? 2 : 1;
  return size + 1;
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

std::string_view take_json_token(std::string_view& json) {
  const std::string_view token = json.substr(0, token_size(json));
  json.remove_prefix(token.size());
  return token;
}

bool is_json_filler(std::string_view token) {
  return kJsonSpace.find(token[0]) != token.npos || token.starts_with("//") ||
         token.starts_with("/*");
}

bool is_beyond_json(std::string_view word) {
  constexpr std::size_t kMostDigits = 18;
  if (word.starts_with('-')) word.remove_prefix(1);
  return word == "NaN" || word == "Infinity" ||
         (word.size() > kMostDigits && word.find_first_not_of("0123456789") == word.npos);
}

std::string strict_json(std::string_view text) {
  std::string json;
  json.reserve(text.size());
  for (text = skip_text_lead(text); !text.empty();) {
    const std::string_view token = take_json_token(text);
    const std::string_view mark = is_beyond_json(token) ? "\"" : "";
    json.append(mark).append(is_json_filler(token) ? " " : token).append(mark);
  }
  return json;
}

Value parse_json(std::string_view text) {
  const std::string json = strict_json(text);
  simdjson::dom::parser parser;
  simdjson::dom::element root;
  auto error = parser.allocate(json.size(), limits::kNesting);
  if (error == simdjson::SUCCESS) error = parser.parse(json).get(root);
  if (error != simdjson::SUCCESS) throw Malformed(simdjson::error_message(error));
  return value_of_json(root);
}

Value read_json_state(const File& file) try {
  if (is_no_checkpoint(read_head(file))) refuse_unknown_file(file, "JSON");
  if (file.size() > kLargestJsonState)
    fail<FormatError>("{}: has over {} bytes", printable(file.path()), kLargestJsonState);
  return parse_json(file.read_string(0, file.size()));
} catch (const Malformed& fault) {
  fail<FormatError>("{}: truncated or corrupt JSON: {}", printable(file.path()), fault.what());
}

}  // namespace shardwright
