#include <fmt/format.h>

#include <algorithm>
#include <array>

#include <nlohmann/json.hpp>

#include <shardwright/audit.h>

#include "launch/command/commands.h"
#include "launch/command/text.h"
#include "shard/fail.h"
#include "shard/geometry.h"

namespace shardwright::command {
namespace {

using Kind = Difference::Kind;

// In the order of the kinds.
constexpr std::array<std::string_view, 6> kKindNames{"only_in_first", "only_in_second", "dtype",
                                                     "shape",         "value",          "elements"};
constexpr std::array<std::string_view, 6> kHeadings{
    "Only in A", "Only in B", "Dtypes differ", "Shapes differ", "Values differ", "Elements differ"};

std::string describe(const Difference& difference) {
  const std::string both = fmt::format("{} in A, {} in B", difference.first, difference.second);
  if (difference.kind != Kind::elements) return both;
  return fmt::format("{}; most by {:g} at {}: {}", count_of(difference.count, "element"),
                     difference.largest, to_string(difference.position), both);
}

std::string section(Kind kind, const DiffReport& report) {
  constexpr std::size_t kMostLines = 10;
  std::vector<const Difference*> listed;
  std::vector<std::string> names;
  for (const Difference& difference : report.differences) {
    if (difference.kind != kind) continue;
    listed.push_back(&difference);
    names.push_back(difference.name);
  }
  const std::string_view heading = kHeadings[static_cast<std::size_t>(kind)];
  if (listed.empty() || kind == Kind::only_in_first || kind == Kind::only_in_second)
    return format_names(heading, names);
  std::stable_sort(listed.begin(), listed.end(),
                   [](const auto* a, const auto* b) { return a->largest > b->largest; });
  std::string text = fmt::format("{} ({}):\n", heading, listed.size());
  for (const Difference* difference :
       std::span(listed).first(std::min(listed.size(), kMostLines))) {
    text += fmt::format("  {}: {}\n", printable(difference->name), describe(*difference));
  }
  return listed.size() > kMostLines
             ? text + fmt::format("  and {} more; --json lists all\n", listed.size() - kMostLines)
             : text;
}

std::string diff_text(const Arguments& arguments, const DiffReport& report) {
  std::string text =
      fmt::format("A: {}\nB: {}\n", printable(arguments.source), printable(arguments.destination));
  for (std::size_t kind = 0; kind < kHeadings.size(); ++kind)
    text += section(static_cast<Kind>(kind), report);
  return text + fmt::format("{}; compared {} in {:.3f} s\n",
                            report.differences.empty()
                                ? "No differences"
                                : count_of(report.differences.size(), "difference"),
                            count_of(report.tensors, "tensor"), report.seconds);
}

std::string diff_json(const Arguments& arguments, const DiffReport& report) {
  Json differences = Json::array();
  for (const Difference& difference : report.differences) {
    Json item{{"name", difference.name},
              {"kind", kKindNames[static_cast<std::size_t>(difference.kind)]},
              {"first", difference.first},
              {"second", difference.second}};
    if (difference.kind == Kind::elements) {
      item.update({{"count", difference.count},
                   {"largest", difference.largest},
                   {"position", difference.position}});
    }
    differences.push_back(std::move(item));
  }
  return format_json({{"first", arguments.source},
                      {"second", arguments.destination},
                      {"differences", differences},
                      {"tensors", report.tensors},
                      {"bytes_read", report.bytes_read},
                      {"seconds", report.seconds}});
}

}  // namespace

Output diff(const Arguments& arguments, const Policy& policy, const Group& group) {
  const DiffReport report =
      shardwright::diff(arguments.source, arguments.destination,
                        {group, policy, arguments.atol, arguments.rtol, !arguments.no_verify,
                         arguments.memory, arguments.threads, arguments.read_mode()});
  return {
      (arguments.json ? diff_json : diff_text)(arguments, report), {}, !report.differences.empty()};
}

}  // namespace shardwright::command
