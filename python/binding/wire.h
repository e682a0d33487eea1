#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <shardwright/value.h>

// State trees as they cross to and from Python; _core.pyi describes the form. All of this needs the
// GIL. The values that result refer to no Python object, so they may be used and destroyed without.
namespace shardwright::python {

namespace nb = nanobind;

/// A tensor of any kind, a hosted module, or a packed value.
struct Handle {
  Value value;
};

Value from_wire(nb::handle wire);
nb::object to_wire(const Value& value);

/// A Python value as a PackedValue, if it is large and plain. A bytearray gives its bytes.
std::optional<Handle> pack(nb::handle value, bool with_dicts);

/// Bytes that are not UTF-8 stand as they do in Python's paths.
nb::str to_text(std::string_view text);
std::string from_text(nb::handle text);
nb::list to_texts(const std::vector<std::string>& texts);
std::vector<std::string> from_texts(nb::handle texts);
nb::tuple to_tuple(const Shape& shape);

void bind_tensors(nb::module_& module);
void bind_groups(nb::module_& module);
void bind_profile(nb::module_& module);
void bind_hosting(nb::module_& module);
void bind_jobs(nb::module_& module);

}  // namespace shardwright::python
