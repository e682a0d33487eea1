#pragma once

// The extension module `shardwright._core`, which only the Python package calls. It converts
// arguments and results, and releases the GIL around the runtime's jobs. Whatever needs to know
// PyTorch or NumPy is done in Python, so one build serves any version of those. It may use every
// layer of the library. python/shardwright/_core.pyi lists what it offers. Start with wire.h, for
// how a state crosses, and with call.h, for how errors and Ctrl-C do. Then read jobs.cpp.

#include <string>

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

namespace shardwright::python {

namespace nb = nanobind;

/// Names and paths need not be UTF-8. Other bytes cross as surrogates, as in Python's own paths.
constexpr const char* kBadBytes = "surrogateescape";

// Each adds the classes and functions of one source file to the module.
void bind_tensors(nb::module_& module);
void bind_groups(nb::module_& module);
void bind_profile(nb::module_& module);
void bind_hosting(nb::module_& module);
void bind_jobs(nb::module_& module);
void bind_open_checkpoint(nb::module_& module);

}  // namespace shardwright::python

/// Takes the place of <nanobind/stl/string.h>, which refuses bytes that are not UTF-8.
template <>
struct nanobind::detail::type_caster<std::string> {
  NB_TYPE_CASTER(std::string, const_name("str"))

  bool from_python(handle text, std::uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    const auto encoded = steal<bytes>(
        PyUnicode_AsEncodedString(text.ptr(), "utf-8", shardwright::python::kBadBytes));
    if (encoded.is_valid()) {
      value.assign(encoded.c_str(), encoded.size());
    } else {
      PyErr_Clear();
    }
    return encoded.is_valid();
  }

  static handle from_cpp(const std::string& text, rv_policy /*policy*/,
                         cleanup_list* /*cleanup*/) noexcept {
    return PyUnicode_DecodeUTF8(text.data(), std::ssize(text), shardwright::python::kBadBytes);
  }
};
