#pragma once

#include <optional>
#include <vector>

#include <shardwright/box.h>

// An optimizer that has no names lists its state by position. If the layers of a model are declared
// in another order, the positions change, though the weights still match by name.
namespace shardwright {

/// A parameter of the target's optimizer.
struct OrderedParameter {
  std::size_t group = 0;
  /// Null if it is not known.
  const Shape* shape = nullptr;
  /// Where it comes in the target's model and in the checkpoint's, if both have it.
  struct Places {
    std::size_t in_target = 0;
    std::size_t in_file = 0;
  };
  std::optional<Places> places;
};

/// A position of the saved optimizer.
struct SavedPosition {
  std::size_t group = 0;
  bool has_state = false;
  /// The shapes of the tensors in its state, without the scalars.
  std::vector<Shape> shapes;
};

/// Whether some of the parameters come in another order in the checkpoint's model.
bool is_reordered(const std::vector<OrderedParameter>& parameters);

/// For reordered parameters, the saved position of each. The saved optimizer either listed them as
/// the target's does, or followed the order of its own model. Returns nothing unless the shapes of
/// the saved state rule out all of those orders but one.
std::optional<std::vector<std::size_t>> find_saved_positions(
    const std::vector<OrderedParameter>& parameters, const std::vector<SavedPosition>& saved);

}  // namespace shardwright
