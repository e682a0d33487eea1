#include <fmt/chrono.h>

#include <algorithm>
#include <ctime>

#include <nlohmann/json.hpp>

#include "formats/store/stores.h"
#include "launch/command/commands.h"
#include "launch/command/text.h"
#include "runtime/checkpointer/list_steps.h"
#include "shard/fail.h"

namespace shardwright::command {
namespace {

std::string utc_text(std::time_t time) {
  return time == 0 ? "" : fmt::format("{:%Y-%m-%dT%H:%M:%SZ}", fmt::gmtime(time));
}

std::string steps_text(const std::string& run, const StepListing& listing, int hosts) {
  std::vector<std::vector<std::string>> rows{{"step", "size", "time", "tier", "state"}};
  for (const ListedStep& step : listing.steps) {
    const bool tells_copies = step.tier == "local" && step.state == "whole";
    rows.push_back(
        {std::to_string(step.number), format_bytes(step.bytes), utc_text(step.time), step.tier,
         tells_copies ? fmt::format("whole, {} cop{}", step.copies, step.copies == 1 ? "y" : "ies")
                      : step.state});
  }
  std::string text =
      listing.steps.empty() ? printable(run) + ": no steps\n" : format_table(rows, ">><<<");
  if (listing.local_directory.empty()) return text;
  text += fmt::format("Local steps are those in {} on {}.", printable(listing.local_directory),
                      hosts == 1 ? "this host" : count_of(hosts, "host"));
  return text + (hosts == 1 ? " For more hosts, start a rank on each.\n" : "\n");
}

std::string steps_json(const std::string& run, const StepListing& listing, int hosts) {
  Json rows = Json::array();
  for (const ListedStep& step : listing.steps) {
    rows.push_back({{"step", step.number},
                    {"bytes", step.bytes},
                    {"time", utc_text(step.time)},
                    {"tier", step.tier},
                    {"state", step.state},
                    {"copies", step.tier == "local" ? Json(step.copies) : Json()},
                    {"path", step.path}});
  }
  return format_json(
      {{"path", run},
       {"local", listing.local_directory.empty() ? Json() : Json(listing.local_directory)},
       {"hosts", hosts},
       {"steps", rows}});
}

}  // namespace

Output steps(const Arguments& arguments, const Policy& /*policy*/, const Group& group) {
  const Stores stores = Stores().with_new_cache();
  const StepListing listing =
      list_steps(group.communicator(), stores.files(), arguments.run, arguments.local);
  const int hosts = group.communicator().topology().hosts;
  return {(arguments.json ? steps_json : steps_text)(arguments.run, listing, hosts),
          listing.warnings};
}

}  // namespace shardwright::command
