#pragma once

#include "formats/torch/fields.h"

// Megatron-LM's checkpoints, which are only read: the legacy folders of torch.save files
// (megatron_ranks.cpp), and `torch_dist`, which is DCP with a little more (torch_dist.cpp).
namespace shardwright {

/// Notes the integers and flags among Megatron's `args` as "args.NAME", for policies.
void note_megatron_arguments(const frameworks::Field& arguments, Catalog& catalog);

/// Adds what `torch_dist` keeps beside a DCP checkpoint, and gives its optimizer state PyTorch's
/// form. Leaves any other DCP catalog as it is.
void complete_torch_dist(Store& files, const std::string& directory, Catalog& catalog);

}  // namespace shardwright
