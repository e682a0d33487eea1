#include "runtime/names/export/export.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include <shardwright/error.h>

#include "runtime/names/advice/name_groups.h"
#include "runtime/names/scales/scaled_weights.h"
#include "shard/dtype_traits.h"
#include "shard/tree.h"

namespace shardwright {

void require_scales_follow(const Catalog& catalog) {
  if (catalog.scaled_weights.empty()) return;
  std::vector<std::string> written;
  walk(catalog.root, [&](const std::string& name, const Value&) {
    written.push_back(name);
    return true;
  });
  std::vector<NamedEntry> narrow;
  std::vector<NamedEntry> wide;
  for (NamedEntry& tensor : stored_tensors(catalog.root))
    (size_of(tensor.entry->dtype) == 1 ? narrow : wide).push_back(std::move(tensor));
  // Readers take a weight of a wide dtype for a finished one, even if its scales lie beside it.
  for (const std::string& complaint : {find_cast_without_scales(catalog, wide, {}),
                                       find_cast_without_scales(catalog, narrow, written)}) {
    if (!complaint.empty()) throw MismatchError(complaint);
  }
}

void report_casts(const Value& root, SaveReport& report) {
  std::vector<std::string> rounded;
  for (const auto& [name, entry] : stored_tensors(root)) {
    const Conversion conversion = conversion_of(*entry);
    const std::span<const DType> dtypes = conversion.dtypes();
    if (dtypes.size() == 1) continue;
    const bool narrows =
        !std::ranges::all_of(dtypes, [&](DType dtype) { return cast_is_exact(dtypes[0], dtype); });
    report.cast.push_back({name, dtypes[0], entry->dtype, narrows});
    if (narrows) rounded.push_back(name);
  }
  if (rounded.empty()) return;
  const std::string warning =
      fmt::format("rounded to a narrower dtype: {}", fmt::join(summarise_names(rounded, 3), "; "));
  // Matching against `like` may have said the same of some of them.
  std::erase_if(report.warnings, [](const std::string& earlier) {
    return earlier.starts_with("rounded to a narrower dtype: ");
  });
  report.warnings.push_back(warning);
}

}  // namespace shardwright
