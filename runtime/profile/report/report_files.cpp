#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "runtime/profile/report/flame_graph.h"
#include "runtime/profile/report/report.h"
#include "shard/fail.h"
#include "shard/show.h"

namespace shardwright::profile {
namespace {

// page/page.html, with its style and script in place.
constexpr std::string_view kPage =
#include "profile_page.inc"
    ;

std::string escape(std::string_view text, char special, std::string_view with) {
  std::string escaped;
  for (const char& letter : text)
    escaped += letter == special ? with : std::string_view(&letter, 1);
  return escaped;
}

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

std::string_view frame_name(const Json& detail, std::size_t number) {
  return detail.at("frames").at(number).at(0).get_ref<const std::string&>();
}

// With `under_rank`, each stack starts with the frame that names its rank.
void append_stacks(const Json& detail, const std::string& measure, bool under_rank,
                   std::vector<WeighedStack>& stacks) {
  for (const Json& item : detail.at("stacks").at(measure)) {
    WeighedStack& stack = stacks.emplace_back(WeighedStack{.bytes = item.at(0)});
    if (under_rank) stack.frames.push_back(frame_name(detail, 1));
    for (const Json& number : item.at(1)) stack.frames.push_back(frame_name(detail, number));
  }
}

std::vector<WeighedStack> stacks_of_all(const Json& ranks, const char* measure) {
  std::vector<WeighedStack> stacks;
  for (const Json& rank : ranks) {
    if (rank.contains("detail"))
      append_stacks(rank.at("detail"), measure, number_at(rank, "ranks") > 1, stacks);
  }
  return stacks;
}

std::vector<WeighedStack> allocator_first(std::vector<WeighedStack> stacks) {
  for (WeighedStack& stack : stacks) std::ranges::reverse(stack.frames);
  return stacks;
}

// A line for each stack, as flamegraph.pl and speedscope read them.
std::string folded(const std::vector<WeighedStack>& stacks) {
  std::string text;
  for (const auto& [frames, bytes] : stacks) {
    for (const std::string_view frame : frames)
      text += escape(printable(frame), ';', "\\x3b") + ';';
    text.back() = ' ';
    text += fmt::format("{}\n", bytes);
  }
  return text;
}

// An SVG file without scripts. Each box is an <svg> of its own, which clips the box's text.
std::string svg_file(std::string_view title, const std::vector<WeighedStack>& stacks) {
  constexpr int kWidth = 1200;
  constexpr int kRowHeight = 18;
  const std::vector<FlameBox> boxes = flame_graph(stacks);
  const double scale = kWidth / std::max(static_cast<double>(boxes.front().bytes), 1.0);
  std::string drawn;
  int rows = 0;
  for (const auto& [name, row, left, bytes] : boxes) {
    const double width = static_cast<double>(bytes) * scale;
    if (row > 0 && width < 0.5) continue;
    std::string text =
        row == 0 ? fmt::format("{}: {}", title, format_bytes(bytes)) : printable(name);
    text = escape(escape(escape(text, '&', "&amp;"), '<', "&lt;"), '>', "&gt;");
    drawn += fmt::format(
        R"svg(<svg x="{:.1f}" y="{}" width="{:.1f}" height="{}"><title>{}: {}</title>)svg"
        R"svg(<rect width="100%" height="100%" fill="hsl({},85%,72%)" stroke="white"/>)svg"
        R"svg(<text x="3" y="13">{}</text></svg>)svg",
        static_cast<double>(left) * scale, row * kRowHeight, row == 0 ? kWidth : width, kRowHeight,
        text, format_bytes(bytes), 12 + std::hash<std::string_view>()(name) % 36,
        row == 0 || width > 20 ? text : "");
    rows = std::max(rows, row + 1);
  }
  return fmt::format(
      R"(<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {0} {1}" width="{0}" height="{1}">)"
      R"(<g font-family="monospace" font-size="12">{2}</g></svg>)",
      kWidth, rows * kRowHeight, drawn);
}

// The page gets flame graphs in place of stacks: for each measure, one from the outermost caller
// and one from the allocator, each a list of [row, left, bytes, frame number].
void lay_out_for_page(Json& detail) {
  std::map<std::string_view, std::size_t> numbers;
  for (std::size_t i = 0; i < detail.at("frames").size(); ++i) numbers[frame_name(detail, i)] = i;
  for (const auto& measure : detail.at("stacks").items()) {
    std::vector<WeighedStack> stacks;
    append_stacks(detail, measure.key(), false, stacks);
    for (const auto& graph : {flame_graph(stacks), flame_graph(allocator_first(stacks))}) {
      Json& boxes = detail["graphs"][measure.key()].emplace_back();
      for (const auto& [name, row, left, bytes] : graph)
        boxes.push_back({row, left, bytes, numbers.at(name)});
    }
  }
  detail.erase("stacks");
}

}  // namespace

void write_report_files(Json ranks,
                        const std::function<void(const char* name, std::string_view text)>& write) {
  keep_detail_of_worst(ranks);
  const std::vector<WeighedStack> peak = stacks_of_all(ranks, "peak");
  write("peak-memory.folded", folded(peak));
  write("growth.folded", folded(stacks_of_all(ranks, "growth")));
  write("peak-memory.svg", svg_file("Peak memory, by caller", peak));
  write("peak-memory-reversed.svg", svg_file("Peak memory, by allocator", allocator_first(peak)));

  for (Json& rank : ranks) {
    if (rank.contains("detail")) lay_out_for_page(rank["detail"]);
  }
  Json report{{"verdict", verdict(ranks)}};
  report["ranks"] = std::move(ranks);
  // With `<` escaped, no name can close the element that holds the report.
  constexpr std::string_view kMark = "/*REPORT*/";
  write("index.html", std::string(kPage).replace(kPage.find(kMark), kMark.size(),
                                                 escape(json_text(report), '<', "\\u003c")));
  for (Json& rank : report["ranks"]) rank.erase("detail");
  write("summary.json", json_text(report, 2));
}

}  // namespace shardwright::profile
