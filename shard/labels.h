#pragma once

#include <string_view>

namespace shardwright::profile {

/// What the library is doing, by which a memory profile tells our own allocations apart.
struct Labels {
  std::string_view phase;
  std::string_view tensor;
};

inline constinit thread_local Labels thread_labels;

/// Labels what this thread allocates while it lives. An empty label keeps the outer one. The texts
/// must outlive it.
class Labelled {
 public:
  explicit Labelled(Labels labels) : outer_(thread_labels) {
    if (!labels.phase.empty()) thread_labels.phase = labels.phase;
    if (!labels.tensor.empty()) thread_labels.tensor = labels.tensor;
  }
  Labelled(const Labelled&) = delete;
  Labelled& operator=(const Labelled&) = delete;
  ~Labelled() { thread_labels = outer_; }

 private:
  Labels outer_;
};

}  // namespace shardwright::profile
