#include "runtime/state/fill/fill.h"

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "runtime/engine/differing_slots.h"
#include "shard/any_tensor.h"
#include "shard/fail.h"

namespace shardwright {
namespace {

// The addresses from a local shard's first byte to its last. Host and GPU share one address space.
struct Footprint {
  std::int64_t begin;
  std::int64_t end;
  const Binding* binding;
  const Tensor* memory;
};

// The bytes from a tensor's first element to the end of its last. With a `pitch`, the axes whose
// strides are multiples of it are left out, which gives the width of the tensor within one row.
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

// The bindings whose memory may overlap another's, each once. Footprints are sorted by address, so
// those that meet form runs.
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

void require_overlaps_agree(Job& job, const std::list<Binding>& bindings, const std::string& path) {
  const std::vector<const Binding*> overlapping = find_overlapping(bindings);
  constexpr std::string_view kComparing = "comparing overlapping tensors";
  if (!job.group().any(kComparing, !overlapping.empty())) return;
  std::vector<SlotPair> pairs;
  std::vector<const Binding*> owners;
  job.group().together(kComparing, [&] {
    for (const Binding* binding : overlapping) {
      job.engine().set_name(*binding->entry, binding->saved_name);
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
