#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "runtime/names/syntax/setting.h"
#include "shard/catalog.h"

namespace shardwright {

/// An integer expression in a policy, such as `hidden_size / heads`: integers and names with `+ - *
/// /`, brackets and `or`. Making one checks its syntax, and Numbers evaluates it.
class Expression {
 public:
  explicit Expression(const Setting& setting);
  /// The one under `key`, if there is one.
  static std::optional<Expression> find(const Setting& mapping, std::string_view key);
  /// One for each item of a list.
  static std::vector<Expression> list(const Setting& setting);

  const std::string& text() const { return text_; }
  const std::string& place() const { return place_; }

 private:
  std::string text_;
  std::string place_;
};

/// What one `let` defines.
using Definitions = std::map<std::string, Expression>;
/// The `let`s that hold for a rule, of which the first that defines a name wins. That of the rule's
/// own file comes last, after those of the files that include it.
using Lets = std::vector<std::shared_ptr<const Definitions>>;

/// Reads the configuration files in a checkpoint's folder, and gives their values by dotted name.
using ReadConfig = std::map<std::string, ConfigValue> (*)(const std::string& folder);

/// Evaluates expressions for one checkpoint. A name is looked for among those that the user `set`,
/// then in the `let`s, then in the checkpoint itself, then in the files beside it, and last in
/// those of `assets`.
class Numbers {
 public:
  /// `set` and `surroundings` must outlive this. `read_config` is called at most once for a folder,
  /// and only if a name is found nowhere else. It may be null.
  Numbers(const std::map<std::string, std::int64_t>& set, const Surroundings& surroundings,
          ReadConfig read_config, std::string assets = {})
      : set_(set),
        surroundings_(surroundings),
        read_config_(read_config),
        assets_(std::move(assets)) {}

  /// Sets the `let`s for the expressions that follow.
  void enter(const Lets& lets);

  /// Evaluates an expression. Throws a PolicyError with its line.
  std::int64_t operator()(const Expression& expression);
  Shape operator()(const std::vector<Expression>& expressions);
  std::int64_t operator()(const std::optional<Expression>& expression, std::int64_t otherwise) {
    return expression ? (*this)(*expression) : otherwise;
  }
  /// The same, but the value must be at least 1.
  std::int64_t positive(const Expression& expression);
  /// The text under a name in the model's configuration, if there is any.
  std::optional<std::string> text(const std::string& name);
  /// The values in the configuration files beside the checkpoint.
  const std::map<std::string, ConfigValue>& config();

 private:
  std::optional<std::int64_t> look_up(const std::string& name, const Expression& user);
  const std::map<std::string, ConfigValue>& config_in(const std::string& folder);
  const ConfigValue* find_in_files(const std::string& name);

  const std::map<std::string, std::int64_t>& set_;
  const Surroundings& surroundings_;
  ReadConfig read_config_;
  std::string assets_;
  // By folder.
  std::map<std::string, std::map<std::string, ConfigValue>> configs_;
  // The configuration that the checkpoint keeps inside, once it has been parsed.
  std::optional<Value> kept_;
  Lets lets_;
  // The values of the definitions in `lets_` that have been evaluated.
  std::map<std::string, std::optional<std::int64_t>> known_;
  // The definitions that are being evaluated, outermost first.
  std::vector<std::string> open_;
  // The names that the current expression looked for in vain.
  std::vector<std::string> lacking_;
};

}  // namespace shardwright
