#pragma once

namespace shardwright {

/// What is wanted of a step's folder. Any other checkpoint is opened whole, whatever the scope.
enum class StepScope : char {
  whole,    ///< The tree of all its parts.
  model,    ///< That tree with only the key "model". No other part need be readable.
  top,      ///< The checkpoint that the folder itself holds, if there is one. Otherwise `whole`.
  weights,  ///< Likewise, but otherwise what the key "model" has.
};

}  // namespace shardwright
