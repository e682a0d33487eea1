#pragma once

#include <map>
#include <optional>
#include <string>

#include "shard/catalog.h"

namespace shardwright {

/// A scheme of quantisation that can be undone.
struct Quantization {
  enum class Method { float8, mxfp4 };

  Method method = Method::float8;
  /// The rows and columns that share a float8 weight's scale. Empty if a scale is a whole tensor's,
  /// or a channel's.
  Shape block;
  /// Whether only matrices are known to have their scales in the order of their dimensions.
  bool takes_only_matrices = false;
};

/// The scheme that the `quantization_config` of a config.json states, or nothing if it has none.
/// Throws a UsageError that names any other scheme.
std::optional<Quantization> quantization_in(const std::map<std::string, ConfigValue>& config);

/// Whether a scheme stores values in this dtype that need a scale.
bool is_float8_code(DType dtype);

/// The values that `codes` and `scales` stand for. `has_default_dtype` is as in Computation. Throws
/// a UsageError, which names no tensor, if the two do not fit the scheme.
EntryPtr dequantized_entry(const Quantization& scheme, const EntryPtr& codes,
                           const EntryPtr& scales, DType dtype, bool has_default_dtype);

}  // namespace shardwright
