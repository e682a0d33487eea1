#include <re2/re2.h>

#include <algorithm>

#include "runtime/names/rules/rule.h"
#include "shard/fail.h"
#include "shard/names.h"

namespace shardwright {
namespace {

// `to` as RE2 wants it: $1 is \1, and $$ is a dollar sign.
std::string to_rewrite(const Setting& to, const RE2& regex) {
  if (to.kind != Setting::Kind::scalar) to.expected("text");
  const std::string_view text = to.scalar;
  std::string rewrite;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] != '$') {
      rewrite += text[i];
    } else if (is_number(text.substr(i + 1, 1))) {
      rewrite += '\\';
    } else if (text.substr(i + 1, 1) == "$") {
      rewrite += text[++i];
    } else {
      to.reject("write $1 or \\1 for a group, and $$ for a dollar sign");
    }
  }
  // "\1" in double quotes is no valid YAML, but "\0" is a NUL.
  if (rewrite.find('\0') != std::string::npos) to.reject("put text with \\0 in single quotes");
  std::string fault;
  if (!regex.CheckRewriteString(rewrite, &fault)) {
    const int groups = regex.NumberOfCapturingGroups();
    if (RE2::MaxSubmatch(rewrite) <= groups) {
      to.reject("in \"to\", a backslash must be followed by one digit or another backslash");
    }
    to.reject(fmt::format("\"to\" uses group {}, but the regex captures {}",
                          RE2::MaxSubmatch(rewrite), groups));
  }
  return rewrite;
}

// The entries of a list apply at once, and a name takes the first that matches. Patterns and
// regexes are kept apart, so that a PatternList can look plain names up quickly. Each remembers its
// position among `entries_`.
class Rename {
 public:
  Rename(const Setting& argument, bool backwards) {
    for (const Setting& item : argument.one_or_more()) add(item, backwards);
    if (entries_.empty()) argument.expected("{from: PATTERN, to: PATTERN}, or a list of them");
  }

  void operator()(Scope& scope) const {
    std::vector<bool> used(entries_.size());
    std::string renamed;
    for (Leaf* leaf : scope.leaves()) {
      if (const auto entry = rewrite(scope.name(*leaf), renamed)) {
        used[*entry] = true;
        scope.rename(*leaf, renamed, entries_[*entry].place);
      }
    }
    for (std::size_t i = 0; i < entries_.size(); ++i) {
      if (used[i]) continue;
      scope.matched_nothing(entries_[i].text, entries_[i].place,
                            i == 0 ? "name" : "name that earlier entries leave");
    }
  }

 private:
  struct Line {
    std::string text;
    std::string place;
  };
  struct ByPattern {
    std::size_t entry;
    NameTemplate to;
  };
  struct ByRegex {
    std::size_t entry;
    std::shared_ptr<RE2> regex;
    std::string rewrite;
  };

  void add(const Setting& item, bool backwards) {
    item.allow_keys({"from", "regex", "to"});
    const Setting* from = item.find("from");
    const Setting* regex = item.find("regex");
    if ((from == nullptr) == (regex == nullptr)) {
      item.reject(R"("rename" needs either "from" or "regex")");
    }
    if (backwards && regex != nullptr) regex->reject("a rename by regex has no inverse");
    if (from != nullptr) {
      const Setting* to = &item.at("to");
      if (backwards) std::swap(from, to);
      Pattern pattern(*from);
      by_pattern_.push_back({entries_.size(), NameTemplate(*to, pattern)});
      patterns_.add(std::move(pattern));
    } else {
      auto compiled = std::make_unique<RE2>(regex->text(), RE2::Quiet);
      if (!compiled->ok()) regex->reject("not a valid RE2 regex: " + printable(compiled->error()));
      std::string rewrite = to_rewrite(item.at("to"), *compiled);
      by_regex_.push_back({entries_.size(), std::move(compiled), std::move(rewrite)});
    }
    entries_.push_back({(from != nullptr ? from : regex)->text(), item.place()});
  }

  // Finds the first entry that matches, puts its result in `renamed`, and returns its position.
  std::optional<std::size_t> rewrite(std::string_view name, std::string& renamed) const {
    const auto pattern = patterns_.find(name);
    const std::size_t end = pattern ? by_pattern_[*pattern].entry : entries_.size();
    for (const ByRegex& one : by_regex_) {
      if (one.entry > end) break;
      renamed = name;
      if (RE2::GlobalReplace(&renamed, *one.regex, one.rewrite) > 0) return one.entry;
    }
    if (!pattern) return std::nullopt;
    renamed = by_pattern_[*pattern].to.fill(patterns_.patterns()[*pattern].capture(name).value());
    return end;
  }

  std::vector<Line> entries_;
  PatternList patterns_;
  std::vector<ByPattern> by_pattern_;
  std::vector<ByRegex> by_regex_;
};

}  // namespace

// rename: {from: PATTERN, to: NAME}, {regex: REGEX, to: TEXT}, or a list of them
RulePtr parse_rename(const Setting& argument, bool backwards) {
  return rule_from(Rename(argument, backwards));
}

}  // namespace shardwright
