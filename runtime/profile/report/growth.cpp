#include "runtime/profile/report/growth.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/profile/record/object_sampler.h"

namespace shardwright::profile {
namespace {

// The least that counts as growth, over half of the steps. Caches and free lists drift by less.
constexpr double kLeastRise = 128 << 10;

// Bytes at the end of each kept step.
using Series = std::vector<double>;

Series series_of(const Site& site, const SiteTotals& totals, std::int64_t Amount::*measure) {
  Series series(totals.steps / totals.stride);
  auto next = site.history.begin();
  double level = 0;
  for (std::int64_t i = 0; i < std::ssize(series); ++i) {
    for (; next != site.history.end() && next->step <= (i + 1) * totals.stride; ++next)
      level = static_cast<double>(next->amount.*measure);
    series[i] = level;
  }
  return series;
}

std::size_t start_of_quarter(std::size_t size, std::size_t quarter) { return size * quarter / 4; }

// Quarters count from 0.
double floor_of(const Series& series, std::size_t quarter) {
  const std::size_t first = start_of_quarter(series.size(), quarter);
  return std::ranges::min(
      std::span(series).subspan(first, start_of_quarter(series.size(), quarter + 1) - first));
}

double rise_of(const Series& series) { return floor_of(series, 3) - floor_of(series, 1); }

// The floor must rise into both of the last two quarters, by similar amounts, and by more than the
// series ever falls. The series must also not have come to rest: the time since its last high must
// be short, or at most twice the longest pause between earlier highs.
bool rises_steadily(const Series& series) {
  const double earlier = floor_of(series, 2) - floor_of(series, 1);
  const double later = floor_of(series, 3) - floor_of(series, 2);
  if (earlier <= 0 || later <= 0 || std::max(earlier, later) > 8 * std::min(earlier, later))
    return false;
  std::size_t highest = start_of_quarter(series.size(), 1);
  std::size_t longest_pause = 0;
  for (std::size_t i = highest; i < series.size(); ++i) {
    if (series[highest] - series[i] >= earlier + later) return false;
    if (series[i] <= series[highest]) continue;
    longest_pause = std::max(longest_pause, i - highest);
    highest = i;
  }
  const std::size_t rest = series.size() - 1 - highest;
  return rest <= 2 * longest_pause || rest < series.size() / 8;
}

// Estimates the same as rise_of(), but more robustly: it takes the rise over every window of that
// length, and averages the middle half of those. So one batch that comes early changes nothing.
double typical_rise(const Series& series) {
  const std::size_t first = start_of_quarter(series.size(), 1);
  const std::size_t span = start_of_quarter(series.size(), 3) - first;
  Series rises;
  for (std::size_t i = first; i + span < series.size(); ++i)
    rises.push_back(series[i + span] - series[i]);
  std::ranges::sort(rises);
  const auto middle =
      std::span(rises).subspan(rises.size() / 4, rises.size() - rises.size() / 4 * 2);
  const double mean =
      std::reduce(middle.begin(), middle.end()) / static_cast<double>(middle.size());
  return mean > 0 ? mean : rise_of(series);
}

// When objects are replaced by as many new ones, the number of samples among them changes by
// chance. This bounds the variance of that, in square bytes.
double sampling_variance(const Site& site, const Series& series) {
  if (!site.is_sampled) return 0;
  const auto [least, most] =
      std::ranges::minmax(std::span(series).subspan(start_of_quarter(series.size(), 1)));
  return least == most ? 0 : most * ObjectSampler::kBytesPerSample;
}

double steady_rise(const Series& series, double variance) {
  constexpr double kLeastDeviations = 4;
  const double rise = rises_steadily(series) ? typical_rise(series) : 0;
  return rise > kLeastDeviations * std::sqrt(variance) ? rise : 0;
}

double steady_fall(Series series, double variance) {
  for (double& level : series) level = -level;
  return steady_rise(series, variance);
}

std::size_t count_rises(const Series& series) {
  std::size_t count = 0;
  for (std::size_t i = 1; i < series.size(); ++i) count += series[i] > series[i - 1] ? 1 : 0;
  return count;
}

void add_series(Series& total, const Series& part) {
  for (std::size_t i = 0; i < total.size(); ++i) total[i] += part[i];
}

// The steady rise of each site, over the steps that rise_of() spans.
std::vector<double> steady_rises(const SiteTotals& totals) {
  std::vector<double> rises(totals.sites.size());
  std::vector<double> uneven(rises.size());
  Series rest(totals.steps / totals.stride);
  double rise = 0;
  double fall = 0;
  double uneven_rise = 0;
  double variance_of_rest = 0;
  for (std::size_t i = 0; i < rises.size(); ++i) {
    const Site& site = totals.sites[i];
    if (site.history.empty()) continue;
    const Series allocated = series_of(site, totals, &Amount::allocated);
    const double variance = sampling_variance(site, allocated);
    rises[i] = steady_rise(allocated, variance);
    // A vector that doubles is allocated in jumps, but touched evenly. Where pages were seldom
    // scanned, it is the other way round. The finer of the two series gives the rate.
    if (rise_of(allocated) > 0 && allocated[0] < floor_of(allocated, 2)) {
      const Series touched = series_of(site, totals, &Amount::touched);
      const bool keeps_up = 2 * touched.back() >= allocated.back();
      const bool is_finer = count_rises(touched) > count_rises(allocated);
      if (keeps_up && is_finer && rises_steadily(touched)) rises[i] = typical_rise(touched);
    }
    rise += rises[i];
    if (rises[i] > 0) continue;
    const double own_fall = steady_fall(allocated, variance);
    fall += own_fall;
    if (own_fall > 0) continue;
    add_series(rest, allocated);
    variance_of_rest += variance;
    uneven_rise += uneven[i] = std::max(rise_of(allocated), 0.0);
  }
  // A leak may be spread over so many stacks that only their sum is steady. It is shared out among
  // them by how much each rose.
  if (const double together = steady_rise(rest, variance_of_rest);
      together > 0 && uneven_rise > 0) {
    for (std::size_t i = 0; i < rises.size(); ++i) rises[i] += uneven[i] * together / uneven_rise;
    rise += together;
  }
  // Memory that only passes from one stack to another is not growth.
  if (rise - fall < std::max(kLeastRise, rise / 4)) std::ranges::fill(rises, 0);
  return rises;
}

}  // namespace

Growth find_growth(const SiteTotals& totals) {
  Growth growth{std::vector<double>(totals.sites.size()), std::vector<double>(totals.sites.size())};
  if (totals.steps < kLeastSteps) return growth;
  const std::vector<double> rises = steady_rises(totals);
  Series settled(totals.steps / totals.stride);
  const auto span = static_cast<double>(start_of_quarter(settled.size(), 3) -
                                        start_of_quarter(settled.size(), 1));
  for (std::size_t i = 0; i < rises.size(); ++i) {
    if (totals.sites[i].history.empty()) continue;
    growth.per_step[i] = rises[i] / span / static_cast<double>(totals.stride);
    Series series = series_of(totals.sites[i], totals, &Amount::touched);
    for (std::size_t kept = 0; kept < series.size(); ++kept)
      series[kept] = std::max(series[kept] - rises[i] / span * static_cast<double>(kept + 1), 0.0);
    growth.warm_up[i] = floor_of(series, 3);
    add_series(settled, series);
  }
  if (const double level = floor_of(settled, 3); level >= kLeastRise) {
    const auto reached =
        std::ranges::find_if(settled, [&](double bytes) { return bytes >= 0.95 * level; });
    growth.warm_up_steps = (reached - settled.begin() + 1) * totals.stride;
  }
  return growth;
}

}  // namespace shardwright::profile
