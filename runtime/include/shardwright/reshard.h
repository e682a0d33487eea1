#pragma once

#include <string>
#include <vector>

#include <shardwright/checkpoint.h>

namespace shardwright {

// Moving tensors between ranks, with no files. Every function here is collective: all ranks of the
// group call it, and all return or all throw. Results are new memory on their source's device.

/// The same tensor under another sharding, whose mesh may hold other ranks of the group.
ShardedTensor reshard(const ShardedTensor& tensor, const Sharding& sharding, const Group& group);
/// The whole tensor, on every rank.
Tensor gather(const ShardedTensor& tensor, const Group& group);
/// The whole tensor on `root`, and nothing on the other ranks.
std::optional<Tensor> gather(const ShardedTensor& tensor, const Group& group, int root);
/// Each rank's part of the tensor that `root` passes. Of the other ranks' `whole`, only the device
/// counts.
ShardedTensor scatter(const Tensor& whole, const Sharding& sharding, const Group& group,
                      int root = 0);

/// Does what saving `source` and loading it into `target` would do, through the same policies,
/// wrapper matching, hooks and checks. The two may share memory.
LoadReport copy_state(Dict& target, const Dict& source, const LoadOptions& options = {});
LoadReport copy_state(Stateful& target, Stateful& source, const LoadOptions& options = {});

/// The names of the tensors, buffers included, of which two ranks hold the same part with different
/// bits. The same on every rank. Throws MismatchError if shapes, dtypes or plain values differ.
std::vector<std::string> differing_replicas(const Dict& state, const Group& group);
std::vector<std::string> differing_replicas(Stateful& source, const Group& group);

}  // namespace shardwright
