#pragma once

#include <shardwright/audit.h>

#include "python/binding/wire.h"

// Reports as the arguments of their classes in _reports.py.
namespace shardwright::python {

nb::dict fields_of(const LoadReport& report);
nb::dict fields_of(const SaveReport& report);
nb::tuple fields_of(const Difference& difference);

}  // namespace shardwright::python
