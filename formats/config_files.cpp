#include "formats/config_files.h"

#include <simdjson.h>

#include <cmath>

#include "formats/recognize.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

using ConfigNumbers = std::map<std::string, std::int64_t>;

constexpr std::int64_t kLargestConfig = 16 << 20;

void add_numbers(simdjson::dom::element node, const std::string& name, ConfigNumbers& numbers) {
  constexpr std::size_t kLongestName = 200;
  constexpr double kLargestNumber = 1e15;
  if (name.size() > kLongestName) return;
  if (simdjson::dom::object object; node.get(object) == simdjson::SUCCESS) {
    for (const auto item : object) add_numbers(item.value, join_name(name, item.key), numbers);
  } else if (bool flag = false; node.get(flag) == simdjson::SUCCESS) {
    numbers.emplace(name, flag);
  } else if (double number = 0; node.get(number) == simdjson::SUCCESS &&
                                number == std::trunc(number) && std::abs(number) < kLargestNumber) {
    numbers.emplace(name, static_cast<std::int64_t>(number));
  }
}

// Python writes these, though JSON has no such numbers. Any fraction is passed over just as well.
void replace_non_finite(std::string& json) {
  for (const std::string_view word : {"Infinity", "NaN"}) {
    for (std::size_t at = 0; (at = json.find(word, at)) != json.npos;)
      json.replace(at, word.size(), fmt::format("{:<{}}", "0.5", word.size()));
  }
}

}  // namespace

ConfigNumbers read_config_numbers(FileSystem& files, const std::string& folder) {
  ConfigNumbers numbers;
  for (const char* name : {"config.json", "params.json"}) {
    const std::string path = folder + "/" + name;
    if (folder.empty() || files.kind(path) != PathKind::file) continue;
    const auto file = files.open(path);
    if (file->size() > kLargestConfig)
      fail<FormatError>("{}: has over {} bytes", printable(path), kLargestConfig);
    if (is_no_checkpoint(read_head(*file))) refuse_unknown_file(*file, "JSON");
    std::string bytes = file->read_string(0, file->size());
    blank_comments(bytes);
    replace_non_finite(bytes);
    const std::string_view json = skip_text_lead(bytes);
    simdjson::dom::parser parser;
    simdjson::dom::element root;
    if (const auto error = parser.parse(json.data(), json.size()).get(root)) {
      fail<FormatError>("{}: not valid JSON ({}); mend it, or give the policy's numbers with --set",
                        printable(path), simdjson::error_message(error));
    }
    add_numbers(root, "", numbers);
  }
  return numbers;
}

}  // namespace shardwright
