#pragma once

#include "formats/common/writer.h"

// From the names in a GPTModel's state dict to the keys that its `sharded_state_dict()` asks a
// `torch_dist` checkpoint for. Experts are stacked on a leading axis, and so are layers that are
// all alike. Each module that may be Transformer Engine's also asks for an object, its extra state.
namespace shardwright::megatron {

struct KeyedTensor {
  /// One tensor of the model, and its position on the leading axes.
  struct Part {
    Shape index;
    EntryPtr entry;
  };

  std::string key;
  /// The sizes of the leading axes.
  Shape counts;
  std::vector<Part> parts;
};

struct TorchDistKeys {
  std::vector<KeyedTensor> tensors;
  std::vector<std::string> extra_states;
  /// Megatron's local layers ask for some norms under other keys than Transformer Engine's do, so
  /// `tensors` has those twice. This gives Transformer Engine's key for each such local one.
  Dict second_keys;
  std::int64_t layers = 0;
  bool has_output_layer = false;
  bool stacks_layers = false;
  std::vector<std::string> warnings;
};

/// Refuses a state that is not the whole weights of such a model, since Megatron would pass over
/// what it does not know.
TorchDistKeys torch_dist_keys(const WriteRequest& request);

/// Refuses weights that are less than the model of `config`, which is the text of a config.json.
/// If that is empty, it goes by the arguments of the source's run.
void require_described_model(const WriteRequest& request, const TorchDistKeys& keys,
                             const std::string& config);

}  // namespace shardwright::megatron
