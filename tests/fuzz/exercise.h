#pragma once

#include <cstdint>
#include <functional>

#include "formats/store/store.h"
#include "shard/catalog.h"

namespace shardwright::test {

/// Runs `action`, which may throw one of the library's errors, but nothing else, and no message
/// with a control character.
void tolerate_errors(const std::function<void()>& action);
/// Reads both ends of each tensor through the engine.
void read_entries(Store& files, const Catalog& catalog);
/// Opens a checkpoint and reads it, under tolerate_errors().
void exercise(Store& files, const std::string& path);

/// What a target does with one input.
void fuzz(std::string_view input);

}  // namespace shardwright::test
