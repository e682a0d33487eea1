#pragma once

#include "runtime/jobs/write/write_job.h"

namespace shardwright {

/// The bytes that a box takes in staging memory, where each starts on a cache line.
std::int64_t room_for(const Shape& shape, DType dtype);

/// Makes `staging` at least `size` bytes long. What it held is lost if it grows.
void grow_staging(Tensor& staging, std::int64_t size);

/// Copies what `rank` is to write into `staging`, which grows if it must, and points the request
/// there. With `whole_replicas`, that includes every replicated tensor.
void stage(WriteRequest& request, int rank, bool whole_replicas, Engine& engine, Tensor& staging);

}  // namespace shardwright
