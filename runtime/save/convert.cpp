#include <fmt/format.h>

#include "formats/open.h"
#include "runtime/exchange/open_together.h"
#include "runtime/load/agreement.h"
#include "runtime/load/load.h"
#include "runtime/save/cast_weights.h"
#include "runtime/save/former_ties.h"
#include "runtime/save/save.h"
#include "runtime/save/write_job.h"
#include "shard/any_tensor.h"
#include "shard/fail.h"
#include "shard/limits.h"
#include "shard/sharding_table.h"
#include "shard/tree.h"
#include "shard/tree_codec.h"

namespace shardwright {
namespace {

// Collective. The tree of the checkpoint `like`, with the source's tensors in it.
Value shape_like(FileSystem& files, const Catalog& source, const std::string& path,
                 const ConvertOptions& options, std::vector<std::string>& warnings) {
  Communicator& group = options.output.group.communicator();
  const MatchContext context{source, options.policy.rules()};
  Value model;
  Matching matching;
  group.together("matching names", [&] {
    model =
        target_like(open_checkpoint(files, options.like).root,
                    [](const std::string&, const EntryPtr& entry) { return StoredTensor(entry); });
    matching = match_target({&model.as<Dict>()}, context);
  });
  agree_on_matching(group, matching, context, path);
  warnings.insert(warnings.end(), matching.report.warnings.begin(), matching.report.warnings.end());
  if (!matching.report.unused.empty()) {
    warnings.push_back(fmt::format("not in {}, and left out: {}", printable(options.like),
                                   fmt::join(summarise_names(matching.report.unused, 3), "; ")));
  }

  std::unordered_map<std::string, EntryPtr> by_name;
  std::unordered_map<EntryPtr, EntryPtr> by_tie;
  for (const Binding& binding : matching.bindings) {
    by_name.emplace(binding.name, binding.entry);
    by_tie.emplace(entry_of(binding.target), binding.entry);
  }
  // A name that is kept, or allowed to be missing, holds on to the model's values.
  walk(model, [&](const std::string& name, Value& node) {
    if (!is_tensor(node)) return true;
    if (const auto named = by_name.find(name); named != by_name.end()) {
      node = StoredTensor(named->second);
    } else if (const auto tied = by_tie.find(entry_of(node)); tied != by_tie.end()) {
      node = StoredTensor(tied->second);
    }
    return false;
  });
  return model;
}

void choose_shardings(WriteRequest& request, const PolicyRules& policy) {
  const Mesh line = Mesh::line(request.shards);
  Balancer balancer(request.shards);
  for (const auto& [name, entry] : stored_tensors(request.catalog.root)) {
    if (request.shardings.contains(entry.get())) continue;
    const Placement placement = policy.placement(name, entry->shape);
    const std::int64_t bytes = numel(entry->shape) * size_of(entry->dtype);
    if (!std::holds_alternative<Shard>(placement)) request.replicated.insert(entry.get());
    request.shardings.emplace(entry.get(),
                              std::holds_alternative<Shard>(placement)
                                  ? Sharding(line, {placement})
                                  : Balancer::only(balancer.pick(line.ranks(), bytes)));
  }
}

// A digest of all that decides where an element lands, and of where it comes from.
std::string outline_of(const WriteRequest& request, const std::string& source) {
  BinaryWriter out;
  out.text(source);
  out.number(request.shards);
  std::map<std::string_view, std::string_view> moved;
  for (const auto& [name, origin] : request.catalog.origins)
    moved.emplace(name, origin.stored_name);
  for (const auto& [name, stored_name] : moved) {
    out.text(name);
    out.text(stored_name);
  }
  ShardingTable shardings;
  std::unordered_map<EntryPtr, std::size_t> numbers;
  const auto number_tensor = [&](const Value& tensor) {
    const EntryPtr entry = entry_of(tensor);
    out.fixed(entry->dtype);
    out.shape(entry->shape);
    const auto placed = request.shardings.find(entry.get());
    if (placed != request.shardings.end()) out.number(shardings.add(placed->second));
    return numbers.emplace(entry, numbers.size()).first->second;
  };
  BinaryWriter tree;
  encode_tree(request.catalog.root, number_tensor, tree);
  shardings.encode(out);
  return encode_fixed(std::hash<std::string>()(out.take() + tree.bytes()));
}

// Each rank fills a share of the files by its own plan, so plans that differ would write garbage.
std::string require_one_outline(std::vector<std::string>& outlines) {
  for (std::size_t rank = 1; rank < outlines.size(); ++rank) {
    if (outlines[rank] == outlines[0]) continue;
    fail<UsageError>(
        "ranks 0 and {} would write different checkpoints; a conversion needs the same source, "
        "policy and options on every rank",
        rank);
  }
  return {};
}

}  // namespace

SaveReport convert_checkpoint(FileSystem& files, const std::string& source,
                              const std::string& destination, const ConvertOptions& options) {
  const Stopwatch stopwatch;
  const SaveOptions& output = options.output;
  Communicator& group = output.group.communicator();
  const std::unique_ptr<Engine> engine =
      start_engine(group, files, output.memory, output.threads, options.verify);

  WriteRequest request{destination, {}, options.shards != 0 ? options.shards : group.size()};
  request.source = source;
  Fetcher fetcher(group, files, *engine, ReadMode::direct);
  request.catalog = open_together(group, files, source, fetcher.versions);
  std::vector<std::string> warnings = request.catalog.losses;
  renew_ties(fetcher, request.catalog);
  group.together("applying the policy", [&] {
    if (request.shards < 1 || request.shards > limits::kRanks) {
      fail<UsageError>("the number of shards must be from 1 to {}", limits::kRanks);
    }
    request.catalog = options.policy.rules().apply(std::move(request.catalog));
  });
  if (!options.like.empty()) {
    request.catalog.root = shape_like(files, request.catalog, source, options, warnings);
  }
  const auto plan_output = [&] {
    if (options.dtype) cast_weights(request.catalog.root, *options.dtype);
    choose_shardings(request, options.policy.rules());
    return group.size() > 1 ? outline_of(request, source) : std::string();
  };
  group.round("planning the output", plan_output, require_one_outline);

  SaveReport report = WriteJob(files, *engine, request, output, Holders::any_rank, {},
                               {.warnings = std::move(warnings)})
                          .run(group);
  if (options.dtype && report.format == "hf") {
    report.warnings.push_back(
        fmt::format("config.json is carried along as it is; set its dtype to {} for "
                    "from_pretrained() to keep that one",
                    to_string(*options.dtype)));
  }
  report.seconds = stopwatch.seconds();
  return report;
}

SaveReport convert(const std::string& source, const std::string& destination,
                   const ConvertOptions& options) {
  return convert_checkpoint(local_file_system(), source, destination, options);
}

}  // namespace shardwright
