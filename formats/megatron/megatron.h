#pragma once

#include "formats/common/format.h"
#include "formats/torch/fields.h"

// Megatron-LM's checkpoints. Three kinds are read: the legacy folders of torch.save files
// (megatron_ranks.cpp), and `torch_dist` and `fsdp_dtensor`, which are DCP with a little more.
// `torch_dist` is also written (megatron_writer.cpp). Start with megatron.cpp.
namespace shardwright::megatron {

inline constexpr const char* kFormatName = "megatron";
/// The file that names a run's newest whole step.
inline constexpr const char* kTrackerName = "latest_checkpointed_iteration.txt";
/// The folder of the checkpoint that is written.
inline constexpr const char* kRelease = "release";
inline constexpr const char* kCommonName = "common.pt";

/// Our own item in the common state, which Megatron passes over. It is a dict of the keys below.
inline constexpr const char* kOwnItem = "shardwright";
/// As in Surroundings.
inline constexpr const char* kArgumentsKey = "arguments";
inline constexpr const char* kConfigKey = "config";
inline constexpr const char* kChangesKey = "changes";
/// TorchDistKeys::second_keys.
inline constexpr const char* kSecondKeysKey = "second_keys";

/// Keeps Megatron's `args` in the catalog's surroundings. The integers and flags among them become
/// the numbers "args.NAME", for policies.
void note_arguments(const frameworks::Field& arguments, Catalog& catalog);
/// Keeps the config.json in our own item there too, and its integers and flags as numbers.
void note_config(const frameworks::Field& own_item, Catalog& catalog);

/// Gives nothing if the directory has no `mp_rank_*` folders.
std::optional<Catalog> open_rank_folders(const OpenContext& context, const Directory& directory);

// These two leave any other DCP catalog as it is.

/// Adds what `torch_dist` keeps beside a DCP checkpoint, and gives its optimizer PyTorch's form.
void complete_torch_dist(Store& files, const std::string& directory, Catalog& catalog);
/// Gives Megatron-FSDP's tensors the model's own names, and its optimizer PyTorch's form.
void complete_fsdp_dtensor(const std::string& directory, Catalog& catalog);

/// For complete_torch_dist(): the optimizer's part.
void nest_optimizer(const frameworks::Field& common, Catalog& catalog);

std::unique_ptr<Writer> make_writer(const WriteRequest& request, const Formats& formats);

}  // namespace shardwright::megatron
