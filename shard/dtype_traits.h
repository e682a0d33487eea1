#pragma once

#include <optional>

#include <shardwright/dtype.h>

namespace shardwright {

/// The dtype with this stored number, if there is one.
std::optional<DType> dtype_from_code(std::uint64_t code);
/// Whether the engine can convert between the two. Packed and raw-bit types convert to nothing.
bool can_cast(DType from, DType to);
/// Whether every value of `from` is also a value of `to`.
bool cast_is_exact(DType from, DType to);
/// Whether a load makes this cast without a rule: it changes no value, or only rounds a float.
bool cast_is_implicit(DType from, DType to);
bool has_infinities(DType dtype);
/// The type of a complex number's parts; any other dtype itself.
DType component_of(DType dtype);

}  // namespace shardwright
