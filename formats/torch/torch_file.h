#pragma once

#include <string_view>

#include "formats/store/store.h"
#include "shard/catalog.h"

// The files of torch.save, in its three forms (container.h), alone or one for each rank. Reading
// goes from the container to a pickle's graph, and from there to a state tree (state_tree.h);
// archive_writer.h goes the other way. DCP and the frameworks' layouts are built from these.
namespace shardwright {

/// Whether a file that starts with `head` (its first 512 bytes, or all of it) is a zip, a legacy
/// torch.save stream or the still older tar form.
bool is_torch_file(std::string_view head);

/// Reads a torch.save file's structure. The format is "torch" or "torch-legacy". TorchScript and
/// archives of other programs are FormatErrors that say what the file is. ShardedTensors and
/// DTensors are RankParts. The file's annex, if any, is not applied but put into `annex`.
/// For a file that is no torch.save file at all, the error says what it is instead.
Catalog open_torch_file(const File& file, std::string* annex = nullptr);

}  // namespace shardwright
