#pragma once

#include <optional>
#include <span>

#include "formats/store/store.h"
#include "shard/catalog.h"

// Directories of torch.save files that training frameworks write. Each reader takes a directory
// and the names in it, and gives nothing if it is not of its kind.
namespace shardwright {

std::optional<Catalog> open_deepspeed(Store& files, const std::string& directory,
                                      const std::vector<std::string>& names);
/// Megatron-LM's `mp_rank_*` folders.
std::optional<Catalog> open_megatron_ranks(Store& files, const std::string& directory,
                                           const std::vector<std::string>& names);
/// Meta's `consolidated.NN.pth`.
std::optional<Catalog> open_consolidated(Store& files, const std::string& directory,
                                         const std::vector<std::string>& names);

/// The subdirectory that a framework's `latest` file names, or empty if there is no such file.
std::string latest_in(Store& files, const std::string& directory,
                      const std::vector<std::string>& names);

/// Adds what Megatron's `torch_dist` keeps beside a DCP checkpoint, and gives its optimizer state
/// PyTorch's form. Leaves any other DCP catalog as it is.
void complete_torch_dist(Store& files, const std::string& directory, Catalog& catalog);

}  // namespace shardwright
