#include "runtime/jobs/average/average.h"

#include <fmt/ranges.h>

#include <cmath>
#include <numeric>

#include "formats/store/paths.h"
#include "runtime/jobs/average/last_steps.h"
#include "runtime/jobs/average/mean_catalog.h"
#include "runtime/jobs/convert/convert.h"
#include "runtime/jobs/open/apply_policy.h"
#include "runtime/jobs/open/open_together.h"
#include "runtime/jobs/save/background_save.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

void check_request(const std::vector<std::string>& sources, const AverageOptions& options) {
  if (sources.empty()) fail<UsageError>("there is nothing to average");
  if (options.last < 0 || (options.last > 0 && sources.size() > 1))
    fail<UsageError>(
        "to average a run's last steps, give that one run folder, and a count above 0");
  if (options.last == 0 && sources.size() == 1) {
    fail<UsageError>("an average needs two checkpoints or more, or a count of a run's last steps");
  }
  const std::vector<double>& weights = options.weights;
  const std::size_t count = options.last > 0 ? options.last : sources.size();
  if (weights.empty()) return;
  if (weights.size() != count)
    fail<UsageError>("there are {} weights for {} checkpoints", weights.size(), count);
  const double sum = std::accumulate(weights.begin(), weights.end(), 0.0);
  if (!std::isnormal(sum) || sum < 0)
    fail<UsageError>("the weights must be finite, and have a sum above zero");
}

// A run folder stands for its newest step.
ChosenSteps choose_sources(Job& job, const std::vector<std::string>& given, int last) {
  Communicator& group = job.group();
  Store& files = job.stores().files();
  if (last > 0) {
    return group.on_root("listing the steps",
                         [&] { return last_steps_of(files, expand_path(given[0]), last); });
  }
  std::vector<std::string> sources;
  sources.reserve(given.size());
  for (const std::string& path : given)
    sources.push_back(newest_step_together(group, files, expand_path(path)));
  return {std::move(sources)};
}

}  // namespace

SaveReport average_checkpoints(Stores stores, std::vector<std::string> sources,
                               const std::string& destination, const AverageOptions& options) {
  for (const std::string& source : sources)
    BackgroundSave::finish_saves_to(options.conversion.output.group, source);
  ConversionJob conversion(stores, sources, destination, options.conversion);
  Job& job = conversion.job();
  const auto describe = [&] {
    check_request(sources, options);
    return fmt::format("{}\n{}\n{}", fmt::join(sources, "\n"), options.last,
                       fmt::join(options.weights, " "));
  };
  job.group().agree("starting", describe, [](const auto&, int rank, const auto&) {
    fail<UsageError>("ranks 0 and {} give different checkpoints or weights to average", rank);
  });
  ChosenSteps chosen = choose_sources(job, sources, options.last);
  sources = std::move(chosen.paths);
  job.group().together("starting", [&] {
    for (const std::string& source : sources) {
      if (job.group().rank() == 0 && is_same_file(source, destination))
        fail<UsageError>("{}: an average cannot replace one of its sources", printable(source));
    }
  });

  std::vector<WeightedSource> opened;
  for (std::size_t i = 0; i < sources.size(); ++i) {
    try {
      opened.push_back({sources[i], conversion.open(sources[i]),
                        options.weights.empty() ? 1 : options.weights[i]});
    } catch (const PolicyError& error) {
      fail<PolicyError>("for {}: {}", printable(sources[i]), error.what());
    }
  }
  Catalog mean;
  job.group().together("matching names", [&] {
    mean = mean_catalog(std::move(opened), options.conversion.policy.rules().matches_wrappers());
  });
  apply_and_check({}, mean, job);
  mean.warnings.insert(mean.warnings.end(), chosen.warnings.begin(), chosen.warnings.end());
  SaveReport report = conversion.write(std::move(mean), sources.back());
  report.averaged = std::move(sources);
  return report;
}

SaveReport average(const std::vector<std::string>& sources, const std::string& destination,
                   const AverageOptions& options) {
  return average_checkpoints({}, sources, destination, options);
}

}  // namespace shardwright
