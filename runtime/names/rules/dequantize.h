#pragma once

#include "runtime/names/rules/rule.h"

namespace shardwright {

/// What a target has under the name of a quantised weight.
enum class WeightPlace {
  for_stored,  ///< It takes the weight as it is stored.
  for_values,  ///< It has a floating-point tensor there, and no place for the scale.
  unknown,     ///< It has no such name, but holds nothing that is quantised.
};

/// `weight` is the name that the values would have.
using PlaceOf = std::function<WeightPlace(const std::string& weight, const std::string& scale)>;

/// The rule that a load applies by itself. It dequantises the weights that the target cannot take
/// as they are, straight to the dtypes that they are read in, if config.json states their scheme.
RulePtr dequantize_for_target(PlaceOf place_of);

}  // namespace shardwright
