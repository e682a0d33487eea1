#include "runtime/jobs/convert/convert.h"

#include <fmt/format.h>

#include <set>

#include "formats/registry/registry.h"
#include "formats/store/paths.h"
#include "runtime/jobs/convert/former_ties.h"
#include "runtime/jobs/convert/left_behind.h"
#include "runtime/jobs/convert/shape_like.h"
#include "runtime/jobs/open/open_adapter.h"
#include "runtime/jobs/open/open_folder.h"
#include "runtime/jobs/open/step_parts.h"
#include "runtime/jobs/save/background_save.h"
#include "runtime/jobs/write/write_job.h"
#include "runtime/names/export/export.h"
#include "shard/any_tensor.h"
#include "shard/balancer.h"
#include "shard/binary.h"
#include "shard/fail.h"
#include "shard/limits.h"
#include "shard/sharding_table.h"
#include "shard/tree.h"
#include "shard/tree_codec.h"

namespace shardwright {
namespace {

// Of each set of replicas, the first.
Sharding without_replicas(const Sharding& sharding) {
  if (!sharding.is_regular()) {
    std::set<Shape> seen;
    std::vector<RankBox> shards = sharding.shards();
    std::erase_if(shards,
                  [&](const RankBox& shard) { return !seen.insert(shard.box.offset).second; });
    return Sharding(std::move(shards));
  }
  const Mesh& mesh = sharding.mesh();
  if (mesh.shape().size() == 1) return sharding;
  Shape sizes = mesh.shape();
  for (std::size_t d = 0; d < sizes.size(); ++d) {
    if (std::holds_alternative<Replicate>(sharding.placements()[d])) sizes[d] = 1;
  }
  std::vector<int> ranks = mesh.ranks();
  std::erase_if(ranks, [&](int rank) {
    return !std::ranges::equal(mesh.coordinate(rank).value(), sizes, std::less());
  });
  return {Mesh(sizes, std::move(ranks)), sharding.placements()};
}

void choose_shardings(WriteRequest& request, const PolicyRules& policy) {
  Numbers numbers = policy.numbers_for(request.catalog.surroundings);
  Balancer balancer(request.shards);
  for (const auto& [name, entry] : stored_tensors(request.catalog.root)) {
    if (request.shardings.contains(entry.get())) continue;
    const Sharding sharding = policy.shards().sharding(name, entry->shape, request.shards, numbers);
    if (sharding.is_regular() && sharding.placements() == std::vector<Placement>{Replicate{}}) {
      request.replicated.insert(entry.get());
      const std::int64_t bytes = numel(entry->shape) * size_of(entry->dtype);
      request.shardings.emplace(entry.get(),
                                Balancer::only(balancer.pick(sharding.mesh().ranks(), bytes)));
    } else {
      request.shardings.emplace(entry.get(), without_replicas(sharding));
    }
  }
}

// Names that a policy or `like` has asked for stay. So do those of a source in the same format,
// unless it is a model's folder: its owner loads by the keys that it saved.
bool should_unwrap(const Catalog& source, const Format& format, const ConvertOptions& options) {
  return format.expects_bare_names && options.like.empty() && !options.output.whole_snapshot &&
         options.policy.rules().matches_wrappers() &&
         (format.is_model_folder || source.format != format.name) && has_wrappers(source.root);
}

// A digest of all that decides where an element lands, and of where it comes from.
std::string outline_of(const WriteRequest& request, const std::string& source) {
  BinaryWriter out;
  out.text(source);
  out.number(request.shards);
  std::map<std::string_view, const Origin*> moved;
  for (const auto& [name, origin] : request.catalog.origins) moved.emplace(name, &origin);
  for (const auto& [name, origin] : moved) {
    out.text(name);
    out.text(origin->stored_name);
    out.number(origin->earlier_rules.size());
    for (const std::string& other : origin->other_sources) out.text(other);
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
  return digest_of(out.take() + tree.bytes());
}

JobOptions job_options(std::vector<std::string> paths, const std::string& destination,
                       const ConvertOptions& options) {
  paths.insert(paths.end(), {destination, options.adapter});
  return {options.output.memory, options.output.threads, options.verify, options.read, paths};
}

}  // namespace

ConversionJob::ConversionJob(Stores stores, std::vector<std::string> sources,
                             std::string destination, const ConvertOptions& options)
    : destination_(std::move(destination)),
      options_(options),
      job_(options.output.group.communicator(), stores,
           job_options(std::move(sources), destination_, options)) {
  job_.group().together("starting", [&] {
    if (options.output.policy) fail<UsageError>("a conversion's policy is ConvertOptions::policy");
    if (options.shards < 0 || options.shards > limits::kRanks)
      fail<UsageError>("the number of shards must be from 1 to {}", limits::kRanks);
    if (options.like.empty()) return;
    like_ = open_like(job_.stores().files(), options.like);
    additions_.target = &like_target_;
  });
  additions_.adapter = open_adapter(job_, options.adapter);
}

Catalog ConversionJob::open_as_stored(const std::string& source) {
  Communicator& group = job_.group();
  const PolicyRules& rules = options_.policy.rules();
  // A conversion in place rewrites the folder's own checkpoint, and leaves the other files alone.
  const bool is_in_place =
      group.on_root("starting", [&] { return is_same_file(source, destination_); });
  OpenedFolder folder =
      open_folder_together(job_, source, destination_,
                           is_in_place ? StepScope::top : scope_for(rules, !options_.like.empty()));
  group.together("looking for what would be lost", [&] {
    // A selection, or a model to go by, says which part of the source is wanted.
    if (rules.select_label().empty() && options_.like.empty())
      std::ranges::move(require_nothing_left_behind(folder, source, destination_),
                        std::back_inserter(warnings_));
  });
  Catalog catalog = std::move(folder.catalog);
  std::ranges::copy(catalog.losses, std::back_inserter(warnings_));
  group.together("starting", [&] {
    const Format& format = format_to_write(options_.output.format, destination_);
    unwraps_ = should_unwrap(catalog, format, options_);
    // Where the assets' config.json goes along with the result, it also describes the model.
    if (!options_.output.assets.empty() && format.carries_model_config)
      additions_.assets = expand_path(options_.output.assets);
  });
  return catalog;
}

Catalog ConversionJob::open(const std::string& source) {
  Catalog catalog = open_as_stored(source);
  renew_ties(job_, catalog);
  apply_and_check(options_.policy, catalog, job_, additions_);
  return catalog;
}

WriteRequest ConversionJob::request_for(Catalog catalog, const std::string& source,
                                        SaveReport& head) {
  const ConvertOptions& options = options_;
  const SaveOptions& output = options.output;
  Communicator& group = job_.group();
  head.warnings = std::move(warnings_);
  report_computed(catalog, head);
  WriteRequest request{destination_, std::move(catalog),
                       options.shards != 0 ? options.shards : group.size()};
  request.source = source;
  request.model.weights_dtype = options.dtype;
  if (!options.like.empty()) {
    request.catalog.root = shape_like(job_, request.catalog, source, like_, options.like,
                                      options.policy.rules(), head.warnings)
                               .root;
  }
  const auto plan_output = [&] {
    if (options.like.empty()) require_scales_follow(request.catalog);
    if (options.dtype) cast_weights(request.catalog.root, *options.dtype);
    // These take memory for each tensor and shard.
    if (format_to_write(output.format, destination_).is_sharded)
      choose_shardings(request, options.policy.rules());
    // Only now, since the policy's `shard` goes by the old names.
    if (unwraps_ && remove_wrappers(request.catalog.root)) {
      head.warnings.push_back(fmt::format(
          "wrappers such as 'module.' and '_orig_mod.' are left out of the names, as readers of {} "
          "expect; a policy with `wrappers: exact` keeps them",
          format_to_write(output.format, destination_).name));
    }
    return group.size() > 1 ? outline_of(request, source) : std::string();
  };
  // Each rank fills a share of the files by its own plan, so plans that differ would write garbage.
  group.agree("planning the output", plan_output, [](const auto&, int rank, const auto&) {
    fail<UsageError>(
        "ranks 0 and {} would write different checkpoints; a conversion needs the same source, "
        "policy and options on every rank",
        rank);
  });
  return request;
}

WriteRequest ConversionJob::rehearse(const std::string& source, SaveReport& head) {
  Catalog catalog = open_as_stored(source);
  apply_unchecked(options_.policy, catalog, additions_);
  WriteRequest request = request_for(std::move(catalog), source, head);
  request.model.max_shard_size = options_.output.max_shard_size;
  request.model.whole_snapshot = options_.output.whole_snapshot;
  return request;
}

SaveReport ConversionJob::write(Catalog catalog, const std::string& source) {
  SaveReport head;
  WriteRequest request = request_for(std::move(catalog), source, head);
  SaveReport report =
      WriteJob(job_, request, options_.output, Holders::any_rank, {}, std::move(head)).run();
  report_casts(request.catalog.root, report);
  report.seconds = stopwatch_.seconds();
  return report;
}

SaveReport convert_checkpoint(Stores stores, const std::string& source,
                              const std::string& destination, const ConvertOptions& options) {
  BackgroundSave::finish_saves_to(options.output.group, source);
  ConversionJob conversion(stores, {source}, destination, options);
  return conversion.write(conversion.open(source), source);
}

SaveReport convert(const std::string& source, const std::string& destination,
                   const ConvertOptions& options) {
  return convert_checkpoint({}, source, destination, options);
}

}  // namespace shardwright
