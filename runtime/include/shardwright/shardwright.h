#pragma once

// The whole API, but for <shardwright/mpi.h>, which needs MPI's own header.
#include <shardwright/audit.h>
#include <shardwright/checkpoint.h>
#include <shardwright/checkpointer.h>
#include <shardwright/cuda.h>
#include <shardwright/data_parallel.h>
#include <shardwright/error.h>
#include <shardwright/memory_profile.h>
#include <shardwright/module.h>
#include <shardwright/preemption.h>
#include <shardwright/reshard.h>
#include <shardwright/torch_writer.h>
