#include "formats/common/recognize/recognize.h"

#include <strings.h>

#include <algorithm>

#include "formats/common/recognize/other_formats.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

bool starts_in_any_case(std::string_view text, std::string_view start) {
  return text.size() >= start.size() && strncasecmp(text.data(), start.data(), start.size()) == 0;
}

std::string describe(std::string_view head) {
  if (head.empty()) return "the file is empty";
  const std::string_view text = skip_text_lead(head);
  if (text.starts_with("version https://git-lfs")) {
    return "it is a Git LFS pointer; `git lfs pull` fetches the real file";
  }
  if (starts_in_any_case(text, "<!doctype html") || starts_in_any_case(text, "<html")) {
    return "it is an HTML page, as a failed download leaves behind";
  }
  if (head.starts_with("\x1f\x8b")) return "it is compressed with gzip; unpack it first";
  if (text.starts_with("<?xml")) return "it is an XML page, as a failed download leaves behind";
  if (head.starts_with("\xff\xfe") && head.find('\0') == 3)
    return "it is UTF-16 text; save it as UTF-8";
  return {};
}

}  // namespace

std::string read_head(const File& file) {
  return file.read_string(0, std::min<std::int64_t>(file.size(), 512));
}

std::string_view skip_text_lead(std::string_view text) {
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  return text.substr(std::min(text.find_first_not_of(" \t\r\n"), text.size()));
}

std::string read_tag(const File& file) {
  constexpr std::int64_t kLongestName = 255;
  const std::string text = file.read_string(0, std::min(file.size(), kLongestName));
  const std::string_view tag = skip_text_lead(text);
  return std::string(tag.substr(0, tag.find_last_not_of(" \t\r\n") + 1));
}

bool is_no_checkpoint(std::string_view head) { return !describe(head).empty(); }

void refuse_unknown_file(const File& file, std::string_view expected) {
  const std::string head = read_head(file);
  std::string what = describe(head);
  if (what.empty()) what = describe_other_file(file);
  if (what.empty()) what = "it starts with " + quote(head.substr(0, 16));
  fail<FormatError>("{}: not {}: {}", printable(file.path()), expected, what);
}

std::string list_briefly(const std::vector<std::string>& names) {
  constexpr std::size_t kShown = 8;
  std::string text;
  for (std::size_t i = 0; i < std::min(names.size(), kShown); ++i) {
    text += (i == 0 ? "" : ", ") + quote(names[i]);
  }
  if (names.size() > kShown) text += fmt::format(" and {} more", names.size() - kShown);
  return text;
}

}  // namespace shardwright
