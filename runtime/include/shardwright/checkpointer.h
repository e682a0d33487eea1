#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <shardwright/checkpoint.h>

namespace shardwright {

class Run;

struct CheckpointerOptions {
  Group group;
  /// How many of the newest steps stay after a save; 0 keeps all.
  int keep = 0;
  /// Steps that are a multiple of this stay too; 0 for none. Needs `keep`.
  std::int64_t keep_every = 0;
  std::int64_t memory = 0;
  int threads = 0;

  /// A directory on each host's own disk or tmpfs, at the same path on all. Steps are then saved
  /// there, and only some are drained to the run folder, in the background. The rest needs it.
  std::string local;
  /// On how many hosts each shard is kept; 2 unless given. Fewer hosts is a UsageError.
  std::optional<int> copies;
  /// Multiples of this are drained; 0 for none. So are those of `keep_every`, and any step that is
  /// saved once a Preemption has had its signal. Unless given, the newest step is drained whenever
  /// no other drain is under way.
  std::optional<std::int64_t> durable_every;
  /// How many of the newest steps stay on the hosts; 2 unless given. `keep` is for the run folder.
  std::optional<int> keep_local;
};

struct ResumeOptions {
  /// This step and no other, rather than the newest whole one.
  std::optional<std::int64_t> step;
  /// For the run's own steps. May differ from rank to rank, as `init_policy` may.
  Policy policy;
  /// A checkpoint in any format, to load if the run has no step yet.
  std::string init_from;
  /// The key of the state that `init_from` fills, such as "model"; empty for the whole state.
  std::string init_into;
  Policy init_policy;
};

struct Resumption {
  struct PassedOver {
    std::int64_t step = 0;
    std::string reason;
  };

  /// Nothing on a first start.
  std::optional<std::int64_t> step;
  /// What was loaded: a step, `init_from`, or empty for nothing.
  std::string path;
  /// Steps that were damaged, newest first. The report's warnings tell of them too.
  std::vector<PassedOver> passed_over;
  LoadReport report;
};

/// Numbered steps in a run folder that all ranks share, and with `local` on the hosts' own disks. A
/// handle, for one thread at a time. Every call but the constructor is collective. Destroying it
/// does not wait for a save or a drain, or stop one.
class Checkpointer {
 public:
  /// Touches no file. The first save makes the folder. A relative path is resolved now.
  explicit Checkpointer(const std::string& folder, const CheckpointerOptions& options = {});

  /// Loads the newest step that is not damaged, and changes no file. A step that does not fit
  /// `state` is a MismatchError, one that cannot be reached an IoError, and steps that are all
  /// damaged a FormatError. A folder with other checkpoints but no step is a UsageError.
  Resumption resume(Dict& state, const ResumeOptions& options = {});

  /// Publishes a step. Once that is on the disk, it sets aside the steps that this job has gone
  /// back before, and removes those that are not to be kept.
  SaveReport save(std::int64_t step, const Dict& state);
  /// The same behind the caller's back; see async_save() in <shardwright/checkpoint.h>.
  PendingSave async_save(std::int64_t step, const Dict& state);
  /// Waits for the pending saves of the group and of the folder, and for the drains, and throws
  /// their error. Any thread may call it, at any time.
  void wait();
  /// Drains the step that was last saved or resumed, or else the run's newest, and waits. Call it
  /// after a run's last save. Without `local`, it only waits.
  void drain();

  /// The published steps, and the local ones that are whole on these hosts, oldest first.
  std::vector<std::int64_t> steps() const;

 private:
  std::shared_ptr<Run> run_;
};

}  // namespace shardwright
