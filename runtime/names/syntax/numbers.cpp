#include "runtime/names/syntax/numbers.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <functional>
#include <utility>

#include "formats/common/json/parse_json.h"
#include "shard/caller.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

// Empty for a value that depends on an unknown name.
using Maybe = std::optional<std::int64_t>;
using LookUp = std::function<Maybe(const std::string&)>;

constexpr std::size_t kLongestExpression = 300;
constexpr std::size_t kDeepestDefinition = 32;

std::string_view how_to_give_a_number() {
  return for_caller({"Give it under `let:`, or with --set NAME=VALUE",
                     "Give it under `let` in the policy",
                     "Give it under `let:`, or with Policy::with_number()"});
}

// Parses and evaluates in one pass, by recursive descent:
//
// alternatives = sum ["or" alternatives]
// sum = product {("+" | "-") product}
// product = operand {("*" | "/") operand}
// operand = "-" operand | "(" alternatives ")" | name | integer
class Evaluator {
 public:
  Evaluator(const Expression& expression, LookUp look_up)
      : expression_(expression), rest_(expression.text()), look_up_(std::move(look_up)) {}

  Maybe run() {
    if (rest_.size() > kLongestExpression) reject("is too long");
    const Maybe value = alternatives();
    if (!next().empty()) reject_syntax();
    return value;
  }

 private:
  [[noreturn]] void reject(std::string_view why) const {
    fail<PolicyError>("{}: {:.320} {}", expression_.place(), quote(expression_.text()), why);
  }
  [[noreturn]] void reject_syntax() const {
    reject("is no integer, nor made of integers and names with + - * / ( ) and `or`");
  }

  // The next token, which stays unread: a word, or one other character. Empty at the end.
  std::string_view next() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(' '), rest_.size()));
    const auto is_in_word = [](unsigned char c) {
      return std::isalnum(c) != 0 || c == '_' || c == '.';
    };
    const std::size_t size = std::ranges::find_if_not(rest_, is_in_word) - rest_.begin();
    return rest_.substr(0, std::max<std::size_t>(size, 1));
  }
  bool take(std::string_view token) {
    if (next() != token) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  Maybe alternatives() {
    const Maybe first = sum();
    if (!take("or")) return first;
    // What is not needed is only parsed, so that it reads no file and raises no error.
    const LookUp unknown = [](const std::string&) { return std::nullopt; };
    const LookUp real = first ? std::exchange(look_up_, unknown) : look_up_;
    const Maybe second = alternatives();
    look_up_ = real;
    return first ? first : second;
  }

  Maybe sum() {
    Maybe value = product();
    for (bool adds = false; (adds = take("+")) || take("-");)
      value = apply(adds ? '+' : '-', value, product());
    return value;
  }

  Maybe product() {
    Maybe value = operand();
    for (bool times = false; (times = take("*")) || take("/");)
      value = apply(times ? '*' : '/', value, operand());
    return value;
  }

  Maybe operand() {
    if (take("-")) return apply('-', 0, operand());
    if (take("(")) {
      const Maybe value = alternatives();
      if (!take(")")) reject_syntax();
      return value;
    }
    const std::string word(next());
    take(word);
    if (word[0] == '_' || std::isalpha(static_cast<unsigned char>(word[0])) != 0)
      return look_up_(word);
    std::int64_t number = 0;
    const auto parsed = std::from_chars(word.data(), word.data() + word.size(), number);
    if (parsed.ec != std::errc() || parsed.ptr != word.data() + word.size()) reject_syntax();
    return number;
  }

  Maybe apply(char operation, Maybe a, Maybe b) const {
    if (!a || !b) return std::nullopt;
    if (operation == '/') {
      if (*b <= 0 || *a % *b != 0)
        reject(fmt::format("divides {} by {}, which does not go", *a, *b));
      return *a / *b;
    }
    std::int64_t result = 0;
    if (operation == '+'   ? __builtin_add_overflow(*a, *b, &result)
        : operation == '-' ? __builtin_sub_overflow(*a, *b, &result)
                           : __builtin_mul_overflow(*a, *b, &result))
      reject("is too large");
    return result;
  }

  const Expression& expression_;
  std::string_view rest_;
  LookUp look_up_;
};

}  // namespace

Expression::Expression(const Setting& setting) : text_(setting.scalar), place_(setting.place()) {
  if (text_.empty()) setting.expected("an integer");
  Evaluator(*this, [](const std::string&) { return std::nullopt; }).run();
}

std::optional<Expression> Expression::find(const Setting& mapping, std::string_view key) {
  const Setting* found = mapping.find(key);
  return found != nullptr ? std::optional(Expression(*found)) : std::nullopt;
}

std::vector<Expression> Expression::list(const Setting& setting) {
  if (setting.kind != Setting::Kind::list) setting.expected("a list of integers in [ ]");
  return {setting.children.begin(), setting.children.end()};
}

std::int64_t Numbers::operator()(const Expression& expression) {
  // Far above any size, and low enough that sums of them cannot overflow.
  constexpr std::int64_t kLargest = std::int64_t{1} << 40;
  lacking_.clear();
  const Maybe value =
      Evaluator(expression, [&](const auto& name) { return look_up(name, expression); }).run();
  if (value && (*value > kLargest || *value < -kLargest))
    fail<PolicyError>("{}: {} is too large", expression.place(), *value);
  if (value) return *value;
  fail<PolicyError>(
      "{}: {} needs a number that no config.json or params.json in {}{} has (looked for: {}). {}",
      expression.place(), quote(expression.text()), quote(surroundings_.folder),
      assets_.empty() ? "" : " or " + quote(assets_), fmt::join(lacking_, ", "),
      how_to_give_a_number());
}

Shape Numbers::operator()(const std::vector<Expression>& expressions) {
  Shape values;
  for (const Expression& expression : expressions) values.push_back((*this)(expression));
  return values;
}

std::int64_t Numbers::positive(const Expression& expression) {
  const std::int64_t value = (*this)(expression);
  if (value < 1)
    fail<PolicyError>("{}: {} must be at least 1, but is {}", expression.place(),
                      quote(expression.text()), value);
  return value;
}

const std::map<std::string, ConfigValue>& Numbers::config() {
  return config_in(surroundings_.folder);
}

const std::map<std::string, ConfigValue>& Numbers::config_in(const std::string& folder) {
  if (read_config_ != nullptr && !configs_.contains(folder))
    configs_[folder] = read_config_(folder);
  return configs_[folder];
}

const ConfigValue* Numbers::find_in_files(const std::string& name) {
  if (config().contains(name)) return &config().at(name);
  // What a run has recorded is the source's own too. A smaller vocab_size would cut off its tokens.
  if (assets_.empty() || surroundings_.numbers.contains("args." + name)) return nullptr;
  return config_in(assets_).contains(name) ? &config_in(assets_).at(name) : nullptr;
}

std::optional<std::string> Numbers::text(const std::string& name) {
  if (!kept_) kept_ = surroundings_.config.empty() ? Value() : parse_json(surroundings_.config);
  const Value* value = kept_->is<Dict>() ? kept_->as<Dict>().find(name) : nullptr;
  if (const ConfigValue* found = value == nullptr ? find_in_files(name) : nullptr)
    value = &found->value;
  if (value == nullptr || value->is<None>()) return std::nullopt;
  return value->is<std::string>() ? value->as<std::string>() : repr(*value);
}

void Numbers::enter(const Lets& lets) {
  if (lets == lets_) return;
  lets_ = lets;
  known_.clear();
}

Maybe Numbers::look_up(const std::string& name, const Expression& user) {
  if (set_.contains(name)) return set_.at(name);
  const auto let =
      std::ranges::find_if(lets_, [&](const auto& one) { return one->contains(name); });
  // Within its own definition, a name means the checkpoint's.
  if (let != lets_.end() && std::ranges::count(open_, name) == 0) {
    const auto defined = (*let)->find(name);
    if (const auto known = known_.find(name); known != known_.end()) return known->second;
    if (open_.size() == kDeepestDefinition)
      fail<PolicyError>("{}: definitions are nested too deeply", defined->second.place());
    open_.push_back(name);
    const Maybe value = Evaluator(defined->second, [&](const auto& inner) {
                          return look_up(inner, defined->second);
                        }).run();
    open_.pop_back();
    return known_[name] = value;
  }
  if (const auto now = surroundings_.changes.find(name); now != surroundings_.changes.end())
    return now->second.is<bool>() ? now->second.as<bool>() : now->second.as<std::int64_t>();
  if (surroundings_.numbers.contains(name)) return surroundings_.numbers.at(name);
  std::string lacking = name;
  if (const ConfigValue* found = find_in_files(name)) {
    const ConfigValue& value = *found;
    if (value.number) return value.number;
    // Null asks for the default, which `or` then gives. With any other value, going on to the
    // default would silently use a number that the file does not mean.
    if (!value.is_null) {
      fail<PolicyError>("{}: {} must be an integer, but {} has {} for it. {}", user.place(),
                        quote(name), printable(value.path), value.description,
                        how_to_give_a_number());
    }
    lacking += fmt::format(" (null in {})", printable(value.path));
  }
  if (std::ranges::count(lacking_, lacking) == 0) lacking_.push_back(lacking);
  return std::nullopt;
}

}  // namespace shardwright
