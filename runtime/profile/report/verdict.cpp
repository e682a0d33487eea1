#include <fmt/format.h>

#include <algorithm>

#include "runtime/profile/report/growth.h"
#include "runtime/profile/report/report.h"
#include "shard/show.h"

namespace shardwright::profile {
namespace {

const Json& rank_with_most(const Json& ranks, const char* field) {
  return *std::max_element(ranks.begin(), ranks.end(), [&](const Json& a, const Json& b) {
    return number_at(a, field) < number_at(b, field);
  });
}

std::string size_at(const Json& object, const char* field) {
  return format_bytes(number_at(object, field));
}

std::string on_rank(const Json& rank) {
  return number_at(rank, "ranks") > 1 ? fmt::format(" on rank {}", number_at(rank, "rank")) : "";
}

std::string largest_line_clause(const Json& rank, const char* measure) {
  const Json& lines = rank.at("lines").at(measure);
  if (lines.empty()) return {};
  std::string text = fmt::format("; {} of it", size_at(lines[0], "bytes"));
  for (const auto& [field, word] :
       {std::pair{"place", "from"}, {"through", "through"}, {"phase", "while"}}) {
    if (const std::string value = lines[0].at(field); !value.empty())
      text += fmt::format(" {} {}", word, value);
  }
  return text;
}

std::string peak_sentence(const Json& ranks) {
  const Json& rank = rank_with_most(ranks, "peak");
  return fmt::format("Peak: {}{}{}.", size_at(rank, "peak"), on_rank(rank),
                     largest_line_clause(rank, "peak"));
}

std::string warm_up_clause(const Json& rank) {
  const std::int64_t steps = number_at(rank, "warm_up_steps");
  if (steps == 0) return {};
  return fmt::format(", after a warm-up of {} in {} step{}", size_at(rank, "warm_up"), steps,
                     steps == 1 ? "" : "s");
}

std::string growth_sentence(const Json& ranks) {
  if (const Json& rank = rank_with_most(ranks, "growth_per_step");
      number_at(rank, "growth_per_step") > 0) {
    return fmt::format("Growth: {} a step{}{}{}.", size_at(rank, "growth_per_step"), on_rank(rank),
                       warm_up_clause(rank), largest_line_clause(rank, "growth"));
  }
  const Json& rank = rank_with_most(ranks, "steps");
  const std::int64_t steps = number_at(rank, "steps");
  if (steps < kLeastSteps)
    return fmt::format("Growth: not judged, which takes {} steps; there were {}.", kLeastSteps,
                       steps);
  return fmt::format("Growth: none in {} steps{}.", steps, warm_up_clause(rank));
}

std::string kernel_sentence(const Json& ranks) {
  const auto most = [&](const char* field) { return size_at(rank_with_most(ranks, field), field); };
  std::string text =
      fmt::format("At most {} allocated, {} resident, {} file-mapped", most("peak_allocated"),
                  most("peak_resident"), most("peak_file_mapped"));
  for (const auto& [field, where] :
       {std::pair{"peak_children", "in child processes"}, {"peak_device", "on GPUs"}}) {
    if (number_at(rank_with_most(ranks, field), field) > 0)
      text += fmt::format(", {} {}", most(field), where);
  }
  text += '.';
  const auto over = std::find_if(ranks.begin(), ranks.end(), [](const Json& rank) {
    return !rank.at("limit_crossed_at").is_null();
  });
  if (over != ranks.end()) {
    text += fmt::format(" The limit of {} was crossed{} after {:.2f} s.", size_at(*over, "limit"),
                        on_rank(*over), over->at("limit_crossed_at").get<double>());
  }
  const auto failed = std::find_if(ranks.begin(), ranks.end(), [](const Json& rank) {
    return rank.at("ending") == "exception";
  });
  if (failed != ranks.end())
    text += fmt::format(" An exception ended the scope{}.", on_rank(*failed));
  if (const std::int64_t all = number_at(ranks[0], "ranks"); std::ssize(ranks) < all)
    text += fmt::format(" This covers {} of {} ranks.", ranks.size(), all);
  return text;
}

}  // namespace

std::array<std::string, 3> verdict(const Json& ranks) {
  return {peak_sentence(ranks), growth_sentence(ranks), kernel_sentence(ranks)};
}

}  // namespace shardwright::profile
