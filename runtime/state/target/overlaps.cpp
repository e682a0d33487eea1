#include "runtime/state/target/overlaps.h"

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "runtime/engine/differing_slots.h"
#include "shard/any_tensor.h"
#include "shard/dtype_traits.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

// A stride and a size.
using StridedAxis = std::pair<std::int64_t, std::int64_t>;

// Marks the offset of each element in turn, and says whether one was marked before.
bool revisits(std::span<const StridedAxis> axes, std::int64_t offset, std::vector<bool>& seen) {
  if (axes.empty()) {
    const bool was_seen = seen[offset];
    seen[offset] = true;
    return was_seen;
  }
  const auto [stride, size] = axes.back();
  for (std::int64_t i = 0; i < size; ++i) {
    if (revisits(axes.first(axes.size() - 1), offset + i * stride, seen)) return true;
  }
  return false;
}

bool overlaps_itself(const Tensor& tensor) {
  if (tensor.numel() == 0 || tensor.is_contiguous()) return false;
  std::vector<StridedAxis> axes;
  for (std::size_t d = 0; d < tensor.shape().size(); ++d) {
    if (tensor.shape()[d] > 1) axes.emplace_back(tensor.strides()[d], tensor.shape()[d]);
  }
  std::ranges::sort(axes);
  // Slices and transposes end here: each axis steps over all that the finer ones reach.
  bool is_nested = true;
  std::int64_t reach = 1;
  for (const auto& [stride, size] : axes) {
    is_nested = is_nested && stride >= reach;
    reach += stride * (size - 1);
  }
  if (is_nested) return false;
  std::vector<bool> seen(reach);
  return revisits(axes, 0, seen);
}

// The addresses from a local shard's first byte to its last. Host and GPU share one address space.
struct Footprint {
  std::int64_t begin;
  std::int64_t end;
  const Binding* binding;
  const Tensor* memory;
};

// In bytes, along the axes whose strides are no multiple of `pitch`, or along all if that is 0.
std::int64_t reach_of(const Tensor& tensor, std::int64_t pitch = 0) {
  const std::int64_t size = size_of(tensor.dtype());
  std::int64_t reach = size;
  for (std::size_t d = 0; d < tensor.shape().size(); ++d) {
    const std::int64_t stride = tensor.strides()[d] * size;
    if (pitch == 0 || stride % pitch != 0) reach += stride * (tensor.shape()[d] - 1);
  }
  return reach;
}

// Whether they are different columns of one matrix, whose footprints meet though no element does.
bool are_columns(std::span<const Footprint> cluster) {
  const Tensor& first = *cluster.front().memory;
  if (first.strides().empty()) return false;
  const std::int64_t pitch = std::ranges::max(first.strides()) * size_of(first.dtype());
  if (pitch == 0) return false;
  std::vector<std::pair<std::int64_t, std::int64_t>> columns;
  for (const Footprint& footprint : cluster) {
    const std::int64_t start = (footprint.begin - cluster.front().begin) % pitch;
    columns.emplace_back(start, start + reach_of(*footprint.memory, pitch));
  }
  std::ranges::sort(columns);
  const auto meet = [](const auto& left, const auto& right) { return left.second > right.first; };
  return std::ranges::adjacent_find(columns, meet) == columns.end() &&
         columns.back().second <= pitch;
}

// In the order of the bindings' addresses, each once.
std::vector<const Binding*> find_overlapping(const std::list<Binding>& bindings) {
  std::vector<Footprint> footprints;
  footprints.reserve(bindings.size());
  for (const Binding& binding : bindings) {
    // A hook that has seen a tensor loaded is free to change it.
    if (binding.tied_to != nullptr || binding.is_loaded) continue;
    for_each_local_shard(binding.destination(), [&](const Box& box, const Tensor& memory) {
      const auto begin = reinterpret_cast<std::intptr_t>(memory.data());
      if (!box.empty()) footprints.push_back({begin, begin + reach_of(memory), &binding, &memory});
    });
  }
  std::ranges::sort(footprints, {}, &Footprint::begin);

  std::vector<const Binding*> found;
  for (auto first = footprints.begin(); first != footprints.end();) {
    auto last = first;
    for (std::int64_t end = first->end; last != footprints.end() && last->begin < end; ++last)
      end = std::max(end, last->end);
    const std::span<const Footprint> cluster(first, last);
    if (cluster.size() > 1 && !are_columns(cluster)) {
      for (const Footprint& footprint : cluster) found.push_back(footprint.binding);
    }
    first = last;
  }
  std::ranges::sort(found);
  found.erase(std::unique(found.begin(), found.end()), found.end());
  return found;
}

}  // namespace

void require_distinct_elements(const Tensor& target, const std::string& name) {
  if (overlaps_itself(target))
    fail<UsageError>("cannot load into {}: its elements share memory", quote(name));
}

void require_overlaps_agree(Job& job, const std::list<Binding>& bindings, const std::string& path) {
  const std::vector<const Binding*> overlapping = find_overlapping(bindings);
  constexpr std::string_view kComparing = "comparing overlapping tensors";
  if (!job.group().any(kComparing, !overlapping.empty())) return;
  std::vector<SlotPair> pairs;
  std::vector<const Binding*> owners;
  job.group().together(kComparing, [&] {
    for (const Binding* binding : overlapping) {
      const EntryPtr loaded = entry_of(binding->destination());
      for_each_local_shard(binding->destination(), [&](const Box& box, const Tensor&) {
        pairs.push_back({loaded, binding->entry, box});
        owners.push_back(binding);
      });
    }
  });
  const std::vector<bool> differs = find_differing(job, pairs);
  job.group().together(kComparing, [&] {
    for (std::size_t i = 0; i < pairs.size(); ++i) {
      if (!differs[i]) continue;
      fail<MismatchError>(
          "{}: {} shares memory with another tensor of the target, and the checkpoint has "
          "different values for the two; give each its own memory, or `keep` one",
          printable(path), quote(owners[i]->name));
    }
  });
}

}  // namespace shardwright
