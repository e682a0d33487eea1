#pragma once

#include <chrono>
#include <memory>

#include <shardwright/tensor.h>

namespace shardwright {

class Communicator;

/// The ranks that take part in collective calls. A handle; one thread at a time may use a group,
/// and every rank must make its collective calls in the same order. To make one from an MPI
/// communicator, see <shardwright/mpi.h>. Host memory moves by MPI, and device memory by NCCL.
class Group {
 public:
  /// This process alone. Never starts MPI.
  Group();
  /// Collective. All the ranks that mpirun, mpiexec or srun started, initialising MPI if nobody has
  /// (and then finalising it at exit). It is this process alone if no launcher started it, if it
  /// was typed into a task's interactive shell, or if SHARDWRIGHT_ALONE is 1. Throws UsageError if
  /// no MPI suits the launcher, or if MPI joins up fewer ranks than the launcher started.
  static Group world();

  int rank() const;
  int size() const;

  /// How long a rank may show no progress in a collective call before the job is ended with a
  /// message that names it. The default is 10 minutes.
  void set_timeout(std::chrono::milliseconds timeout) const;

  /// Collective. Returns once every rank has entered.
  void barrier() const;
  /// Collective. Gives every rank the values that `root` has. The tensor must be contiguous.
  void broadcast(const Tensor& tensor, int root = 0) const;
  /// Collective. Replaces a contiguous float32, float64, int32 or int64 tensor by its sum over the
  /// ranks.
  void all_reduce(const Tensor& tensor) const;

  /// Opaque to users.
  explicit Group(std::shared_ptr<Communicator> communicator);
  Communicator& communicator() const { return *communicator_; }

 private:
  std::shared_ptr<Communicator> communicator_;
};

namespace detail {
Group group_from_mpi_handle(int handle);
}  // namespace detail

}  // namespace shardwright
