#include "runtime/names/syntax/pattern.h"

#include <re2/re2.h>

#include <algorithm>
#include <cctype>

#include "shard/fail.h"
#include "shard/show.h"

namespace shardwright {
namespace {

constexpr std::size_t kMaxWildcards = 32;

struct Tokens {
  std::vector<std::string> literals{""};  // One more than the wildcards.
  std::vector<std::string> wildcards;
};

bool is_label(std::string_view text) {
  return !text.empty() && std::ranges::all_of(text, [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '_';
  });
}

Tokens tokenise(const Setting& setting) {
  const std::string& text = setting.text();
  Tokens tokens;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '*') {
      if (i > 0 && text[i - 1] == '*')
        setting.reject("write * for any text, dots included, not **");
      tokens.wildcards.emplace_back("*");
    } else if (text[i] == '{' || text[i] == '}') {
      const std::size_t end = text.find('}', i);
      if (end == std::string::npos || end == i || !is_label(text.substr(i + 1, end - i - 1))) {
        setting.reject(
            fmt::format("in \"{}\", braces must hold a label for one component, as {{n}} does",
                        show_name(text)));
      }
      tokens.wildcards.push_back(text.substr(i + 1, end - i - 1));
      i = end;
    } else {
      tokens.literals.back() += text[i];
      continue;
    }
    tokens.literals.emplace_back();
    if (tokens.wildcards.size() > kMaxWildcards) {
      setting.reject(fmt::format("a pattern may have at most {} wildcards", kMaxWildcards));
    }
  }
  return tokens;
}

std::string to_regex(const Tokens& tokens) {
  std::string regex = RE2::QuoteMeta(tokens.literals[0]);
  for (std::size_t i = 0; i < tokens.wildcards.size(); ++i) {
    std::string after = tokens.literals[i + 1];
    if (tokens.wildcards[i] != "*") {
      regex += "([^.]+)";
    } else if (regex.empty() && after.starts_with('.')) {
      regex += R"((?:(.*?)\.)??)";
      after.erase(0, 1);
    } else {
      regex += "(.*?)";
    }
    regex += RE2::QuoteMeta(after);
  }
  return regex;
}

}  // namespace

Pattern::Pattern(const Setting& setting) : text_(setting.text()), place_(setting.place()) {
  const Tokens tokens = tokenise(setting);
  wildcards_ = tokens.wildcards;
  if (wildcards_.empty()) return;
  for (const std::string& label : wildcards_) {
    if (label != "*" && std::count(wildcards_.begin(), wildcards_.end(), label) > 1) {
      setting.reject(fmt::format("{{{}}} stands twice in one pattern; give each its own label",
                                 show_name(label)));
    }
  }
  RE2::Options options(RE2::Latin1);  // Byte by byte: a name need not be valid UTF-8.
  options.set_dot_nl(true);
  options.set_log_errors(false);
  regex_ = std::make_shared<RE2>(to_regex(tokens), options);
  if (!regex_->ok()) setting.reject("the pattern is too long");
}

bool Pattern::matches(std::string_view name) const {
  return regex_ ? RE2::FullMatch(name, *regex_) : name == text_;
}

std::optional<std::vector<std::string_view>> Pattern::capture(std::string_view name) const {
  std::vector<std::string_view> captures;
  if (!regex_) return name == text_ ? std::optional(captures) : std::nullopt;
  std::vector<re2::StringPiece> groups(wildcards_.size() + 1);
  if (!regex_->Match(name, 0, name.size(), RE2::ANCHOR_BOTH, groups.data(),
                     static_cast<int>(groups.size()))) {
    return std::nullopt;
  }
  captures.reserve(wildcards_.size());
  for (const auto& group : std::span(groups).subspan(1)) {
    captures.emplace_back(group.data(), group.size());
  }
  return captures;
}

PatternList::PatternList(const Setting& setting) {
  for (const Setting& item : setting.one_or_more()) add(Pattern(item));
}

PatternList PatternList::required(const Setting& setting) {
  if (setting.one_or_more().empty()) setting.expected("at least one pattern");
  return PatternList(setting);
}

void PatternList::add(Pattern pattern) {
  if (pattern.wildcards().empty()) {
    literals_.emplace(pattern.text(), patterns_.size());
  } else {
    with_wildcards_.push_back(patterns_.size());
  }
  patterns_.push_back(std::move(pattern));
}

std::optional<std::size_t> PatternList::find(std::string_view name) const {
  const auto literal = literals_.empty() ? literals_.end() : literals_.find(std::string(name));
  const std::size_t end = literal == literals_.end() ? patterns_.size() : literal->second;
  for (const std::size_t i : with_wildcards_) {
    if (i > end) break;
    if (patterns_[i].matches(name)) return i;
  }
  return end < patterns_.size() ? std::optional(end) : std::nullopt;
}

NameTemplate::NameTemplate(const Setting& setting, const Pattern& from) {
  Tokens tokens = tokenise(setting);
  literals_ = std::move(tokens.literals);
  const std::vector<std::string>& known = from.wildcards();
  auto next_star = known.begin();
  for (const std::string& label : tokens.wildcards) {
    const bool is_star = label == "*";
    const auto found = std::find(is_star ? next_star : known.begin(), known.end(), label);
    if (found == known.end()) {
      setting.reject(
          fmt::format("\"{}\" uses {} that \"{}\" does not capture", show_name(setting.text()),
                      is_star ? "a *" : "a {" + show_name(label) + "}", show_name(from.text())));
    }
    if (is_star) next_star = found + 1;
    captures_.push_back(static_cast<std::size_t>(found - known.begin()));
  }
}

std::string NameTemplate::fill(const std::vector<std::string_view>& captures) const {
  std::string name = literals_[0];
  for (std::size_t i = 0; i < captures_.size(); ++i) {
    const std::string_view taken = captures[captures_[i]];
    std::string_view after = literals_[i + 1];
    // A wildcard that took nothing must not leave an empty component.
    if (taken.empty() && (name.empty() || name.ends_with('.'))) {
      if (after.starts_with('.')) {
        after.remove_prefix(1);
      } else if (after.empty() && i + 1 == captures_.size() && !name.empty()) {
        name.pop_back();
      }
    }
    (name += taken) += after;
  }
  return name;
}

}  // namespace shardwright
