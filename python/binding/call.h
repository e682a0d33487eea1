#pragma once

#include <functional>

#include <shardwright/group.h>

#include "python/binding/wire.h"

namespace shardwright::python {

/// A group, and the timeout of one call on it.
struct Caller {
  Group group;
  std::optional<double> timeout;
};

/// Runs collective `work` without the GIL, and with Ctrl-C heard. If it fails because Python code
/// on this rank raised an exception, that very exception comes out.
void without_python(const Caller& caller, const std::function<void()>& work);

/// Within such work: runs `callback` with the GIL. What Python raises becomes an Error, which the
/// other ranks can be told of.
void with_python(const std::function<void()>& callback);

/// Has the warnings of asynchronous saves logged, at the end of the call that waits for them.
void log_warnings_of_saves();

/// Makes the library's errors come out as the classes in _errors.py.
void translate_errors();

}  // namespace shardwright::python
