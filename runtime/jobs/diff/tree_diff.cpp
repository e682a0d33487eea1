#include "runtime/jobs/diff/tree_diff.h"

#include <atomic>
#include <map>

#include "runtime/engine/local/slot_share.h"
#include "runtime/jobs/diff/element_diff.h"
#include "runtime/jobs/diff/leaf_pairs.h"
#include "shard/any_tensor.h"
#include "shard/dtype_traits.h"
#include "shard/fail.h"
#include "shard/geometry.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

// The tensors whose elements can be compared.
struct TensorPairs {
  std::vector<std::string> names;
  std::vector<Slot> first;
  std::vector<Slot> second;
};

void compare_forms(const TreePair& trees, TensorPairs& pairs,
                   std::vector<Difference>& differences) {
  for (const auto& [leaf, a, b] : pair_leaves(trees.first, trees.second)) {
    const std::string name = trees.prefix + leaf;
    Difference difference{name, Difference::Kind::value, a != nullptr ? describe_leaf(*a, b) : "",
                          b != nullptr ? describe_leaf(*b, a) : ""};
    if (a == nullptr || b == nullptr) {
      difference.kind =
          a == nullptr ? Difference::Kind::only_in_second : Difference::Kind::only_in_first;
    } else if (!is_tensor(*a) || !is_tensor(*b)) {
      // Two dicts here are empty, and formats differ in whether they keep a dict's class.
      if (*a == *b || (a->is<Dict>() && b->is<Dict>())) continue;
    } else if (shape_of(*a) != shape_of(*b)) {
      difference.kind = Difference::Kind::shape;
    } else {
      if (can_cast(dtype_of(*a), dtype_of(*b))) {
        pairs.names.push_back(name);
        pairs.first.push_back({entry_of(*a), Box::whole(shape_of(*a))});
        pairs.second.push_back({entry_of(*b), Box::whole(shape_of(*b))});
      }
      if (dtype_of(*a) == dtype_of(*b)) continue;
      difference.kind = Difference::Kind::dtype;
    }
    differences.push_back(std::move(difference));
  }
}

// By the number of the pair.
using Findings = std::map<std::size_t, ElementDiff>;

// A batch is a stretch of the first tensor, and then the same elements of the second.
Findings compare_share(Job& job, const TensorPairs& pairs, SlotShare share, Tolerance tolerance,
                       std::atomic<std::int64_t>& done) {
  Findings findings;
  std::mutex mutex;
  const auto compare = [&](SlotShare::Stretch stretch, std::span<const std::byte> bytes) {
    const DType dtype = pairs.first[stretch.slot].entry->dtype;
    const std::int64_t size = (stretch.end - stretch.begin) * size_of(dtype);
    const ElementDiff found =
        compare_elements(dtype, bytes.first(size), pairs.second[stretch.slot].entry->dtype,
                         bytes.subspan(size), stretch.begin, tolerance);
    done += size;
    const std::lock_guard lock(mutex);
    if (found.count > 0) findings[stretch.slot].merge(found);
  };
  job.stream([&, share](std::int64_t most) mutable -> std::optional<Batch> {
    const auto stretch =
        share.next(most, [&](std::size_t i) { return size_of(pairs.second[i].entry->dtype); });
    if (!stretch) return std::nullopt;
    return Batch{stretch->of(pairs.second[stretch->slot], stretch->of(pairs.first[stretch->slot])),
                 std::bind_front(compare, *stretch)};
  });
  return findings;
}

}  // namespace

void diff_trees(Job& job, const std::vector<TreePair>& trees, const std::string& origin,
                const DiffOptions& options, DiffReport& report) {
  Communicator& group = job.group();
  TensorPairs pairs;
  std::optional<SlotShare> share;
  const auto pair_names = [&] {
    if (!(options.atol >= 0 && options.rtol >= 0))
      fail<UsageError>("a tolerance cannot be negative or NaN");
    for (const TreePair& both : trees) compare_forms(both, pairs, report.differences);
    share.emplace(pairs.first, group.rank(), group.size());
    for (std::size_t i = 0; i < pairs.names.size(); ++i) {
      for (const Slot& slot : {pairs.first[i], pairs.second[i]}) {
        job.engine().set_name(*slot.entry, pairs.names[i]);
        require_readable(*slot.entry, pairs.names[i]);
      }
    }
    return origin + digest_of(encode(pairs.names));
  };
  if (!group.agree("comparing names", pair_names))
    fail<UsageError>("a diff needs the same checkpoints and policy on every rank");

  std::atomic<std::int64_t> done = 0;
  const ProgressBoard::Meter meter(group.progress(), "comparing", share->total(),
                                   [&] { return done.load(); });
  const Findings findings = group.reduce(
      "comparing elements",
      [&] {
        return compare_share(job, pairs, *share, {options.atol, options.rtol}, done);
      },
      [](Findings& all, const Findings& later) {
        for (const auto& [pair, found] : later) all[pair].merge(found);
      });
  for (const auto& [pair, found] : findings) {
    report.differences.push_back(
        {pairs.names[pair], Difference::Kind::elements,
         describe_element(pairs.first[pair].entry->dtype, found.elements[0].data()),
         describe_element(pairs.second[pair].entry->dtype, found.elements[1].data()), found.count,
         found.largest,
         boxes_of_range(pairs.first[pair].box, found.index, found.index + 1)[0].offset});
  }
  report.tensors = std::ssize(pairs.names);
}

}  // namespace shardwright
