#pragma once

#include <shardwright/value.h>

// A tensor subclass of PyTorch's whose value is made of several tensors, such as codes and scales,
// is stored as a dict of those parts. One more key holds a text that says how they are to be read:
// the class, its settings, and the parts' dtypes and shapes. The parts fit a target only if its
// text is the same. The text is made in python/shardwright/_tensors/parts.py.
namespace shardwright {

inline constexpr const char* kSubclassKey = "__subclass__";
/// Begins the text of one that torch.save has pickled, which lists its attributes for its settings.
inline constexpr const char* kPickledSubclass = "pickled ";

/// The text of a subclass that is stored as its parts. Null for any other value.
inline const std::string* subclass_of(const Value& value) {
  const auto* dict = value.get_if<Dict>();
  const Value* text = dict != nullptr ? dict->find(kSubclassKey) : nullptr;
  return text != nullptr ? text->get_if<std::string>() : nullptr;
}

}  // namespace shardwright
