#include <shardwright/audit.h>

#include <algorithm>
#include <map>

#include "runtime/engine/job.h"
#include "runtime/engine/slot_share.h"
#include "runtime/jobs/diff/companion_pairs.h"
#include "runtime/jobs/diff/element_diff.h"
#include "runtime/jobs/diff/leaf_pairs.h"
#include "runtime/jobs/open/apply_policy.h"
#include "runtime/jobs/save/flight.h"
#include "runtime/names/policy/policy_rules.h"
#include "shard/any_tensor.h"
#include "shard/binary.h"
#include "shard/dtype_traits.h"
#include "shard/fail.h"
#include "shard/geometry.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

using Kind = Difference::Kind;

// The tensors whose elements can be compared.
struct Pairs {
  std::vector<std::string> names;
  std::vector<Slot> first;
  std::vector<Slot> second;
};

void compare_forms(const TreePair& trees, Pairs& pairs, std::vector<Difference>& differences) {
  for (const auto& [leaf, a, b] : pair_leaves(trees.first, trees.second)) {
    const std::string name = trees.prefix + leaf;
    Difference difference{name, Kind::value, a != nullptr ? describe_leaf(*a, b) : "",
                          b != nullptr ? describe_leaf(*b, a) : ""};
    if (a == nullptr || b == nullptr) {
      difference.kind = a == nullptr ? Kind::only_in_second : Kind::only_in_first;
    } else if (!is_tensor(*a) || !is_tensor(*b)) {
      if (*a == *b || (a->is<Dict>() && b->is<Dict>())) continue;
    } else if (shape_of(*a) != shape_of(*b)) {
      difference.kind = Kind::shape;
    } else {
      if (can_cast(dtype_of(*a), dtype_of(*b))) {
        pairs.names.push_back(name);
        pairs.first.push_back({entry_of(*a), Box::whole(shape_of(*a))});
        pairs.second.push_back({entry_of(*b), Box::whole(shape_of(*b))});
      }
      if (dtype_of(*a) == dtype_of(*b)) continue;
      difference.kind = Kind::dtype;
    }
    differences.push_back(std::move(difference));
  }
}

using Findings = std::map<std::size_t, ElementDiff>;

std::string encode(const Findings& findings) {
  BinaryWriter out;
  for (const auto& [pair, found] : findings) {
    out.number(pair);
    out.fixed(found);
  }
  return out.take();
}

void merge_into(Findings& findings, std::string_view encoded) {
  for (BinaryReader in(encoded); !in.done();) {
    const std::size_t pair = in.number();
    findings[pair].merge(in.fixed<ElementDiff>());
  }
}

Findings compare_share(Engine& engine, const Pairs& pairs, SlotShare& share, Tolerance tolerance,
                       std::atomic<std::int64_t>& done) {
  Findings findings;
  std::mutex mutex;
  const auto most = [&](std::size_t i) {
    return engine.extent_size() /
           (size_of(pairs.first[i].entry->dtype) + size_of(pairs.second[i].entry->dtype));
  };
  engine.stream([&]() -> std::optional<Extent> {
    const std::optional<SlotShare::Stretch> next = share.next(most);
    if (!next) return std::nullopt;
    Extent extent{{}, [&, stretch = *next](std::span<const std::byte> bytes) {
                    const DType dtype = pairs.first[stretch.slot].entry->dtype;
                    const std::int64_t size = (stretch.end - stretch.begin) * size_of(dtype);
                    const ElementDiff found = compare_elements(
                        dtype, bytes.first(size), pairs.second[stretch.slot].entry->dtype,
                        bytes.subspan(size), stretch.begin, tolerance);
                    done += size;
                    const std::lock_guard lock(mutex);
                    if (found.count > 0) findings[stretch.slot].merge(found);
                  }};
    for (const Slot& slot : {pairs.first[next->slot], pairs.second[next->slot]}) {
      const std::int64_t element = size_of(slot.entry->dtype);
      slot.append_range(next->begin * element, next->end * element, extent.slots);
    }
    return extent;
  });
  return findings;
}

// Each rank takes its share by its own list.
std::string require_one_list(std::vector<std::string>& lists) {
  if (all_alike(lists)) return {};
  fail<UsageError>("a diff needs the same checkpoints and policy on every rank");
}

}  // namespace

DiffReport diff(const std::string& first, const std::string& second, const DiffOptions& options) {
  for (const std::string& path : {first, second}) Flight::finish_saves_to(options.group, path);
  const Stopwatch stopwatch;
  Communicator& group = options.group.communicator();
  Job job(group, {}, {options.memory, options.threads, options.verify});
  Engine* engine = &job.engine();
  OpenedFolder a = open_folder_together(job, first, second);
  OpenedFolder b = open_folder_together(job, second, first);
  apply_and_check(options.policy, a.catalog, job);
  apply_and_check({}, b.catalog, job);

  DiffReport report;
  std::vector<TreePair> trees;
  // A selection asks about one part of the checkpoint, and about nothing beside it.
  if (!group.any("comparing names", !options.policy.rules().select_label().empty()))
    trees = pair_companions(job, a.companions, b.companions, report.differences);
  trees.push_back({"", std::move(a.catalog.root), std::move(b.catalog.root)});
  Pairs pairs;
  std::optional<SlotShare> share;
  const auto pair_names = [&] {
    if (!(options.atol >= 0 && options.rtol >= 0))
      fail<UsageError>("a tolerance cannot be negative or NaN");
    for (const TreePair& both : trees) compare_forms(both, pairs, report.differences);
    share.emplace(pairs.first, group);
    BinaryWriter list;
    for (std::size_t i = 0; i < pairs.names.size(); ++i) {
      for (const Slot& slot : {pairs.first[i], pairs.second[i]}) {
        engine->set_name(*slot.entry, pairs.names[i]);
        require_readable(*slot.entry, pairs.names[i]);
      }
      list.text(pairs.names[i]);
    }
    return first + '\0' + second + digest_of(list.bytes());
  };
  group.round("comparing names", pair_names, require_one_list);

  Findings findings;
  {
    std::atomic<std::int64_t> done = 0;
    const ProgressBoard::Meter meter(group.progress(), "comparing", share->total(),
                                     [&] { return done.load(); });
    merge_into(findings, group.round(
                             "comparing elements",
                             [&] {
                               return encode(compare_share(*engine, pairs, *share,
                                                           {options.atol, options.rtol}, done));
                             },
                             [](std::vector<std::string>& of_ranks) {
                               Findings all;
                               for (const std::string& encoded : of_ranks) merge_into(all, encoded);
                               return encode(all);
                             }));
  }
  for (const RankCost& cost : join_costs(group, *engine)) report.bytes_read += cost.bytes_read;

  for (const auto& [pair, found] : findings) {
    report.differences.push_back(
        {pairs.names[pair], Kind::elements,
         describe_element(pairs.first[pair].entry->dtype, found.elements[0].data()),
         describe_element(pairs.second[pair].entry->dtype, found.elements[1].data()), found.count,
         found.largest,
         boxes_of_range(pairs.first[pair].box, found.index, found.index + 1)[0].offset});
  }
  std::stable_sort(report.differences.begin(), report.differences.end(),
                   [](const Difference& x, const Difference& y) { return x.name < y.name; });
  report.tensors = std::ssize(pairs.names);
  report.seconds = stopwatch.seconds();
  return report;
}

}  // namespace shardwright
