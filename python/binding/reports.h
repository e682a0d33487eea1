#pragma once

#include <shardwright/checkpoint.h>

#include "python/binding/wire.h"
#include "runtime/jobs/diff/diff.h"

// Reports as instances of their classes in python/shardwright/_reports.py. These need the GIL.
namespace shardwright::python {

nb::object to_python(const LoadReport& report);
nb::object to_python(const SaveReport& report);
/// An asynchronous save has no report yet, and stands for itself.
inline nb::object to_python(const PendingSave& pending) { return nb::cast(pending); }
nb::list to_python(const std::vector<DescribedDifference>& differences);

}  // namespace shardwright::python
