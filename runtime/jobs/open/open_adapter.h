#pragma once

#include <optional>

#include "runtime/engine/job.h"
#include "runtime/names/adapter/adapter.h"

namespace shardwright {

/// Collective. Opens a PEFT adapter's folder, or its file of weights. An empty path stands for no
/// adapter, which all ranks must then give.
std::optional<Adapter> open_adapter(Job& job, const std::string& path);

}  // namespace shardwright
