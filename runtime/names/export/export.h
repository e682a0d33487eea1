#pragma once

#include <string_view>

#include <shardwright/report.h>

#include "shard/catalog.h"

// What a save or a conversion does to a catalog, without a policy, so that other tools can use the
// result: it removes wrappers from names (bare_names.cpp), casts the weights (cast_weights.cpp),
// and checks and reports all casts (conversion_casts.cpp). It reads no payload.
namespace shardwright {

/// Removes wrappers from the dotted keys of each state dict in a tree, from its `_metadata`, and
/// from the names by which optimizers know those parameters. `module` counts as a wrapper only
/// where it starts all of a state dict's keys. A dict in which two keys would become one stays as
/// it is. Returns whether anything changed.
bool remove_wrappers(Value& root);

/// Whether remove_wrappers() would change anything.
bool has_wrappers(const Value& root);

/// Casts the floating-point weights of a catalog's tree. Scalars, optimizer state, per-rank state,
/// and float8 tensors with their scales stay as they are. Routers' biases get no dtype below 32
/// bits.
void cast_weights(Value& root, DType dtype);

/// Throws a MismatchError if a policy has cast a quantised weight of the catalog without its scale.
void require_scales_follow(const Catalog& catalog);

/// Lists in `report` the tensors of `root` that are written in another dtype than they are stored
/// in, and warns of those that are rounded.
void report_casts(const Value& root, SaveReport& report);

/// Adds what has been dequantised and merged in a catalog to a LoadReport or a SaveReport.
template <class Report>
void report_computed(const Catalog& catalog, Report& report) {
  report.dequantized = catalog.dequantized;
  report.merged = catalog.merged;
  report.warnings.insert(report.warnings.end(), catalog.warnings.begin(), catalog.warnings.end());
}

}  // namespace shardwright
