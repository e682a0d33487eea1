#pragma once

#include "formats/common/format.h"

// Model folders as Transformers saves them: weights in safetensors or torch.save files, perhaps
// with a JSON index, beside a configuration and a tokenizer. hf.cpp reads them. hf_writer.cpp
// writes the weights, and asset_plan.h chooses what goes beside them. Most of that makes sure that
// from_pretrained() will load what was meant, since it only warns of weights that it does not find.
namespace shardwright::hf {

inline constexpr const char* kConfigName = "config.json";
inline constexpr const char* kAdapterConfigName = "adapter_config.json";
inline constexpr const char* kWeightsName = "model.safetensors";
inline constexpr const char* kIndexName = "model.safetensors.index.json";
inline constexpr const char* kPickledWeightsName = "pytorch_model.bin";
inline constexpr const char* kPickledIndexName = "pytorch_model.bin.index.json";

struct WeightPlace {
  std::string tensor;
  std::string file;
};

/// The "weight_map" of an index, in order.
std::vector<WeightPlace> read_weight_map(const File& index);
/// Opens the files that an index lists.
Catalog open_index(Store& files, const File& index);
/// As Format::entry_point.
EntryPoint entry_point(std::string_view name);
/// The index called `name`, and those of the files that it lists that end in `extension`.
CheckpointFiles find_indexed(const Directory& directory, const std::string& name,
                             std::string_view extension);

std::unique_ptr<Writer> make_folder_writer(const WriteRequest& request, const Formats& formats);

}  // namespace shardwright::hf
