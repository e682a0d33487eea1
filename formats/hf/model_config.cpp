#include "formats/hf/model_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "formats/common/json/json.h"
#include "formats/common/ranks/replicas.h"

namespace shardwright::hf {
namespace {

// By how much a token changes the depth of objects and lists.
int depth_change(std::string_view token) {
  return token == "{" || token == "[" ? 1 : token == "}" || token == "]" ? -1 : 0;
}

// Gives the object whose brace is at `start` a new first member.
void prepend_member(std::string& text, std::size_t start, std::string_view key,
                    std::string_view value) {
  bool has_members = false;
  for (auto rest = std::string_view(text).substr(start); !has_members && !rest.empty();)
    has_members = take_json_token(rest) == ":";
  text.insert(start + 1, fmt::format("\n  \"{}\": {}{}", key, value, has_members ? "," : ""));
}

// Removes what is left of a member, or of an item of a list, from `json`, and returns it. The comma
// or bracket that ends it stays.
std::string_view take_json_member(std::string_view& json) {
  const std::string_view start = json;
  for (std::int64_t depth = 0; !json.empty();) {
    if (depth == 0 && (json[0] == ',' || json[0] == '}')) break;
    depth += depth_change(take_json_token(json));
  }
  return start.substr(0, start.size() - json.size());
}

// `text` has an object, with anything around it. Returns whether that had the key.
bool edit_object(std::string& text, const std::string& key, std::string_view value, bool is_top) {
  std::string_view rest = text;
  while (!rest.empty() && take_json_token(rest) != "{") {
  }
  std::string edited = text.substr(0, text.size() - rest.size());
  bool is_found = false;
  for (const char* comma = ""; !rest.empty() && rest[0] != '}';) {
    std::string member(take_json_member(rest));
    if (rest.starts_with(',')) rest.remove_prefix(1);
    std::string_view after = member;
    std::string_view name;
    while (!after.empty() && is_json_filler(name = take_json_token(after))) {
    }
    if (is_top && name == "\"text_config\"") is_found |= edit_object(member, key, value, false);
    if (name == key) {
      is_found = true;
      const std::string space = member.substr(member.find_last_not_of(" \t\r\n") + 1);
      if (value.empty()) {
        edited += space;
        continue;
      }
      member =
          fmt::format("{}: {}{}", member.substr(0, member.size() - after.size()), value, space);
    }
    edited += std::exchange(comma, ",") + member;
  }
  text = edited + std::string(rest);
  return is_found;
}

}  // namespace

std::string config_text(std::string_view config, std::string_view key) {
  const std::string quoted = fmt::format("\"{}\"", key);
  std::string_view previous;
  bool is_wanted = false;
  for (std::int64_t depth = 0; !config.empty();) {
    const std::string_view token = take_json_token(config);
    if (token == "[" || is_json_filler(token)) continue;
    if (is_wanted) return token[0] == '"' ? std::string(token.substr(1, token.size() - 2)) : "";
    if (token == "{") ++depth;
    if (token == "}") --depth;
    is_wanted = depth == 1 && token == ":" && previous == quoted;
    previous = token;
  }
  return {};
}

bool is_cut_short(std::string_view json) {
  std::int64_t depth = 0;
  while (!json.empty()) depth += depth_change(take_json_token(json));
  return depth > 0;
}

// The text is edited and not parsed, since Python writes NaN and Infinity, which JSON lacks.
std::string config_with_dtype(std::string_view config, DType dtype) {
  const std::size_t start = config.find_first_not_of(" \t\r\n");
  if (!is_roundable(dtype) || start == config.npos || config[start] != '{')
    return std::string(config);

  const std::string name = fmt::format("\"{}\"", to_string(dtype));
  std::string edited;
  std::vector<std::string_view> parents;  // The key of each open object.
  std::string_view key;
  std::string_view previous;
  bool is_stated = false;
  while (!config.empty()) {
    const std::string_view token = take_json_token(config);
    const bool is_dtype = previous == ":" && (key == "\"dtype\"" || key == "\"torch_dtype\"") &&
                          (token[0] == '"' || token == "null") &&
                          std::ranges::count(parents, "\"quantization_config\"") == 0;
    edited += is_dtype ? std::string_view(name) : token;
    if (is_json_filler(token)) continue;
    is_stated = is_stated || (is_dtype && parents.size() == 1);
    if (token == ":") key = previous;
    if (token == "{") parents.push_back(key);
    if (token == "}" && !parents.empty()) parents.pop_back();
    previous = token;
  }
  // Transformers reads this spelling both before and after version 5.
  if (!is_stated) prepend_member(edited, start, "torch_dtype", name);
  return edited;
}

std::string config_with(std::string_view config, std::string_view key, std::string_view value) {
  std::string text(config);
  const std::string quoted = fmt::format("\"{}\"", key);
  const std::size_t start = text.find('{');
  if (edit_object(text, quoted, value, true) || value.empty() || start == text.npos) return text;
  prepend_member(text, start, key, value);
  return text;
}

}  // namespace shardwright::hf
