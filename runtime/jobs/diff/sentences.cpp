#include "runtime/jobs/diff/diff.h"
#include "shard/fail.h"
#include "shard/geometry.h"

namespace shardwright {
namespace {

std::string sentence_for_checkpoints(const Difference& difference) {
  using enum Difference::Kind;
  std::string text =
      fmt::format("{} in the first, {} in the second", difference.first, difference.second);
  if (difference.kind == only_in_first) text = "only in the first";
  if (difference.kind == only_in_second) text = "only in the second";
  if (difference.kind == elements) {
    text = fmt::format("elements that differ: {}; most by {:g} at {}: {}", difference.count,
                       difference.largest, to_string(difference.position), text);
  }
  return quote(difference.name) + ": " + text;
}

std::string sentence_for_states(const Difference& difference, std::string_view first,
                                std::string_view second) {
  using enum Difference::Kind;
  const std::string name = quote(difference.name);
  if (difference.kind == elements) {
    return fmt::format("{} has different values: {} of its elements, most by {:g} at {}", name,
                       difference.count, difference.largest, to_string(difference.position));
  }
  if (difference.kind == replicas) return name + " differs between its replicas";
  if (difference.kind == only_in_first || difference.kind == only_in_second)
    return fmt::format("{} is only in {}", name, difference.kind == only_in_first ? first : second);
  return fmt::format("{} is {} in {}, but {} in {}", name, difference.first, first,
                     difference.second, second);
}

}  // namespace

std::vector<DescribedDifference> describe_differences(const DiffSide& first, const DiffSide& second,
                                                      const DiffOptions& options) try {
  const auto title = [&](const DiffSide& side, std::string_view among_states) -> std::string_view {
    return first.state && second.state ? among_states : side.state ? "the state" : "the checkpoint";
  };
  std::vector<DescribedDifference> described;
  for (const Difference& difference : diff_sides(first, second, options).differences) {
    described.push_back(
        {difference.name, first.state || second.state
                              ? sentence_for_states(difference, title(first, "the first state"),
                                                    title(second, "the second state"))
                              : sentence_for_checkpoints(difference)});
  }
  return described;
} catch (const MismatchError& error) {
  if (!first.state && !second.state) throw;
  return {{"", error.what()}};
}

}  // namespace shardwright
