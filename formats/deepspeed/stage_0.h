#pragma once

#include "formats/common/payload_reader.h"
#include "formats/torch/fields.h"

namespace shardwright::frameworks {

/// Without ZeRO, a 16-bit model's master weights are inside the optimizer of its one file. Gives
/// `root` those as its "model", and an "optimizer" by parameter name, as ZeRO's stages have. Does
/// nothing if the file has no master weights.
void read_stage_0_masters(PayloadReader& payload, const Field& file, const std::string& directory,
                          Dict& root);

/// The numbers and flags in a dict or in an object's attributes, such as a loss scaler's.
Dict numbers_among(const Field& holder);

}  // namespace shardwright::frameworks
