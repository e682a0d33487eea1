#pragma once

#include <shardwright/shardwright.h>

namespace sw = shardwright;

/// A network of two layers that learns a wave over the plane. Its parameters are ShardedTensors,
/// cut by rows over the group, on `device`. To stay short, the arithmetic is always on the host.
std::shared_ptr<sw::Module> make_network(const sw::Group& group, sw::Device device);

/// Collective. Draws the batch of `step`, which is the same on any number of ranks, and returns its
/// loss. `gradients` gets this rank's estimate of each whole gradient, on the parameter's device
/// and under the parameter's name; their mean over the ranks is the batch's gradient. `samples`
/// counts those that this rank has worked on.
double backward(const sw::Module& network, std::int64_t step, const sw::Group& group,
                sw::Dict& gradients, std::int64_t& samples);
