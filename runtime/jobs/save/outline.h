#pragma once

#include <string>

#include <shardwright/value.h>

namespace shardwright {

/// Equal for two flattened states of one rank if they differ only in their plain values, and in
/// their tensors' elements and addresses. It is never sent or stored.
std::string outline_of(const Value& state);

}  // namespace shardwright
