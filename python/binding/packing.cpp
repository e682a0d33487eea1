// Packs a large plain value straight from Python's objects, so that a save holds it only once.
#include "python/binding/wire.h"
#include "shard/packed_value.h"

namespace shardwright::python {
namespace {

// Writes a value into a Packer. Each method returns false for a value that cannot be packed, which
// includes any subclass of a built-in type. So no Python code of the user's runs meanwhile.
class Describer {
 public:
  Describer(Packer& out, bool with_dicts) : out_(out), with_dicts_(with_dicts) {}

  bool describe(nb::handle value) {
    PyObject* const object = value.ptr();
    if (value.is_none() || PyBool_Check(object) || PyLong_CheckExact(object) ||
        PyFloat_CheckExact(object)) {
      out_.scalar(from_wire(value));
      return true;
    }
    if (PyUnicode_CheckExact(object)) return describe_text(value);
    if (PyBytes_CheckExact(object))
      return describe_bytes(PyBytes_AsString(object), PyBytes_Size(object));
    if (PyList_CheckExact(object)) return describe_items<nb::list>(TreeTag::list, value);
    if (PyTuple_CheckExact(object)) return describe_items<nb::tuple>(TreeTag::tuple, value);
    return with_dicts_ && PyDict_CheckExact(object) && describe_dict(value);
  }

  bool describe_bytes(const char* data, std::size_t size) {
    out_.open_string(TreeTag::bytes, size);
    out_.append({data, size});
    return true;
  }

 private:
  // Asking a str for its UTF-8 would make Python keep a copy for as long as the str lives. So this
  // converts it step by step. Text with a surrogate is left to from_wire().
  static bool stream_utf8(nb::handle text, const ByteSink& sink) {
    constexpr Py_ssize_t kStep = 64 << 10;
    const Py_ssize_t length = PyUnicode_GetLength(text.ptr());
    for (Py_ssize_t at = 0; at < length; at += kStep) {
      const nb::object part = nb::steal(PyUnicode_Substring(text.ptr(), at, at + kStep));
      const nb::object utf8 =
          nb::steal(part.is_valid() ? PyUnicode_AsUTF8String(part.ptr()) : nullptr);
      if (!utf8.is_valid()) {
        PyErr_Clear();
        return false;
      }
      sink({PyBytes_AsString(utf8.ptr()), static_cast<std::size_t>(PyBytes_Size(utf8.ptr()))});
    }
    return true;
  }

  bool describe_text(nb::handle text) {
    std::size_t size = 0;
    if (!stream_utf8(text, [&](std::string_view part) { size += part.size(); })) return false;
    out_.open_string(TreeTag::text, size);
    return stream_utf8(text, [&](std::string_view part) { out_.append(part); });
  }

  template <class Sequence>
  bool describe_items(TreeTag tag, nb::handle value) {
    const auto items = nb::borrow<Sequence>(value);
    if (!out_.open(tag, items.size())) return false;
    for (const nb::handle item : items) {
      if (!describe(item)) return false;
    }
    out_.close(tag);
    return true;
  }

  bool describe_dict(nb::handle value) {
    const auto dict = nb::borrow<nb::dict>(value);
    if (!out_.open(TreeTag::dict, dict.size())) return false;
    for (const auto [key, item] : dict) {
      // Other keys can be distinct in Python and equal in a file, as two NaNs are.
      const bool is_simple = PyUnicode_CheckExact(key.ptr()) || PyLong_CheckExact(key.ptr()) ||
                             PyBytes_CheckExact(key.ptr());
      if (!is_simple || !describe(key) || !describe(item)) return false;
    }
    out_.close(TreeTag::dict);
    return true;
  }

  Packer& out_;
  bool with_dicts_;
};

}  // namespace

std::optional<Handle> pack(nb::handle value, bool with_dicts) {
  PyObject* const object = value.ptr();
  std::optional<Value> packed = Packer::pack([&](Packer& out) {
    Describer describer(out, with_dicts);
    return PyByteArray_CheckExact(object)
               ? describer.describe_bytes(PyByteArray_AsString(object), PyByteArray_Size(object))
               : describer.describe(value);
  });
  if (!packed) return std::nullopt;
  return Handle{*std::move(packed)};
}

}  // namespace shardwright::python
