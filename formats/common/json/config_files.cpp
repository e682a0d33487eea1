#include "formats/common/json/config_files.h"

#include <fmt/format.h>

#include <cmath>

#include "formats/common/json/json.h"
#include "formats/common/malformed.h"
#include "formats/common/recognize/recognize.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

using ConfigValues = std::map<std::string, ConfigValue>;

constexpr std::int64_t kLargestConfig = 16 << 20;

ConfigValue config_value(const Value& node, const std::string& path) {
  constexpr double kLargestNumber = 1e15;
  if (node.is<bool>()) return {node.as<bool>()};
  if (node.is<std::int64_t>() || node.is<double>()) {
    const double number =
        node.is<double>() ? node.as<double>() : static_cast<double>(node.as<std::int64_t>());
    if (number == std::trunc(number) && std::abs(number) < kLargestNumber)
      return {static_cast<std::int64_t>(number)};
    return {{}, false, fmt::to_string(number), path};
  }
  if (const auto* text = node.get_if<std::string>()) {
    const std::string start = text->substr(0, 40);
    return {{}, false, is_beyond_json(*text) ? start : "the text " + quote(start), path};
  }
  return {{}, node.is<None>(), node.is<None>() ? "null" : "a list", path};
}

void add_values(const Value& node, const std::string& name, const std::string& path,
                ConfigValues& values) {
  constexpr std::size_t kLongestName = 200;
  if (name.size() > kLongestName) return;
  if (const auto* dict = node.get_if<Dict>()) {
    for (const auto& [key, child] : *dict) add_values(child, child_name(name, key), path, values);
  } else if (const auto known = values.find(name); known == values.end() || known->second.is_null) {
    (values[name] = config_value(node, path)).value = node;
  }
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
    try {
      add_values(parse_json(file->read_string(0, file->size())), "", path, values);
    } catch (const Malformed& fault) {
      fail<FormatError>(
          "{}: not valid JSON ({}); mend it, or give the policy's numbers under `let:`",
          printable(path), fault.what());
    }
  }
  return values;
}

}  // namespace shardwright
