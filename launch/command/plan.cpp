#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <set>

#include "launch/command/commands.h"
#include "launch/command/plan_conversion.h"
#include "launch/command/text.h"
#include "runtime/engine/local/engine.h"
#include "runtime/jobs/convert/shape_like.h"
#include "runtime/jobs/open/apply_policy.h"
#include "runtime/jobs/open/open_adapter.h"
#include "runtime/jobs/open/open_together.h"
#include "runtime/jobs/open/step_parts.h"
#include "runtime/names/policy/suggest.h"
#include "shard/any_tensor.h"
#include "shard/fail.h"
#include "shard/geometry.h"
#include "shard/tree.h"

namespace shardwright::command {
namespace {

// Beyond this many ranks, so many are planned, evenly spread.
constexpr int kMostPlannedRanks = 16;

struct PlannedTensor {
  std::string name;
  EntryPtr entry;
  std::vector<std::string> sources;
  std::vector<std::string> rules;
};

struct PlannedRank {
  int rank = 0;
  std::int64_t target = 0;
  std::int64_t needed = 0;
  std::int64_t read = 0;
  std::int64_t reads = 0;
  std::int64_t files = 0;
  std::int64_t extra_memory = 0;
};

std::vector<PlannedTensor> plan_tensors(const Likeness& target, const Catalog& source) {
  std::vector<PlannedTensor> tensors;
  for (const auto& [name, entry] : stored_tensors(target.root)) {
    const auto matched = target.saved_names.find(name);
    const std::string& saved = matched != target.saved_names.end() ? matched->second : name;
    PlannedTensor& tensor = tensors.emplace_back(PlannedTensor{name, entry, {saved}});
    if (const auto found = source.origins.find(saved); found != source.origins.end()) {
      const Origin& origin = found->second;
      tensor.sources = origin.other_sources;
      tensor.sources.insert(tensor.sources.begin(), origin.stored_name);
      tensor.rules = origin.earlier_rules;
      tensor.rules.push_back(origin.rule);
    }
  }
  return tensors;
}

// The real planner, on a target that is only imagined. It reads the headers of DCP's large items.
PlannedRank plan_rank(const std::vector<PlannedTensor>& tensors,
                      const std::vector<Sharding>& shardings, int rank, Engine& engine,
                      int threads) {
  static std::byte nowhere;
  PlannedRank planned{rank};
  std::vector<Piece> pieces;
  std::set<const Entry*> tied;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const PlannedTensor& tensor = tensors[i];
    const Entry& entry = *tensor.entry;
    if (!tied.insert(&entry).second) continue;
    for (const Box& box : shardings[i].boxes(entry.shape, rank)) {
      collect_pieces(entry, tensor.name, box,
                     {&nowhere, row_major_strides(box.shape, size_of(entry.dtype))}, pieces);
      planned.target += numel(box.shape) * size_of(entry.dtype);
    }
  }
  const Plan plan = engine.prepare(std::move(pieces));
  std::set<std::string> files;
  std::int64_t longest = 0;
  for (const Read& read : plan.reads) {
    files.insert(read.file().path);
    longest = std::max(longest, read.end - read.begin);
    planned.extra_memory +=
        static_cast<std::int64_t>(sizeof(Read) + read.parts.size() * sizeof(ReadPart));
  }
  for (const Piece& piece : plan.computed) {
    longest = engine.read_size();
    planned.extra_memory +=
        static_cast<std::int64_t>(sizeof(Piece) + piece.axes.size() * sizeof(Axis));
    for_each_stored(piece, [&](const Piece& input) {
      if (!input.source.file) return;
      files.insert(input.source.file->path);
      ++planned.reads;
    });
  }
  planned.needed = plan.bytes_needed;
  planned.read = plan.bytes_read();
  planned.reads += std::ssize(plan.reads);
  planned.files = std::ssize(files);
  planned.extra_memory += std::min(longest * threads, engine.options().memory);
  return planned;
}

std::string tensors_text(const std::vector<PlannedTensor>& tensors) {
  constexpr std::size_t kShownSources = 4;
  std::string text;
  for (const PlannedTensor& tensor : tensors) {
    text += fmt::format("{}: {}\n", printable(tensor.name), form_of(StoredTensor(tensor.entry)));
    if (tensor.rules.empty() && tensor.sources[0] == tensor.name) continue;
    const std::size_t shown = std::min(tensor.sources.size(), kShownSources);
    text += printable(
        fmt::format("    from {}", fmt::join(std::span(tensor.sources).first(shown), ", ")));
    if (shown < tensor.sources.size())
      text += fmt::format(" and {} more", tensor.sources.size() - shown);
    text +=
        tensor.rules.empty() ? "\n" : fmt::format("\n    by {}\n", fmt::join(tensor.rules, ", "));
  }
  return text;
}

std::string plan_text(const std::vector<PlannedTensor>& tensors,
                      const std::vector<PlannedRank>& planned, int ranks) {
  std::vector<std::vector<std::string>> rows{
      {"rank", "target", "needed", "read", "reads", "files", "extra memory"}};
  for (const PlannedRank& rank : planned) {
    rows.push_back({std::to_string(rank.rank), format_bytes(rank.target), format_bytes(rank.needed),
                    format_bytes(rank.read), std::to_string(rank.reads), std::to_string(rank.files),
                    format_bytes(rank.extra_memory)});
  }
  return tensors_text(tensors) +
         fmt::format(
             "\n{} on {}, by direct reads{}:\n", count_of(tensors.size(), "tensor"),
             count_of(ranks, "rank"),
             std::ssize(planned) < ranks ? fmt::format("; {} of them", planned.size()) : "") +
         format_table(rows, ">>>>>>>");
}

Json tensors_json(const std::vector<PlannedTensor>& tensors, int ranks) {
  Json json{{"tensors", Json::array()}, {"world_size", ranks}};
  for (const PlannedTensor& tensor : tensors) {
    json["tensors"].push_back({{"name", tensor.name},
                               {"dtype", to_string(tensor.entry->dtype)},
                               {"shape", tensor.entry->shape},
                               {"sources", tensor.sources},
                               {"rules", tensor.rules}});
  }
  return json;
}

std::string plan_json(const std::vector<PlannedTensor>& tensors,
                      const std::vector<PlannedRank>& planned, int ranks) {
  Json json = tensors_json(tensors, ranks);
  for (const PlannedRank& rank : planned) {
    json["ranks"].push_back({{"rank", rank.rank},
                             {"target_bytes", rank.target},
                             {"bytes_needed", rank.needed},
                             {"bytes_read", rank.read},
                             {"reads", rank.reads},
                             {"files_opened", rank.files},
                             {"extra_memory", rank.extra_memory}});
  }
  return format_json(json);
}

Catalog open_path(const std::string& path, StepScope scope = StepScope::weights) {
  return open_alone(Stores().files(), path, scope);
}

Output suggest(const Arguments& arguments) {
  if (arguments.like.empty() || !arguments.policy.empty() || !arguments.select.empty())
    fail<UsageError>("--suggest needs --like, and takes no --policy or --select");
  const Suggestion suggestion =
      suggest_policy(open_path(arguments.source), open_path(arguments.like));
  Output output{arguments.json ? format_json({{"policy", suggestion.yaml},
                                              {"is_complete", suggestion.is_complete}})
                               : suggestion.yaml};
  if (!suggestion.is_complete)
    output.warnings.emplace_back(
        "this policy closes only part of the mismatch; see its last lines");
  return output;
}

Output plan_alone(const Arguments& arguments, const Policy& whole, int ranks) {
  const PolicyRules& policy = whole.rules();
  Catalog source = open_path(arguments.source, scope_for(policy, !arguments.like.empty()));
  Output output;
  const Group alone;
  const int threads = std::max(arguments.threads, 1);
  Job job(
      alone.communicator(), {},
      {arguments.memory, threads, !arguments.no_verify, ReadMode::automatic, {arguments.source}});
  Dict like = arguments.like.empty() ? Dict() : open_like(job.stores().files(), arguments.like);
  const Target like_target{&like};
  apply_unchecked(
      whole, source,
      {open_adapter(job, arguments.adapter), arguments.like.empty() ? nullptr : &like_target});
  output.warnings = source.warnings;
  const Likeness target = arguments.like.empty()
                              ? Likeness{source.root}
                              : shape_like(job, source, arguments.source, like, arguments.like,
                                           policy, output.warnings);
  const std::vector<PlannedTensor> tensors = plan_tensors(target, source);
  Numbers numbers = policy.numbers_for(source.surroundings);
  std::vector<Sharding> shardings;
  shardings.reserve(tensors.size());
  for (const PlannedTensor& tensor : tensors)
    shardings.push_back(policy.shards().sharding(tensor.name, tensor.entry->shape, ranks, numbers));

  std::vector<PlannedRank> planned;
  const int count = std::min(ranks, kMostPlannedRanks);
  for (int i = 0; i < count; ++i)
    planned.push_back(plan_rank(tensors, shardings, i * (ranks - 1) / std::max(count - 1, 1),
                                job.engine(), threads));
  output.text = (arguments.json ? plan_json : plan_text)(tensors, planned, ranks);
  return output;
}

Output plan_writing(const Arguments& arguments, const Policy& policy, int ranks) {
  const PlannedConversion planned = plan_conversion(arguments, policy, ranks);
  const auto tensors = plan_tensors({planned.catalog.root}, planned.catalog);
  if (!arguments.json) return {tensors_text(tensors) + planned.text(), planned.warnings};
  Json json = tensors_json(tensors, ranks);
  json.update(planned.json());
  return {format_json(json), planned.warnings};
}

}  // namespace

Output plan(const Arguments& arguments, const Policy& policy, const Group& group) {
  Output output;
  group.communicator().together("planning", [&] {
    if (group.rank() != 0) return;
    const bool converts = !arguments.format.empty();
    if (converts ? arguments.suggest : arguments.shards != 0 || !arguments.dtype.empty())
      fail<UsageError>("--shards and --dtype need --to, which does not go with --suggest");
    const int ranks = arguments.ranks > 0 ? arguments.ranks : group.size();
    output = arguments.suggest ? suggest(arguments)
                               : (converts ? plan_writing : plan_alone)(arguments, policy, ranks);
  });
  return output;
}

}  // namespace shardwright::command
