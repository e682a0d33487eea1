#include "runtime/profile/wording.h"

#include <fmt/core.h>

#include <algorithm>

#include "runtime/profile/growth.h"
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

std::string chief_line(const Json& rank, const char* measure) {
  const Json& lines = rank.at("lines").at(measure);
  if (lines.empty()) return {};
  const Json& line = lines[0];
  std::string text =
      fmt::format("; {} of it from {}", size_at(line, "bytes"), text_at(line, "place"));
  if (!text_at(line, "through").empty()) text += " through " + text_at(line, "through");
  if (!text_at(line, "phase").empty()) text += " while " + text_at(line, "phase");
  return text;
}

std::string peak_sentence(const Json& ranks) {
  const Json& rank = rank_with_most(ranks, "peak");
  return fmt::format("Peak: {}{}{}.", size_at(rank, "peak"), on_rank(rank),
                     chief_line(rank, "peak"));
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
                       warm_up_clause(rank), chief_line(rank, "growth"));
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
  const auto first = [&](const auto& fits) {
    return std::find_if(ranks.begin(), ranks.end(), fits);
  };
  if (const auto rank =
          first([](const Json& one) { return !one.at("limit_crossed_at").is_null(); });
      rank != ranks.end()) {
    text += fmt::format(" The limit of {} was crossed{} after {:.2f} s.", size_at(*rank, "limit"),
                        on_rank(*rank), rank->at("limit_crossed_at").get<double>());
  }
  if (const auto rank = first([](const Json& one) { return one.at("ending") == "exception"; });
      rank != ranks.end())
    text += fmt::format(" An exception ended the scope{}.", on_rank(*rank));
  if (const std::int64_t all = number_at(ranks[0], "ranks"); std::ssize(ranks) < all)
    text += fmt::format(" This covers {} of {} ranks.", ranks.size(), all);
  return text;
}

}  // namespace

std::string frame_text(const Frame& frame) {
  if (frame.kind == Frame::Kind::phase) return "while " + frame.name;
  if (frame.kind == Frame::Kind::tensor) return "tensor " + frame.name;
  if (frame.kind == Frame::Kind::memory) return "[" + frame.name + "]";
  const std::string& path = frame.line > 0 || frame.binary.empty() ? frame.file : frame.binary;
  const std::string file = path.substr(path.rfind('/') + 1);
  if (frame.line > 0) return fmt::format("{} ({}:{})", frame.name, file, frame.line);
  return file.empty() ? frame.name : fmt::format("{} ({})", frame.name, file);
}

std::array<std::string, 3> verdict(const Json& ranks) {
  return {peak_sentence(ranks), growth_sentence(ranks), kernel_sentence(ranks)};
}

}  // namespace shardwright::profile
