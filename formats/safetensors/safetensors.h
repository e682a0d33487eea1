#pragma once

#include "formats/common/writer.h"

namespace shardwright {

/// Whether a file that starts with `head` is safetensors, whole or not.
bool is_safetensors(std::string_view head);
Catalog open_safetensors(const File& file);
/// Opens the files that a JSON index, such as model.safetensors.index.json, lists.
Catalog open_safetensors_index(Store& files, const File& index);

/// Whether torch.distributed.checkpoint gives this name to a file of one rank's slices.
bool is_rank_safetensors_name(std::string_view name);
/// Joins such files, whose paths are sorted. The format is "dcp".
Catalog open_rank_safetensors(Store& files, const std::vector<std::string>& paths,
                              const std::string& origin);

std::unique_ptr<Writer> make_safetensors_writer(const WriteRequest& request);

}  // namespace shardwright
