// Rules between numbered names and an axis: stack and unstack.
#include <algorithm>
#include <map>

#include "runtime/names/rules/each_tensor.h"
#include "shard/any_tensor.h"
#include "shard/fail.h"
#include "shard/names.h"

namespace shardwright {
namespace {

constexpr std::int64_t kMostUnstacked = 1 << 16;

// The one label of `numbered` that `stacked` lacks.
std::string numbering_label(const Setting& numbered, const Setting& stacked) {
  std::vector<std::string> labels = Pattern(numbered).wildcards();
  const std::vector<std::string> kept = Pattern(stacked).wildcards();
  std::erase_if(labels, [&](const std::string& label) {
    return label == "*" || std::ranges::count(kept, label) > 0;
  });
  if (labels.size() != 1)
    numbered.reject(fmt::format("{} needs just one label, such as {{n}}, that {} lacks",
                                quote(numbered.text()), quote(stacked.text())));
  return labels[0];
}

// What a pattern's wildcards took, if the one at `label` took a number.
std::optional<std::vector<std::string_view>> capture_numbered(const Pattern& pattern,
                                                              const std::string& label,
                                                              std::string_view name,
                                                              std::string_view& number) {
  auto captures = pattern.capture(name);
  if (captures)
    number =
        (*captures)[std::ranges::find(pattern.wildcards(), label) - pattern.wildcards().begin()];
  return captures && is_number(number) ? captures : std::nullopt;
}

RulePtr stacking(const Setting& numbered, const Setting& stacked,
                 const std::optional<Expression>& dim) {
  const Pattern from(numbered);
  return layout_rule_from([=, label = numbering_label(numbered, stacked),
                           to = NameTemplate(stacked, from)](Scope& scope) {
    std::map<std::string, std::multimap<std::string_view, Leaf*>> by_output;
    for (Leaf* leaf : scope.leaves()) {
      std::string_view number;
      if (const auto captures = capture_numbered(from, label, scope.name(*leaf), number))
        by_output[to.fill(*captures)].emplace(number, leaf);
    }
    if (by_output.empty())
      return scope.matched_nothing(from.text(), {}, "tensor with a number there");
    const auto make = [along = scope.numbers(dim, 0)](const Entries& inputs) {
      Shape grown = inputs[0]->shape;
      grown.push_back(std::ssize(inputs));
      return Entries{views::stack(inputs, views::dimension(along, grown))};
    };
    for (const auto& [output, members] : by_output) {
      Leaves leaves;
      while (leaves.size() < members.size()) {
        const std::string number = std::to_string(leaves.size());
        if (members.count(number) != 1)
          scope.reject(fmt::format("of the {} parts of {}, not just one has the number {}",
                                   members.size(), quote(output), number));
        leaves.push_back(members.find(number)->second);
      }
      scope.derive({std::move(leaves), {output}, make, make, true});
    }
  });
}

RulePtr unstacking(const Setting& stacked, const Setting& numbered,
                   const std::optional<Expression>& dim) {
  const Pattern from(stacked);
  const std::string label = numbering_label(numbered, stacked);
  // The number is filled in as if one more wildcard had taken it.
  Setting extended = stacked;
  extended.scalar += "{" + label + "}";
  return layout_rule_from(
      [=, to = NameTemplate(numbered, Pattern(extended)), done = Pattern(numbered)](Scope& scope) {
        bool has_matched = false;
        for (Leaf* leaf : scope.leaves()) {
          std::string_view number;
          auto captures = from.capture(scope.name(*leaf));
          if (!captures || capture_numbered(done, label, scope.name(*leaf), number)) continue;
          has_matched = true;
          const std::int64_t along = scope.numbers(dim, 0);
          const auto make = [along](const Entries& inputs) {
            const std::size_t d = views::dimension(along, inputs[0]->shape);
            const std::int64_t count = inputs[0]->shape[d];
            if (count < 1 || count > kMostUnstacked)
              fail<UsageError>("it would give {} tensors; from 1 to {} can be made", count,
                               kMostUnstacked);
            Entries outputs;
            for (std::int64_t i = 0; i < count; ++i)
              outputs.push_back(views::reshape(views::narrow(inputs[0], d, i, 1),
                                               views::replacing(inputs[0]->shape, d, {})));
            return outputs;
          };
          // A shape that does not fit is left for `make` to refuse.
          const Shape& shape = shape_of(*leaf->value);
          const auto d = static_cast<std::size_t>(along < 0 ? along + std::ssize(shape) : along);
          std::vector<std::string> names(
              std::clamp<std::int64_t>(d < shape.size() ? shape[d] : 1, 1, kMostUnstacked));
          captures->emplace_back();
          for (std::size_t i = 0; i < names.size(); ++i) {
            const std::string text = std::to_string(i);
            captures->back() = text;
            names[i] = to.fill(*captures);
          }
          scope.derive({{leaf}, std::move(names), make, make, true});
        }
        if (!has_matched) scope.matched_nothing(from.text(), {}, "tensor that is still stacked");
      });
}

}  // namespace

// stack: {from: "experts.{n}.w", to: "experts.w", dim: N}
RulePtr parse_stack(const Setting& argument, bool backwards) {
  argument.allow_keys({"from", "to", "dim"});
  const auto dim = Expression::find(argument, "dim");
  return backwards ? unstacking(argument.at("to"), argument.at("from"), dim)
                   : stacking(argument.at("from"), argument.at("to"), dim);
}

// unstack: {from: "experts.w", to: "experts.{n}.w", dim: N}
RulePtr parse_unstack(const Setting& argument, bool backwards) {
  argument.allow_keys({"from", "to", "dim"});
  const auto dim = Expression::find(argument, "dim");
  return backwards ? stacking(argument.at("to"), argument.at("from"), dim)
                   : unstacking(argument.at("from"), argument.at("to"), dim);
}

}  // namespace shardwright
