#pragma once

#include "formats/common/writer.h"

// States under whose names from_pretrained() would not find the weights. It would only warn of
// that, and go on with random ones. Each refusal is a UsageError, which `whole_snapshot` waives.
namespace shardwright::hf {

void refuse_snapshot(const WriteRequest& request);
/// Refuses PEFT's names, if one of them contains `mark`.
void refuse_adapters(const WriteRequest& request, const std::vector<NamedEntry>& tensors,
                     std::string_view mark);
void refuse_averaged_model(const WriteRequest& request, const std::vector<NamedEntry>& tensors);

// The options that settle a refusal, as the caller spells them.
std::string_view assets_option();
std::string whole_snapshot_option();

}  // namespace shardwright::hf
