#pragma once

#include <shardwright/value.h>

#include "python/binding/binding.h"

// State trees as they cross to and from Python. python/shardwright/_values/wire.py describes the
// form, which is called a wire. All of this needs the GIL. The values that result refer to no
// Python object, so they may be used and destroyed without it.
namespace shardwright::python {

/// What Python passes around unopened: a tensor of any kind, a hosted module, or a packed value.
struct Handle {
  Value value;
};

Value from_wire(nb::handle wire);
nb::object to_wire(const Value& value);

/// A Python value as a PackedValue, if it is large and plain. A bytearray gives its bytes.
std::optional<Handle> pack(nb::handle value, bool with_dicts);

/// For text that the user gave. Where a std::string argument would only fail to match, this raises
/// Python's own error, which says what is wrong with the text.
std::string from_text(nb::handle text);
nb::tuple to_tuple(const Shape& shape);

}  // namespace shardwright::python
