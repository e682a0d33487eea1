#include "runtime/profile/report_files.h"

#include <fmt/core.h>

#include <algorithm>
#include <deque>

#include "runtime/profile/flame_graph.h"
#include "runtime/profile/wording.h"

namespace shardwright::profile {
namespace {

#include "profile_page.inc"

// Keeps the graphs of the ranks with the highest peaks and the most growth, so that the page of a
// large job still opens.
void keep_detail_of_worst(Json& ranks) {
  constexpr std::size_t kWorst = 16;
  if (ranks.size() <= 2 * kWorst) return;
  std::vector<bool> is_kept(ranks.size());
  for (const char* field : {"peak", "growth_per_step"}) {
    std::multimap<std::int64_t, std::size_t, std::greater<>> order;
    for (std::size_t i = 0; i < ranks.size(); ++i) order.emplace(number_at(ranks[i], field), i);
    std::for_each_n(order.begin(), kWorst, [&](const auto& item) { is_kept[item.second] = true; });
  }
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    if (is_kept[i]) continue;
    ranks[i].erase("detail");
    ranks[i].erase("step_ends");
  }
}

// Where there are several ranks, each is a root. `roots` owns their names.
std::vector<WeighedStack> stacks_of(const Json& ranks, const char* measure,
                                    std::deque<std::string>& roots) {
  std::vector<WeighedStack> stacks;
  for (const Json& rank : ranks) {
    if (!rank.contains("detail")) continue;
    const Json& frames = rank.at("detail").at("frames");
    roots.push_back(fmt::format("rank {}", number_at(rank, "rank")));
    for (const Json& item : rank.at("detail").at("stacks").at(measure)) {
      WeighedStack& stack = stacks.emplace_back();
      stack.bytes = item.at(0).get<std::int64_t>();
      if (number_at(rank, "ranks") > 1) stack.frames.emplace_back(roots.back());
      for (const Json& frame : item.at(1)) {
        stack.frames.emplace_back(
            frames.at(frame.get<std::size_t>()).at(0).get_ref<const std::string&>());
      }
    }
  }
  return stacks;
}

std::string page_of(const Json& report) {
  std::string page(kPageBeforeReport);
  for (const char letter : json_text(report)) {
    // So that no name can close the element that holds the report.
    if (letter == '<') {
      page += "\\u003c";
    } else {
      page += letter;
    }
  }
  return page += kPageAfterReport;
}

}  // namespace

std::string json_text(const Json& json, int indent) {
  return json.dump(indent, ' ', true, Json::error_handler_t::replace) + "\n";
}

std::vector<ReportFile> report_files(Json ranks) {
  keep_detail_of_worst(ranks);
  std::deque<std::string> roots;
  std::vector<WeighedStack> peak = stacks_of(ranks, "peak", roots);
  std::vector<ReportFile> files{{"peak-memory.folded", folded(peak)},
                                {"growth.folded", folded(stacks_of(ranks, "growth", roots))},
                                {"peak-memory.svg", flame_graph(peak, "Peak memory, by caller")}};
  for (WeighedStack& stack : peak) std::ranges::reverse(stack.frames);
  files.push_back({"peak-memory-reversed.svg", flame_graph(peak, "Peak memory, by allocator")});

  Json report;
  report["verdict"] = verdict(ranks);
  report["ranks"] = std::move(ranks);
  files.push_back({"index.html", page_of(report)});
  for (Json& rank : report["ranks"]) rank.erase("detail");
  files.push_back({"summary.json", json_text(report, 2)});
  return files;
}

}  // namespace shardwright::profile
