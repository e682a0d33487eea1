#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <shardwright/cuda.h>

#include "launch/command/commands.h"
#include "launch/command/resident_memory.h"
#include "launch/command/text.h"
#include "runtime/jobs/load/agreement.h"
#include "runtime/jobs/load/load.h"
#include "runtime/jobs/open/apply_policy.h"
#include "runtime/jobs/open/open_adapter.h"
#include "runtime/jobs/open/open_together.h"
#include "runtime/jobs/open/step_parts.h"
#include "shard/fail.h"

namespace shardwright::command {
namespace {

// Zeroed, so that the time and memory of the load are not those of first touching the target.
Dict make_target(const Catalog& model, const Arguments& arguments, const Policy& policy,
                 const Group& group, Device device) {
  Numbers numbers = policy.rules().numbers_for(model.surroundings);
  return target_like(model.root, [&](const std::string& name, const EntryPtr& entry) {
    if (arguments.like.empty()) require_readable(*entry, name);
    group.communicator().pulse();
    const Sharding sharding =
        policy.rules().shards().sharding(name, entry->shape, group.size(), numbers);
    return ShardedTensor::zeros(entry->shape, entry->dtype, sharding, group.rank(), device);
  });
}

// Collective. Matches names, shapes and dtypes against stand-ins that have no memory, so that a
// mismatch is reported before the target is allocated.
void require_match(Communicator& group, Catalog source, const Value& like, const std::string& path,
                   const Policy& policy, const std::optional<Adapter>& adapter) {
  const MatchContext context{source, policy.rules()};
  Dict stand_ins;
  const Target target{&stand_ins};
  Matching matching;
  group.together("matching names", [&] {
    stand_ins = target_like(like, [](const std::string&, const EntryPtr& entry) {
      return StoredTensor(make_role_entry(entry, Role::plain));
    });
    apply_unchecked(policy, source, {adapter, &target});
    matching = match_target(target, context);
  });
  agree_on_matching(group, matching, context, path);
}

std::string_view name_of(ReadMode mode) { return mode == ReadMode::shared ? "shared" : "direct"; }

std::string format_matches(std::string_view heading,
                           const std::vector<LoadReport::Match>& matches) {
  constexpr std::size_t kExamples = 3;
  if (matches.empty()) return {};
  std::string text = fmt::format("{} ({}):\n", heading, matches.size());
  for (const auto& match : std::span(matches).first(std::min(matches.size(), kExamples))) {
    text += fmt::format("  {} <- {}\n", printable(match.name), printable(match.saved_name));
  }
  if (matches.size() > kExamples)
    text += fmt::format("  and {} more\n", matches.size() - kExamples);
  return text;
}

std::vector<std::string> names_of(const std::vector<LoadReport::Resize>& changes) {
  std::vector<std::string> names;
  names.reserve(changes.size());
  for (const LoadReport::Resize& change : changes) names.push_back(change.name);
  return names;
}

std::string load_text(const std::string& path, const LoadReport& report,
                      const std::vector<std::int64_t>& extra_memory) {
  std::vector<std::vector<std::string>> rows{
      {"rank", "needed", "read", "unverified", "received", "time", "extra memory"}};
  double slowest = 0;
  for (std::size_t rank = 0; rank < report.ranks.size(); ++rank) {
    const RankCost& cost = report.ranks[rank];
    slowest = std::max(slowest, cost.seconds);
    rows.push_back({std::to_string(rank), format_bytes(cost.bytes_needed),
                    format_bytes(cost.bytes_read), format_bytes(cost.bytes_unverified),
                    format_bytes(cost.bytes_received), fmt::format("{:.3f} s", cost.seconds),
                    format_bytes(extra_memory[rank])});
  }
  return fmt::format("Loaded {} from {} ({}) on {} in {:.3f} s, by {} reads{}{}\n",
                     count_of(report.tensors, "tensor"), printable(path), report.format,
                     count_of(report.ranks.size(), "rank"), slowest, name_of(report.read),
                     report.transports.empty() ? "" : " and over ",
                     fmt::join(report.transports, " and ")) +
         format_table(rows, ">>>>>>>") +
         format_matches("Matched through wrappers", report.through_wrappers) +
         format_matches("Matched through the policy's rules", report.through_rules) +
         format_names("Dequantised", report.dequantized) + format_names("Merged", report.merged) +
         format_names("Resized", names_of(report.resized)) + format_casts(report.cast) +
         format_names("Kept", report.kept) + format_names("Missing", report.missing) +
         format_names("Unexpected", report.unexpected) +
         format_names("In the checkpoint beside the target", report.unused);
}

template <class Item, class Describe>
Json json_array(const std::vector<Item>& items, const Describe& describe) {
  Json array = Json::array();
  for (const Item& item : items) array.push_back(describe(item));
  return array;
}

std::string load_json(const std::string& path, const LoadReport& report,
                      const std::vector<std::int64_t>& extra_memory) {
  const auto match = [](const LoadReport::Match& item) {
    return Json{{"name", item.name}, {"saved_name", item.saved_name}};
  };
  const auto resize = [](const LoadReport::Resize& item) {
    return Json{{"name", item.name}, {"from", item.from}, {"to", item.to}};
  };
  const auto cost = [&](const RankCost& item) {
    const std::size_t rank = &item - report.ranks.data();
    return Json{{"rank", rank},
                {"bytes_needed", item.bytes_needed},
                {"bytes_read", item.bytes_read},
                {"bytes_unverified", item.bytes_unverified},
                {"bytes_sent", item.bytes_sent},
                {"bytes_received", item.bytes_received},
                {"reads", item.reads},
                {"files_opened", item.files_opened},
                {"seconds", item.seconds},
                {"extra_memory", extra_memory[rank]}};
  };
  return format_json({{"path", path},
                      {"format", report.format},
                      {"tensors", report.tensors},
                      {"read", name_of(report.read)},
                      {"transports", report.transports},
                      {"ranks", json_array(report.ranks, cost)},
                      {"through_wrappers", json_array(report.through_wrappers, match)},
                      {"through_rules", json_array(report.through_rules, match)},
                      {"resized", json_array(report.resized, resize)},
                      {"cast", json_of(report.cast)},
                      {"dequantized", report.dequantized},
                      {"merged", report.merged},
                      {"kept", report.kept},
                      {"missing", report.missing},
                      {"unexpected", report.unexpected},
                      {"unused", report.unused},
                      {"warnings", report.warnings}});
}

}  // namespace

Output load(const Arguments& arguments, const Policy& policy, const Group& group) {
  Communicator& communicator = group.communicator();
  const Device device = arguments.device == "cuda" ? cuda_device(group) : Device();
  Job job(communicator, {}, {.paths = {arguments.source}});
  Catalog model =
      open_together(job, arguments.source, scope_for(policy.rules(), !arguments.like.empty()));
  const std::optional<Adapter> adapter = open_adapter(job, arguments.adapter);
  if (!arguments.like.empty()) {
    Value like = open_together(job, arguments.like, StepScope::weights).root;
    require_match(communicator, model, like, arguments.source, policy, adapter);
    model.root = std::move(like);
  }
  Dict target;
  communicator.together("making the target", [&] {
    if (arguments.like.empty()) apply_unchecked(policy, model, {adapter});
    target = make_target(std::exchange(model, {}), arguments, policy, group, device);
  });

  const ResidentMemory memory;
  LoadReport report =
      shardwright::load(target, arguments.source,
                        {group, policy, !arguments.no_verify, arguments.memory, arguments.threads,
                         arguments.read_mode(), arguments.adapter});
  // The command lists every rank, however many there are.
  std::vector<std::int64_t> extra_memory;
  communicator.gather(
      "reporting", [&] { return std::pair(report.own, memory.peak_growth()); },
      [&](const auto& all) {
        report.ranks.clear();
        for (const auto& [cost, extra] : all) {
          report.ranks.push_back(cost);
          extra_memory.push_back(extra);
        }
      });
  if (group.rank() != 0) return {};
  return {(arguments.json ? load_json : load_text)(arguments.source, report, extra_memory),
          report.warnings};
}

}  // namespace shardwright::command
