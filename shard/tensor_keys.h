#pragma once

#include <shardwright/value.h>

// A tensor that is a dict's key, as in the state of a pickled optimizer object, would have no name,
// and so be neither read nor written. Such a dict stands in a state tree as the inert record of the
// call `dict([(key, value), ...])`, in which every tensor has a name.
namespace shardwright {

/// `dict`, or its record if a key holds a tensor. Throws FormatError if the record, at this level
/// of a tree, would be nested too deeply.
Value without_tensor_keys(Dict dict, int depth = 0);

/// If `record` stands for such a dict, its items as tuples of two; or else null.
const List* pairs_with_tensor_keys(const Object& record);

}  // namespace shardwright
