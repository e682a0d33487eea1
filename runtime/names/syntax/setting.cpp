#include "runtime/names/syntax/setting.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <charconv>

#include "runtime/names/advice/nearest.h"
#include "shard/fail.h"
#include "shard/show.h"

namespace shardwright {
namespace {

std::string listing(const std::vector<std::string_view>& words) {
  return fmt::to_string(fmt::join(words, ", "));
}

std::string describe(const Setting& setting) {
  if (setting.kind == Setting::Kind::nothing) return "nothing";
  if (setting.kind == Setting::Kind::list) return "a list";
  if (setting.kind == Setting::Kind::mapping) return "a mapping";
  return setting.scalar.empty() ? "empty text" : '"' + show_name(setting.scalar) + '"';
}

std::string lower_case(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return text;
}

}  // namespace

std::string suggest(std::string_view word, const std::vector<std::string_view>& choices) {
  const auto nearest = nearest_names(lower_case(std::string(word)), choices, 1);
  if (nearest.empty()) return "the choices are " + listing(choices);
  return fmt::format("did you mean {}?", quote(choices[nearest[0]]));
}

std::string Setting::place() const { return fmt::format("{}:{}", origin, line); }

void Setting::reject(std::string_view why) const { fail<PolicyError>("{}: {}", place(), why); }

void Setting::expected(std::string_view wanted) const {
  reject(fmt::format("{} takes {}, but found {}", key.empty() ? "a policy" : quote(key), wanted,
                     describe(*this)));
}

void Setting::reject_key(std::string_view noun, const std::vector<std::string_view>& known) const {
  const bool lacks_space = key.find(':') != std::string::npos;
  reject(fmt::format("unknown {} \"{}\"; {}", noun, show_name(key),
                     lacks_space ? "put a space after the colon" : suggest(key, known)));
}

const std::string& Setting::text() const {
  if (kind != Kind::scalar || scalar.empty()) expected("text");
  // YAML takes these for letters, so the text would quietly match nothing.
  if (scalar.starts_with("\u201c") || scalar.starts_with("\u2018")) {
    reject(fmt::format("{} is in typographic quotes; use \" or '", show_name(scalar)));
  }
  return scalar;
}

std::string Setting::name() const {
  std::string name = text();
  if (name.ends_with('.')) name.pop_back();
  if (name.empty() || name.find_first_of("*{") != std::string::npos) {
    expected("a name without wildcards");
  }
  return name;
}

bool Setting::flag() const {
  const std::string word = lower_case(scalar);
  if (word == "true" || word == "yes" || word == "on") return true;
  if (word == "false" || word == "no" || word == "off") return false;
  expected("true or false");
}

int Setting::integer() const {
  int number = 0;
  const char* end = scalar.data() + scalar.size();
  const auto result = std::from_chars(scalar.data(), end, number);
  if (result.ec != std::errc() || result.ptr != end) expected("an integer");
  return number;
}

std::size_t Setting::one_of(const std::vector<std::string_view>& words) const {
  const auto found = std::find(words.begin(), words.end(), scalar);
  if (found == words.end()) expected("one of " + listing(words));
  return static_cast<std::size_t>(found - words.begin());
}

std::span<const Setting> Setting::items() const {
  if (kind != Kind::list && kind != Kind::nothing) expected("a list, each item after \"- \"");
  return children;
}

std::span<const Setting> Setting::one_or_more() const {
  if (kind == Kind::list || kind == Kind::nothing) return children;
  return {this, 1};
}

void Setting::allow_keys(const std::vector<std::string_view>& keys) const {
  if (kind != Kind::mapping) expected("a mapping with keys among " + listing(keys));
  for (const Setting& child : children) {
    if (std::ranges::find(keys, child.key) == keys.end()) child.reject_key("key", keys);
  }
}

const Setting* Setting::find(std::string_view wanted) const {
  if (kind != Kind::mapping) return nullptr;
  const auto found = std::ranges::find(children, wanted, &Setting::key);
  return found == children.end() ? nullptr : &*found;
}

const Setting& Setting::at(std::string_view wanted) const {
  const Setting* found = find(wanted);
  if (found == nullptr) reject(fmt::format("{} needs the key {}", quote(key), quote(wanted)));
  return *found;
}

}  // namespace shardwright
