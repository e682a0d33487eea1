#pragma once

#include "runtime/engine/engine.h"

namespace shardwright {

/// The bytes of payload in a file.
std::int64_t payload_size(const FileLayout& layout);

/// Writes bytes `begin` to `end` of a file's payload, counted through its regions, and their
/// checksums. Both bounds move back to a block's start, so adjacent shares never split one.
void write_share(Engine& engine, const FileLayout& layout, std::int64_t begin, std::int64_t end,
                 OutputFile& file, bool sync);

/// Writes the boxes that `boxes_of` picks from each tensor, into a file whose slots are whole
/// tensors without checksums.
void write_boxes(Engine& engine, const FileLayout& layout,
                 const std::function<std::vector<Box>(const Entry&)>& boxes_of, OutputFile& file);

}  // namespace shardwright
