#pragma once

#include <functional>

#include "formats/common/writer.h"

namespace shardwright::hf {

/// The files that an export writes beside its weights.
struct AssetPlan {
  /// The names of those that are copied, sorted, and the folder that has them.
  std::vector<std::string> copied;
  std::string folder;
  /// The text of those that are made, by name.
  std::map<std::string, std::string> made;
  std::vector<std::string> warnings;
};

/// Refuses the destination for holding these files, if there are any.
using RefuseBeside = std::function<void(const std::vector<std::string>& names)>;

/// For a destination in which the sorted names `staying` are no part of an old checkpoint. Throws
/// if from_pretrained() would not find `tensors`, or would build another model around them.
AssetPlan plan_assets(Store& files, const WriteRequest& request,
                      const std::vector<NamedEntry>& tensors,
                      const std::vector<std::string>& staying, const RefuseBeside& refuse_beside);

/// Whether the request is for the folder of a live model's PEFT adapter.
bool is_adapter_export(const WriteRequest& request);

/// Whether there is a model's configuration at `path`. Many programs keep settings of their own in
/// a config.json.
bool is_model_config(Store& files, const std::string& path);

}  // namespace shardwright::hf
