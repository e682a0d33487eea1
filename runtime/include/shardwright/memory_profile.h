#pragma once

#include <cstdint>
#include <memory>
#include <string>

namespace shardwright {

namespace profile {
class Scope;
}  // namespace profile

/// The options of a MemoryProfile.
struct MemoryProfileOptions {
  /// The report is written at once when the process and its children hold more than this many
  /// resident bytes, counting what they held before the scope. The program goes on. 0 is no limit.
  std::int64_t limit = 0;
};

/// What one process did with memory inside a scope, in bytes.
struct MemoryUse {
  /// The most that was allocated, not yet freed, and touched.
  std::int64_t peak = 0;
  /// The same with the pages that were never touched.
  std::int64_t peak_allocated = 0;
  /// The kernel's counts, above their levels at the start: anonymous and shared memory, and files.
  std::int64_t peak_resident = 0;
  std::int64_t peak_file_mapped = 0;
  /// What child processes held and did not share.
  std::int64_t peak_children = 0;
  /// Shardwright's own tensors and buffers on GPUs.
  std::int64_t peak_device = 0;
  /// What each step leaves behind once the warm-up is over; 0 unless the growth is steady.
  std::int64_t growth_per_step = 0;
  /// How often step() was called.
  std::int64_t steps = 0;
};

/// Profiles what all threads allocate for as long as it lives, and writes a report into `folder`.
/// A process may have one at a time. No call is collective: ranks that a launcher started, and that
/// are given one shared folder, appear in one report. One thread at a time may use it.
class MemoryProfile {
 public:
  /// Throws IoError if the folder cannot be written, and Error if allocations cannot be seen or the
  /// profiler's module, libshardwright_profile.so, cannot be loaded.
  explicit MemoryProfile(const std::string& folder, const MemoryProfileOptions& options = {});
  MemoryProfile(const MemoryProfile&) = delete;
  MemoryProfile& operator=(const MemoryProfile&) = delete;
  /// Finishes, also during an exception. A failure to write goes to the standard error.
  ~MemoryProfile();

  /// Marks the end of one iteration.
  void step();
  /// Ends the scope and writes the report. Later calls return the same numbers.
  MemoryUse finish();

 private:
  std::shared_ptr<profile::Scope> scope_;
  int exceptions_at_start_;
};

}  // namespace shardwright
