#include "formats/hf/config_changes.h"

#include <algorithm>

#include "formats/hf/model_config.h"
#include "shard/computation.h"
#include "shard/fail.h"

namespace shardwright::hf {

bool is_quantized(const std::string& config) {
  return config.find("\"quantization_config\"") != std::string::npos;
}

std::string config_with_changes(const WriteRequest& request, const std::vector<NamedEntry>& tensors,
                                std::string config, bool is_from_elsewhere) {
  for (const auto& [key, value] : request.catalog.surroundings.changes) {
    config =
        config_with(config, key, value.is<bool>() ? fmt::to_string(value.as<bool>()) : repr(value));
  }
  if (!is_quantized(config)) return config;
  const auto quantized = std::ranges::find_if(tensors, [](const NamedEntry& tensor) {
    const Entry& entry = *tensor.entry;
    return entry.shape.size() > 1 && !is_computable(entry.dtype) && size_of(entry.dtype) <= 4 &&
           entry.dtype != DType::boolean;
  });
  const std::vector<std::string>& dequantized = request.catalog.dequantized;
  if (quantized != tensors.end() && !dequantized.empty()) {
    fail<UsageError>(
        "{}: {} is dequantised and {} is not, but config.json can only say one for both. "
        "Dequantise all, or choose another format",
        printable(request.path), quote(dequantized[0]), quote(quantized->name));
  }
  // Some quantisers keep wide weights beside their scales.
  const bool has_scales = std::ranges::any_of(tensors, [](const NamedEntry& tensor) {
    return last_component(tensor.name).starts_with("weight_") || tensor.name.ends_with("scales");
  });
  const bool names_a_scheme = config.find("\"quant_method\"") != config.npos;
  const bool is_stale =
      !dequantized.empty() || (is_from_elsewhere && names_a_scheme && !has_scales);
  return quantized == tensors.end() && is_stale ? config_with(config, "quantization_config", "")
                                                : config;
}

}  // namespace shardwright::hf
