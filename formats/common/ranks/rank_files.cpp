#include "formats/common/ranks/rank_files.h"

#include <algorithm>
#include <charconv>
#include <limits>

#include <optional>
#include "shard/fail.h"

namespace shardwright {
namespace {

constexpr std::string_view kDigits = "0123456789";

std::vector<std::string_view> numbers_in(std::string_view name) {
  std::vector<std::string_view> numbers;
  for (std::size_t at = 0; (at = name.find_first_of(kDigits, at)) != name.npos;) {
    at += numbers.emplace_back(name.substr(at, name.find_first_not_of(kDigits, at) - at)).size();
  }
  return numbers;
}

std::int64_t value_of(std::string_view digits) {
  std::int64_t value = std::numeric_limits<std::int64_t>::max();
  std::from_chars(digits.data(), digits.data() + digits.size(), value);
  return value;
}

// Which of the numbers in the paths is the rank.
std::size_t find_rank_position(const std::vector<std::string>& paths, std::string_view origin) {
  const std::string form = without_numbers(paths[0]);
  const std::vector<std::string_view> own = numbers_in(paths[0]);
  std::optional<std::size_t> varying;
  for (const std::string& path : paths) {
    const std::vector<std::string_view> other = numbers_in(path);
    bool is_kin = without_numbers(path) == form && other.size() == own.size();
    for (std::size_t i = 0; is_kin && i < own.size(); ++i) {
      if (value_of(other[i]) == value_of(own[i])) continue;
      is_kin = varying.value_or(i) == i;
      varying = i;
    }
    if (!is_kin) {
      fail<FormatError>(
          "{}: {} and {} are not of one set of per-rank files, whose names differ only in the "
          "rank; give a pattern that matches just one set",
          printable(origin), quote(paths[0]), quote(path));
    }
  }
  if (varying) return *varying;
  const std::size_t word = paths[0].rfind("rank");
  const std::size_t before = numbers_in(std::string_view(paths[0]).substr(0, word)).size();
  return before < own.size() ? before : own.size() - 1;
}

}  // namespace

std::string without_numbers(std::string_view name) {
  std::string form;
  for (const char c : name) {
    if (kDigits.find(c) == kDigits.npos) {
      form += c;
    } else if (!form.ends_with('*')) {
      form += '*';
    }
  }
  return form;
}

void fail_missing_rank(std::string_view origin, std::int64_t rank, std::string_view why) {
  fail<FormatError>("{}: the file of rank {} is missing: {}", printable(origin), rank, why);
}

std::vector<std::string> in_rank_order(const std::vector<std::string>& paths,
                                       std::string_view origin, std::int64_t first) {
  const std::size_t position = find_rank_position(paths, origin);
  std::vector<std::pair<std::int64_t, std::string>> numbered;
  for (const std::string& path : paths) {
    const std::vector<std::string_view> numbers = numbers_in(path);
    numbered.emplace_back(numbers.empty() ? 0 : value_of(numbers[position]) - first, path);
  }
  std::sort(numbered.begin(), numbered.end());
  std::vector<std::string> ordered;
  for (auto& [rank, path] : numbered) {
    if (rank > std::ssize(ordered)) {
      fail_missing_rank(origin, std::ssize(ordered), "the next one is " + quote(path));
    }
    if (rank < std::ssize(ordered)) {
      fail<FormatError>("{}: {} is not the only file of its rank", printable(origin), quote(path));
    }
    ordered.push_back(std::move(path));
  }
  return ordered;
}

}  // namespace shardwright
