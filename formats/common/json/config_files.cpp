#include "formats/common/json/config_files.h"

#include <fmt/format.h>
#include <simdjson.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "formats/common/recognize/recognize.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

using ConfigValues = std::map<std::string, ConfigValue>;

constexpr std::int64_t kLargestConfig = 16 << 20;
// Python writes these, though JSON has no such numbers.
constexpr std::array<std::string_view, 3> kNonFinite{"NaN", "Infinity", "-Infinity"};

ConfigValue config_value(simdjson::dom::element node, const std::string& path) {
  constexpr double kLargestNumber = 1e15;
  if (bool flag = false; node.get(flag) == simdjson::SUCCESS) return {flag};
  if (double number = 0; node.get(number) == simdjson::SUCCESS) {
    if (number == std::trunc(number) && std::abs(number) < kLargestNumber)
      return {static_cast<std::int64_t>(number)};
    return {{}, false, fmt::to_string(number), path};
  }
  if (std::string_view text; node.get(text) == simdjson::SUCCESS) {
    const bool is_number = std::ranges::count(kNonFinite, text) > 0;
    return {
        {}, false, is_number ? std::string(text) : "the text " + quote(text.substr(0, 40)), path};
  }
  return {{}, node.is_null(), node.is_null() ? "null" : "a list", path};
}

void add_values(simdjson::dom::element node, const std::string& name, const std::string& path,
                ConfigValues& values) {
  constexpr std::size_t kLongestName = 200;
  if (name.size() > kLongestName) return;
  if (simdjson::dom::object object; node.get(object) == simdjson::SUCCESS) {
    for (const auto item : object) add_values(item.value, join_name(name, item.key), path, values);
  } else if (const auto known = values.find(name); known == values.end() || known->second.is_null) {
    values[name] = config_value(node, path);
  }
}

// Makes valid JSON of what Python writes, by putting its non-finite numbers in quotes.
std::string quote_non_finite(std::string_view json) {
  std::string valid;
  for (bool is_in_text = false; !json.empty();) {
    const auto* word = std::ranges::find_if(
        kNonFinite, [&](std::string_view one) { return !is_in_text && json.starts_with(one); });
    const bool is_word = word != kNonFinite.end();
    const std::string_view next = is_word ? *word : json.substr(0, json[0] == '\\' ? 2 : 1);
    valid += is_word ? quote(next) : std::string(next);
    is_in_text = is_in_text != (next == "\"");
    json.remove_prefix(next.size());
  }
  return valid;
}

}  // namespace

ConfigValues read_config_values(Store& files, const std::string& folder) {
  ConfigValues values;
  for (const char* name : {"config.json", "params.json"}) {
    const std::string path = folder + "/" + name;
    if (folder.empty() || files.kind(path) != PathKind::file) continue;
    const auto file = files.open(path);
    if (file->size() > kLargestConfig)
      fail<FormatError>("{}: has over {} bytes", printable(path), kLargestConfig);
    if (is_no_checkpoint(read_head(*file))) refuse_unknown_file(*file, "JSON");
    std::string bytes = file->read_string(0, file->size());
    blank_comments(bytes);
    const std::string json = quote_non_finite(skip_text_lead(bytes));
    simdjson::dom::parser parser;
    simdjson::dom::element root;
    if (const auto error = parser.parse(json.data(), json.size()).get(root)) {
      fail<FormatError>(
          "{}: not valid JSON ({}); mend it, or give the policy's numbers under `let:`",
          printable(path), simdjson::error_message(error));
    }
    add_values(root, "", path, values);
  }
  return values;
}

}  // namespace shardwright
