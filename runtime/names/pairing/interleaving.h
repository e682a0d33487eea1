#pragma once

#include <optional>
#include <vector>

#include "runtime/names/pairing/parameter_order.h"

namespace shardwright {

/// For a saved optimizer each of whose groups lists its parameters in the model's order, as one
/// does that sets the biases apart: the saved position of each of the model's parameters, which
/// have these `shapes`. Nothing unless the shapes of the saved state allow exactly one way to deal
/// the parameters out to the groups.
std::optional<std::vector<std::size_t>> find_only_interleaving(
    const std::vector<const Shape*>& shapes, const std::vector<SavedPosition>& saved);

}  // namespace shardwright
