#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "formats/common/json/config_files.h"
#include "runtime/names/policy/setting.h"
#include "shard/catalog.h"

namespace shardwright {

/// Integer arithmetic on names, as docs/policies.md describes it. Making one checks its syntax.
class Expression {
 public:
  explicit Expression(const Setting& setting);
  /// The one under `key`, if there is one.
  static std::optional<Expression> find(const Setting& mapping, std::string_view key);
  static std::vector<Expression> list(const Setting& setting);

  const std::string& text() const { return text_; }
  const std::string& place() const { return place_; }

 private:
  std::string text_;
  std::string place_;
};

using Definitions = std::map<std::string, Expression>;
/// The `let` of a rule's own file comes last, after those of the files that include it.
using Lets = std::vector<std::shared_ptr<const Definitions>>;

/// The values of names for one checkpoint: those that were set, the policy's definitions, and else
/// what the checkpoint or the files beside it say. Those are read when first needed. Both arguments
/// must outlive it.
class Numbers {
 public:
  Numbers(const std::map<std::string, std::int64_t>& set, const Surroundings& surroundings)
      : set_(set), surroundings_(surroundings) {}

  /// Says which definitions hold from now on.
  void enter(const Lets& lets);

  /// Throws a PolicyError with the expression's line.
  std::int64_t operator()(const Expression& expression);
  Shape operator()(const std::vector<Expression>& expressions);
  std::int64_t operator()(const std::optional<Expression>& expression, std::int64_t otherwise) {
    return expression ? (*this)(*expression) : otherwise;
  }
  std::int64_t positive(const Expression& expression);

 private:
  std::optional<std::int64_t> look_up(const std::string& name, const Expression& user);

  const std::map<std::string, std::int64_t>& set_;
  const Surroundings& surroundings_;
  Lets lets_;
  std::optional<std::map<std::string, ConfigValue>> beside_;
  std::map<std::string, std::optional<std::int64_t>> known_;
  std::vector<std::string> open_;
  std::vector<std::string> lacking_;
};

}  // namespace shardwright
