#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/profile/report/blame.h"
#include "runtime/profile/report/flame_graph.h"
#include "runtime/profile/report/growth.h"
#include "runtime/profile/report/report.h"
#include "runtime/profile/report/symbols.h"

namespace shardwright {
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(MemoryUse, peak, peak_allocated, peak_resident, peak_file_mapped,
                                   peak_children, peak_device, growth_per_step, steps)
}  // namespace shardwright

namespace shardwright::profile {
namespace {

constexpr std::size_t kMostStacks = 500;
constexpr std::size_t kMostLines = 12;
constexpr std::size_t kMostLabels = 100;
// Naming a stack may mean reading a library's symbols, so the smallest go without.
constexpr double kShareToName = 0.999;

// One measure, such as the peak or the growth: the bytes of each site, by the site's index.
using Weights = std::vector<double>;

double sum_of(const Weights& weights) { return std::reduce(weights.begin(), weights.end()); }

// Some bytes, and the largest of the sites that they belong to.
struct Share {
  double bytes = 0;
  std::size_t site = 0;
};

std::vector<Share> largest_first(std::vector<Share> shares, std::size_t most) {
  std::erase_if(shares, [](Share share) { return share.bytes <= 0; });
  std::ranges::stable_sort(shares, std::greater(), &Share::bytes);
  shares.resize(std::min(shares.size(), most));
  return shares;
}

// Sums the sites, which come largest first, by the key that each has. An empty key is left out.
template <class KeyOf>
std::vector<Share> sum_by(const std::vector<Share>& sites, std::size_t most, const KeyOf& key_of) {
  std::map<std::string, Share> by_key;
  for (const auto [bytes, site] : sites)
    by_key.try_emplace(key_of(site), Share{0, site}).first->second.bytes += bytes;
  by_key.erase("");
  std::vector<Share> sums;
  for (const auto& [key, sum] : by_key) sums.push_back(sum);
  return largest_first(std::move(sums), most);
}

std::vector<Share> sites_of(const Weights& weights) {
  std::vector<Share> sites;
  for (const double bytes : weights) sites.push_back({bytes, sites.size()});
  return largest_first(std::move(sites), weights.size());
}

// "train (loop.py:31)"
std::string frame_text(const StackFrame& frame) {
  if (frame.kind == StackFrame::Kind::phase) return "while " + frame.name;
  if (frame.kind == StackFrame::Kind::tensor) return "tensor " + frame.name;
  if (frame.kind == StackFrame::Kind::memory) return "[" + frame.name + "]";
  const std::string& path = frame.line > 0 || frame.binary.empty() ? frame.file : frame.binary;
  const std::string file = path.substr(path.rfind('/') + 1);
  if (frame.line > 0) return fmt::format("{} ({}:{})", frame.name, file, frame.line);
  return file.empty() ? frame.name : fmt::format("{} ({})", frame.name, file);
}

// Breaks measures down by stack, by line and by label, and writes that into a rank's report.
class Breakdown {
 public:
  Breakdown(const Recording& recording, Json& report)
      : recording_(recording), totals_(recording.totals), report_(report) {
    report_["detail"]["frames"] =
        Json::array({Json::array({kAllStacks, "label"}),
                     Json::array({fmt::format("rank {}", number_at(report, "rank")), "label"})});
  }

  void add_stacks_and_lines(const char* measure, const Weights& weights) {
    const double total = sum_of(weights);
    std::vector<Share> named;
    double named_bytes = 0;
    double undrawn = total;
    Json stacks = Json::array();
    for (const Share share : sites_of(weights)) {
      if (named_bytes > kShareToName * total) break;
      named_bytes += named.emplace_back(share).bytes;
      if (stacks.size() == kMostStacks) continue;
      undrawn -= share.bytes;
      stacks.push_back(stack_item(share.bytes, stack_of(share.site)));
    }
    if (undrawn >= 1) stacks.push_back(stack_item(undrawn, {&kSmaller}));
    report_["detail"]["stacks"][measure] = std::move(stacks);

    const auto line_and_phase = [&](std::size_t site) {
      const StackFrame& place = *blame_of(site).place;
      return frame_text(place) + place.file + '\0' + label_of(site, StackFrame::Kind::phase);
    };
    Json& lines = report_["lines"][measure] = Json::array();
    for (const Share line : sum_by(named, kMostLines, line_and_phase))
      lines.push_back(line_item(line));
  }

  void add_labels(const char* field, StackFrame::Kind kind, const Weights& weights) {
    const auto label = [&](std::size_t site) { return label_of(site, kind); };
    Json& labels = report_[field] = Json::array();
    for (const auto [bytes, site] : sum_by(sites_of(weights), kMostLabels, label))
      labels.push_back({{"name", label(site)}, {"bytes", std::llround(bytes)}});
  }

 private:
  static inline const StackFrame kSmaller{StackFrame::Kind::memory, "smaller stacks"};
  static inline const StackFrame kUnknown{StackFrame::Kind::memory, "no stack"};

  NamedStack stack_of(std::size_t site) {
    NamedStack stack;
    for (const FrameId id : totals_.stacks.frames_of(totals_.sites[site].stack)) {
      if (id < 0) {
        stack.push_back(&totals_.stacks.frames()[~id]);
        continue;
      }
      for (const StackFrame& frame : symbols_.frames_at(id)) {
        // A stripped library would give a tower of equal frames without a name.
        if (frame.name != "?" || stack.empty() || *stack.back() != frame) stack.push_back(&frame);
      }
    }
    return stack.empty() ? NamedStack{&kUnknown} : stack;
  }

  Blame blame_of(std::size_t site) {
    return blame(stack_of(site), recording_.options.library_folders);
  }

  std::string label_of(std::size_t site, StackFrame::Kind kind) const {
    const StackTable& table = totals_.stacks;
    for (const FrameId id : table.frames_of(totals_.sites[site].stack)) {
      if (id < 0 && table.frames()[~id].kind == kind) return table.frames()[~id].name;
    }
    return {};
  }

  Json stack_item(double bytes, const NamedStack& stack) {
    constexpr std::array kKinds{"native", "script", "label", "label", "label"};
    Json& frames = report_["detail"]["frames"];
    std::vector<std::size_t> numbers;
    for (const StackFrame* frame : stack) {
      const auto [found, is_new] = frame_numbers_.try_emplace(frame, frames.size());
      if (is_new)
        frames.push_back(Json::array({frame_text(*frame), kKinds[static_cast<int>(frame->kind)]}));
      numbers.push_back(found->second);
    }
    return Json::array({std::llround(bytes), numbers});
  }

  Json line_item(Share line) {
    const auto [place, through] = blame_of(line.site);
    return {{"bytes", std::llround(line.bytes)},
            {"place", frame_text(*place)},
            {"file", place->file},
            {"line", place->line},
            {"code", source_line(*place)},
            {"through", through != nullptr ? frame_text(*through) : ""},
            {"phase", label_of(line.site, StackFrame::Kind::phase)},
            {"memory", label_of(line.site, StackFrame::Kind::memory)}};
  }

  const Recording& recording_;
  const SiteTotals& totals_;
  Json& report_;
  Symbols symbols_;
  std::unordered_map<const StackFrame*, std::size_t> frame_numbers_;
};

double to_microseconds(double seconds) { return std::round(seconds * 1e6) / 1e6; }

void add_history(const Recording& recording, Json& report) {
  Json& columns = report["detail"]["timeline"];
  for (const Sample& sample : recording.timeline.samples()) {
    columns["seconds"].push_back(to_microseconds(sample.seconds));
    for (const auto& [name, level] : kSampleLevels) columns[name].push_back(sample.*level);
  }
  Json& ends = report["step_ends"] = Json::array();
  for (const auto& [step, seconds, allocated, cuda] : recording.totals.step_ends) {
    ends.push_back(
        {{"step", step}, {"seconds", to_microseconds(seconds)}, {"allocated", allocated}});
    if (!cuda) continue;
    ends.back()["torch_cuda_allocated"] = cuda->allocated;
    ends.back()["torch_cuda_reserved"] = cuda->reserved;
  }
}

}  // namespace

RankReport rank_report(const Recording& recording, JobRank place, Ending ending) {
  constexpr std::array kEndings{"finished", "exception", "limit"};
  const SiteTotals& totals = recording.totals;
  const Growth growth = find_growth(totals);
  const Weights warm_up = growth.warm_up_steps > 0 ? growth.warm_up : Weights();
  Sample highest;
  for (const Sample& sample : recording.timeline.samples()) highest.extend(sample);
  const MemoryUse use{
      .peak = totals.peak.touched,
      .peak_allocated = totals.peak.allocated,
      .peak_resident = highest.resident,
      .peak_file_mapped = highest.file_mapped,
      .peak_children = highest.children,
      .peak_device = totals.peak_device,
      .growth_per_step = static_cast<std::int64_t>(std::ceil(sum_of(growth.per_step))),
      .steps = totals.steps};
  Json report = use;
  report.update({{"rank", place.rank},
                 {"ranks", place.ranks},
                 {"seconds", to_microseconds(highest.seconds)},
                 {"ending", kEndings[static_cast<int>(ending)]},
                 {"limit", recording.options.limit},
                 {"limit_crossed_at", nullptr},
                 {"resident_before", recording.before.resident},
                 {"warm_up", std::llround(sum_of(warm_up))},
                 {"warm_up_steps", growth.warm_up_steps}});
  if (recording.limit_crossed_at) report["limit_crossed_at"] = *recording.limit_crossed_at;
  add_history(recording, report);

  Weights peak;
  Weights device;
  Weights untouched;
  for (const Site& site : totals.sites) {
    peak.push_back(site.is_device ? 0 : site.at_peak.touched);
    device.push_back(site.is_device ? site.at_peak.touched : 0);
    untouched.push_back(site.untouched >= Tracker::kLarge ? site.untouched : 0);
  }
  Breakdown breakdown(recording, report);
  breakdown.add_stacks_and_lines("peak", peak);
  breakdown.add_stacks_and_lines("growth", growth.per_step);
  breakdown.add_stacks_and_lines("warm_up", warm_up);
  breakdown.add_stacks_and_lines("untouched", untouched);
  breakdown.add_stacks_and_lines("device", device);
  breakdown.add_labels("peak_by_phase", StackFrame::Kind::phase, peak);
  breakdown.add_labels("peak_by_tensor", StackFrame::Kind::tensor, peak);
  return {use, std::move(report)};
}

}  // namespace shardwright::profile
