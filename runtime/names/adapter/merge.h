#pragma once

#include "runtime/names/adapter/adapter.h"
#include "runtime/names/syntax/numbers.h"

namespace shardwright {

/// Whether the catalog has the weights that the adapter updates, under names that fit its own.
bool has_weights_for(const Adapter& adapter, Catalog& catalog);

/// Whether a layout rule has made any tensor that the adapter changes.
bool has_rearranged_weights_of(const Adapter& adapter, Catalog& catalog);

/// Makes the catalog's weights compute what the model does with the adapter. If it throws a
/// MismatchError, the catalog is as it was. With `may_add`, a module that the adapter has whole
/// need not be in the catalog: the caller has a target to check that against.
void merge_adapter(const Adapter& adapter, Catalog& catalog, ReadConfig read_config, bool may_add);

}  // namespace shardwright
