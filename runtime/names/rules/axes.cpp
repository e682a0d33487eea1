// Rules that keep every element of one tensor: transpose, permute, reshape and rotary.
#include <algorithm>
#include <numeric>

#include "runtime/names/rules/each_tensor.h"
#include "shard/fail.h"
#include "shard/geometry.h"

namespace shardwright {
namespace {

using Order = std::vector<std::size_t>;

Order same_order(std::size_t dims) {
  Order order(dims);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

// Scales have a factor for each block of the last two dimensions, so those two must stay last.
Change permuting(const std::function<Order(const Shape&)>& order_of) {
  const auto apply = [=](const EntryPtr& base) {
    return views::permute(base, order_of(base->shape));
  };
  const auto to_scales = [=](const EntryPtr& base) {
    const Order order = order_of(base->shape);
    if (std::ranges::min(std::span(order).last(2)) != order.size() - 2)
      fail<UsageError>("the last two dims would move");
    return apply(base);
  };
  return {apply, to_scales, true};
}

}  // namespace

// transpose: PATTERNS, or {match: PATTERNS, dims: [N, N]}. It is its own inverse.
RulePtr parse_transpose(const Setting& argument, bool /*backwards*/) {
  const bool has_keys = argument.kind == Setting::Kind::mapping;
  if (has_keys) argument.allow_keys({"match", "dims"});
  const Setting* given = argument.find("dims");
  const auto dims = given != nullptr ? Expression::list(*given) : std::vector<Expression>();
  if (given != nullptr && dims.size() != 2) given->expected("two dims");
  return on_each_tensor(has_keys ? argument.at("match") : argument, [dims](Numbers& numbers) {
    return permuting([pair = dims.empty() ? Shape{-2, -1} : numbers(dims)](const Shape& shape) {
      Order order = same_order(shape.size());
      std::swap(order[views::dimension(pair[0], shape)], order[views::dimension(pair[1], shape)]);
      return order;
    });
  });
}

// permute: {match: PATTERNS, dims: [N...]}
RulePtr parse_permute(const Setting& argument, bool backwards) {
  argument.allow_keys({"match", "dims"});
  return on_each_tensor(
      argument.at("match"),
      [backwards, dims = Expression::list(argument.at("dims"))](Numbers& numbers) {
        return permuting([backwards, given = numbers(dims)](const Shape& shape) {
          Order order;
          for (const std::int64_t dim : given) order.push_back(views::dimension(dim, shape));
          Order inverse = same_order(order.size());
          std::ranges::sort(inverse, {}, [&](std::size_t i) { return order[i]; });
          const bool is_valid = std::ranges::is_permutation(order, inverse);
          return backwards && is_valid ? inverse : order;
        });
      });
}

// reshape: {match: PATTERNS, from: [N...], to: [N...]}
RulePtr parse_reshape(const Setting& argument, bool backwards) {
  argument.allow_keys({"match", "from", "to"});
  if (backwards) needs_to_run_backwards(argument, "from");
  const Setting* from = argument.find(backwards ? "to" : "from");
  const auto before = from != nullptr ? std::optional(Expression::list(*from)) : std::nullopt;
  const auto after = Expression::list(argument.at(backwards ? "from" : "to"));
  return on_each_tensor(argument.at("match"), [=](Numbers& numbers) {
    const auto expected = before ? std::optional(numbers(*before)) : std::nullopt;
    return Change{[expected, shape = numbers(after)](const EntryPtr& base) {
      if (expected) require_shape(*base, *expected);
      return views::reshape(base, shape);
    }};
  });
}

// rotary: {match: PATTERNS, heads: N, to: halves or pairs}
//
// Rotary embeddings turn the rows of a head two at a time. One convention keeps the two next to
// each other, and the other puts them half a head apart. Going from one to the other transposes
// each head's rows, seen as a matrix with two columns.
RulePtr parse_rotary(const Setting& argument, bool backwards) {
  argument.allow_keys({"match", "heads", "to"});
  const bool to_halves = (argument.at("to").one_of({"halves", "pairs"}) == 0) != backwards;
  return on_each_tensor(argument.at("match"), [to_halves, count = Expression(argument.at("heads"))](
                                                  Numbers& numbers) {
    return Change{[to_halves, heads = numbers.positive(count)](const EntryPtr& base) {
      const std::int64_t rows = base->shape[views::dimension(0, base->shape)];
      if (rows % (2 * heads) != 0)
        fail<UsageError>("{} rows are not {} heads of an even size", rows, heads);
      const std::int64_t half = rows / heads / 2;
      const Shape split = to_halves ? Shape{heads, half, 2} : Shape{heads, 2, half};
      Order order = same_order(base->shape.size() + 2);
      std::swap(order[1], order[2]);
      const EntryPtr by_head = views::reshape(base, views::replacing(base->shape, 0, split));
      return views::reshape(views::permute(by_head, order), base->shape);
    }};
  });
}

}  // namespace shardwright
