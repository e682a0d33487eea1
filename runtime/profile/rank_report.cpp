#include "runtime/profile/rank_report.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/profile/blame.h"
#include "runtime/profile/growth.h"
#include "runtime/profile/symbols.h"
#include "runtime/profile/wording.h"

namespace shardwright::profile {
namespace {

constexpr std::size_t kMostStacks = 500;
constexpr std::size_t kMostLines = 12;
constexpr std::size_t kMostLabels = 100;
// Naming a stack may mean reading a library's symbols, so the smallest go without.
constexpr double kShareToName = 0.999;

// Bytes by site.
using Weights = std::vector<double>;

double sum_of(const Weights& weights) { return std::reduce(weights.begin(), weights.end()); }

// Of those above 0.
std::vector<std::size_t> largest_first(const Weights& weights) {
  std::vector<std::size_t> order;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    if (weights[i] > 0) order.push_back(i);
  }
  std::ranges::sort(order, std::greater(), [&](std::size_t i) { return weights[i]; });
  return order;
}

// Tells of the sites by stack, by line and by label.
class Breakdown {
 public:
  explicit Breakdown(const Recording& recording)
      : recording_(recording), statement_(recording.statement) {}

  void add(const char* measure, const Weights& weights) {
    Json& of_measure = stacks[measure] = Json::array();
    std::map<std::string, std::size_t> line_by_place;
    std::vector<std::pair<Blame, std::size_t>> places;
    Weights of_lines;
    const double total = sum_of(weights);
    double named = 0;
    double drawn = 0;
    for (const std::size_t site : largest_first(weights)) {
      if (named > kShareToName * total) break;
      named += weights[site];
      const NamedStack stack = name(statement_.sites[site]);
      const Blame blamed = blame(stack, recording_.library_folders);
      const std::string key = frame_text(*blamed.place) + blamed.place->file + '\0' +
                              label_of(site, Frame::Kind::phase);
      const auto [line, is_new] = line_by_place.try_emplace(key, places.size());
      if (is_new) places.emplace_back(blamed, site);
      of_lines.resize(places.size());
      of_lines[line->second] += weights[site];
      if (of_measure.size() == kMostStacks) continue;
      drawn += weights[site];
      of_measure.push_back(Json::array({std::llround(weights[site]), numbers_of(stack)}));
    }
    if (total - drawn >= 1)
      of_measure.push_back(Json::array({std::llround(total - drawn), numbers_of({&kSmaller})}));
    Json& listed = lines[measure] = Json::array();
    for (const std::size_t line : largest_first(of_lines)) {
      if (listed.size() == kMostLines) break;
      listed.push_back(describe(places[line].first, places[line].second, of_lines[line]));
    }
  }

  Json by_label(Frame::Kind kind, const Weights& weights) const {
    std::map<std::string, double> totals;
    for (std::size_t site = 0; site < weights.size(); ++site)
      if (weights[site] > 0) totals[label_of(site, kind)] += weights[site];
    totals.erase("");
    std::vector<std::string> names;
    Weights bytes;
    for (const auto& [name, total] : totals) {
      names.push_back(name);
      bytes.push_back(total);
    }
    Json listed = Json::array();
    for (const std::size_t i : largest_first(bytes)) {
      if (listed.size() == kMostLabels) break;
      listed.push_back({{"name", names[i]}, {"bytes", std::llround(bytes[i])}});
    }
    return listed;
  }

  Json frames = Json::array();
  Json stacks;
  Json lines;

 private:
  static inline const Frame kSmaller{Frame::Kind::memory, "smaller stacks"};
  static inline const Frame kUnknown{Frame::Kind::memory, "no stack"};

  NamedStack name(const Site& site) {
    NamedStack stack;
    for (const FrameId id : statement_.stacks.frames_of(site.stack)) {
      if (id < 0) {
        stack.push_back(&statement_.stacks.frames()[~id]);
        continue;
      }
      for (const Frame& frame : symbols_.frames_at(id)) {
        // A stripped library would give a tower of them.
        if (frame.name != "?" || stack.empty() || *stack.back() != frame) stack.push_back(&frame);
      }
    }
    return stack.empty() ? NamedStack{&kUnknown} : stack;
  }

  Json numbers_of(const NamedStack& stack) {
    constexpr std::array kKinds{"native", "script", "label", "label", "label"};
    Json numbers = Json::array();
    for (const Frame* frame : stack) {
      const auto [found, is_new] = frame_numbers_.try_emplace(frame, frames.size());
      if (is_new)
        frames.push_back(Json::array({frame_text(*frame), kKinds[static_cast<int>(frame->kind)]}));
      numbers.push_back(found->second);
    }
    return numbers;
  }

  std::string label_of(std::size_t site, Frame::Kind kind) const {
    const StackTable& table = statement_.stacks;
    for (const FrameId id : table.frames_of(statement_.sites[site].stack)) {
      if (id < 0 && table.frames()[~id].kind == kind) return table.frames()[~id].name;
    }
    return {};
  }

  Json describe(Blame blamed, std::size_t largest_site, double bytes) const {
    const Frame& place = *blamed.place;
    Json line;
    line["bytes"] = std::llround(bytes);
    line["place"] = frame_text(place);
    line["file"] = place.file;
    line["line"] = place.line;
    line["code"] = source_line(place);
    line["through"] = blamed.through != nullptr ? frame_text(*blamed.through) : "";
    line["phase"] = label_of(largest_site, Frame::Kind::phase);
    line["memory"] = label_of(largest_site, Frame::Kind::memory);
    return line;
  }

  const Recording& recording_;
  const Statement& statement_;
  Symbols symbols_;
  std::unordered_map<const Frame*, std::size_t> frame_numbers_;
};

MemoryUse use_in(const Recording& recording, const Growth& growth) {
  const Statement& statement = recording.statement;
  MemoryUse use{.peak = statement.peak,
                .peak_allocated = statement.peak_allocated,
                .peak_device = statement.peak_device,
                .growth_per_step = static_cast<std::int64_t>(std::ceil(sum_of(growth.per_step))),
                .steps = statement.steps};
  for (const Sample& sample : recording.samples) {
    use.peak_resident = std::max(use.peak_resident, sample.process.resident);
    use.peak_file_mapped = std::max(use.peak_file_mapped, sample.process.file_mapped);
    use.peak_children = std::max(use.peak_children, sample.children);
  }
  return use;
}

double to_microseconds(double seconds) { return std::round(seconds * 1e6) / 1e6; }

Json timeline_of(const std::vector<Sample>& samples) {
  Json columns;
  for (const Sample& sample : samples) {
    columns["seconds"].push_back(to_microseconds(sample.seconds));
    for (const auto& [name, bytes] : {std::pair{"touched", sample.highs.host.touched},
                                      {"allocated", sample.highs.host.allocated},
                                      {"device", sample.highs.device},
                                      {"resident", sample.process.resident},
                                      {"file_mapped", sample.process.file_mapped},
                                      {"children", sample.children}})
      columns[name].push_back(bytes);
  }
  return columns;
}

Json step_ends_of(const std::vector<StepEnd>& ends) {
  Json items = Json::array();
  for (const StepEnd& end : ends) {
    Json& item = items.emplace_back();
    item["step"] = end.step;
    item["seconds"] = to_microseconds(end.seconds);
    item["allocated"] = end.allocated;
    if (!end.torch_cuda) continue;
    item["torch_cuda_allocated"] = end.torch_cuda->allocated;
    item["torch_cuda_reserved"] = end.torch_cuda->reserved;
  }
  return items;
}

}  // namespace

RankReport rank_report(const Recording& recording) {
  constexpr std::array kEndings{"finished", "exception", "limit"};
  const Growth growth = find_growth(recording.statement);
  const MemoryUse use = use_in(recording, growth);
  Weights peak;
  Weights device;
  Weights untouched;
  for (const Site& site : recording.statement.sites) {
    (site.is_device ? device : peak).push_back(static_cast<double>(site.at_peak.touched));
    (site.is_device ? peak : device).push_back(0);
    untouched.push_back(site.untouched >= Account::kLarge ? static_cast<double>(site.untouched)
                                                          : 0);
  }
  const Weights warm_up = growth.warm_up_steps > 0 ? growth.warm_up : Weights();
  Breakdown breakdown(recording);
  breakdown.add("peak", peak);
  breakdown.add("growth", growth.per_step);
  breakdown.add("warm_up", warm_up);
  breakdown.add("untouched", untouched);
  breakdown.add("device", device);

  Json json;
  for (const auto& [name, number] : std::initializer_list<std::pair<const char*, std::int64_t>>{
           {"rank", recording.seat.rank},
           {"ranks", recording.seat.ranks},
           {"limit", recording.limit},
           {"resident_before", recording.before.resident},
           {"peak", use.peak},
           {"peak_allocated", use.peak_allocated},
           {"peak_resident", use.peak_resident},
           {"peak_file_mapped", use.peak_file_mapped},
           {"peak_children", use.peak_children},
           {"peak_device", use.peak_device},
           {"growth_per_step", use.growth_per_step},
           {"steps", use.steps},
           {"warm_up", std::llround(sum_of(warm_up))},
           {"warm_up_steps", growth.warm_up_steps}})
    json[name] = number;
  json["seconds"] = to_microseconds(recording.samples.back().seconds);
  json["ending"] = kEndings[static_cast<int>(recording.ending)];
  json["limit_crossed_at"] =
      recording.limit_crossed_at ? Json(*recording.limit_crossed_at) : Json();
  json["lines"] = std::move(breakdown.lines);
  json["peak_by_phase"] = breakdown.by_label(Frame::Kind::phase, peak);
  json["peak_by_tensor"] = breakdown.by_label(Frame::Kind::tensor, peak);
  json["step_ends"] = step_ends_of(recording.step_ends);
  json["detail"]["timeline"] = timeline_of(recording.samples);
  json["detail"]["frames"] = std::move(breakdown.frames);
  json["detail"]["stacks"] = std::move(breakdown.stacks);
  return {use, std::move(json)};
}

}  // namespace shardwright::profile
