// Rules that change the size of one dimension: slice, pad and trim.
#include "runtime/names/rules/each_tensor.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

using MaybeExpression = std::optional<Expression>;

// Keeps a range of one dimension. `range` gives its start and stop in elements, from the size of
// the dimension. For block scales these are then divided by the side of a block.
Change cutting(
    std::int64_t dim,
    const std::function<std::pair<std::int64_t, std::int64_t>(std::int64_t size)>& range) {
  const auto in_units = [=](std::int64_t block) {
    return [=](const EntryPtr& base) {
      const std::size_t d = views::dimension(dim, base->shape);
      const std::int64_t unit = d + 2 >= base->shape.size() ? block : 1;
      const auto [start, stop] = range(base->shape[d] * unit);
      if (start % unit != 0) fail<UsageError>("index {} is inside a block", start);
      return views::narrow(base, d, start / unit, (stop - start) / unit);
    };
  };
  return {in_units(1), in_units(kScaleBlock)};
}

// `pad` and `trim` are each other's inverse, and take the same keys in opposite senses. `pads` says
// which of the two is to be done. `true_size` and `padded_size` are the keys that hold those sizes,
// and `multiple_of` may stand for the second.
RulePtr parse_padding(const Setting& argument, bool pads, const char* true_size,
                      const char* padded_size, bool backwards) {
  argument.allow_keys({"match", "dim", "from", "to", "multiple_of", "with"});
  const MaybeExpression dim = Expression::find(argument, "dim");
  const MaybeExpression real = Expression::find(argument, true_size);
  const MaybeExpression padded = Expression::find(argument, padded_size);
  const MaybeExpression multiple = Expression::find(argument, "multiple_of");
  if (padded && multiple)
    argument.reject(fmt::format("give either `{}` or `multiple_of`", padded_size));
  if (pads ? !padded && !multiple : !real) {
    if (backwards) needs_to_run_backwards(argument, "from");
    argument.at("to");  // Throws, since the key is missing.
  }
  const Setting* with = argument.find("with");
  const bool repeats = with != nullptr && with->one_of({"zeros", "last"}) == 1;
  if (!pads) {
    return on_each_tensor(argument.at("match"), [=](Numbers& numbers) {
      return cutting(numbers(dim, 0),
                     [size = numbers(*real)](std::int64_t) { return std::pair(0, size); });
    });
  }
  return on_each_tensor(argument.at("match"), [=](Numbers& numbers) {
    return Change{[repeats, along = numbers(dim, 0), expected = numbers(real, -1),
                   fixed = numbers(padded, -1),
                   unit = multiple ? numbers.positive(*multiple) : 0](const EntryPtr& base) {
      const std::size_t d = views::dimension(along, base->shape);
      const std::int64_t size = base->shape[d];
      if (expected >= 0 && size != expected)
        fail<UsageError>("dim {} has the size {}, not {}", d, size, expected);
      const std::int64_t extra = unit > 0 ? (unit - size % unit) % unit : fixed - size;
      if (extra < 0) fail<UsageError>("dim {} has the size {}, which is above {}", d, size, fixed);
      if (extra == 0) return base;
      const EntryPtr one = repeats
                               ? views::narrow(base, d, size - 1, 1)
                               : views::zeros(base->dtype, views::replacing(base->shape, d, {1}));
      return views::concat({base, views::expand(one, d, extra)}, d);
    }};
  });
}

}  // namespace

// slice: {match: PATTERNS, dim: N, start: N, stop: N}
RulePtr parse_slice(const Setting& argument, bool /*backwards*/) {
  argument.allow_keys({"match", "dim", "start", "stop"});
  const MaybeExpression dim = Expression::find(argument, "dim");
  const MaybeExpression start = Expression::find(argument, "start");
  const MaybeExpression stop = Expression::find(argument, "stop");
  if (!start && !stop) argument.reject("\"slice\" needs `start`, `stop` or both");
  return on_each_tensor(argument.at("match"), [=](Numbers& numbers) {
    return cutting(numbers(dim, 0), [first = numbers(start, 0), last = numbers(stop, 0),
                                     has_stop = stop.has_value()](std::int64_t size) {
      return std::pair(first < 0 ? first + size : first,
                       last < 0 || !has_stop ? last + size : last);
    });
  });
}

// pad: {match: PATTERNS, dim: N, from: N, to: N or multiple_of: N, with: zeros or last}
RulePtr parse_pad(const Setting& argument, bool backwards) {
  return parse_padding(argument, !backwards, "from", "to", backwards);
}

// trim: {match: PATTERNS, dim: N, to: N}, and for the way back the other keys of `pad`
RulePtr parse_trim(const Setting& argument, bool backwards) {
  return parse_padding(argument, backwards, "to", "from", backwards);
}

}  // namespace shardwright
