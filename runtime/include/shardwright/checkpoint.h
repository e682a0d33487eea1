#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <shardwright/group.h>
#include <shardwright/policy.h>
#include <shardwright/report.h>
#include <shardwright/value.h>

namespace shardwright {

class BackgroundSave;

// Every function here is collective over its options' group: all ranks call it, and all return or
// all throw. None keeps a reference to its arguments.

/// What a `memory` of 0 stands for: for paths, and for a job with a URL, which needs many more
/// requests in flight.
inline constexpr std::int64_t kDefaultMemory = std::int64_t{32} << 20;
inline constexpr std::int64_t kDefaultRemoteMemory = std::int64_t{128} << 20;

/// How load() and read() work.
struct LoadOptions {
  Group group;
  /// May differ from rank to rank.
  Policy policy;
  /// Whether to check every checksum that the bytes read allow.
  bool verify = true;
  /// The most bytes that a rank stages or maps at once: at least 1 MiB, or 0 for the default.
  std::int64_t memory = 0;
  /// Threads for each rank; 0 means its share of the cores that it may run on.
  int threads = 0;
  /// The same on every rank.
  ReadMode read = ReadMode::automatic;
  /// The folder of a PEFT LoRA adapter, to merge into the weights as they pass; empty for none. The
  /// same on every rank.
  std::string adapter;
};

/// How save() and async_save() work.
struct SaveOptions {
  Group group;
  /// "hdf5" (the native directory), "h5", "torch", "torch-legacy", "torch-sharded", "dcp",
  /// "safetensors", "hf", "megatron", "npz" or "npy"; empty means by the path's extension.
  std::string format;
  /// Whether an existing checkpoint may be replaced. It stays whole until the new one is.
  bool overwrite = false;
  /// Whether to wait until the data is on the disk.
  bool sync = true;
  std::int64_t memory = 0;
  int threads = 0;

  // For "hf" only.
  /// The most bytes of tensors in a file, unless one tensor has more.
  std::int64_t max_shard_size = 5'000'000'000;
  /// The folder with `config.json` and the tokenizer's files. A conversion's default is its
  /// source's.
  std::string assets;
  /// Whether to write a training snapshot as it is, rather than ask for its weights to be selected.
  bool whole_snapshot = false;

  /// For save() and async_save(): changes what is written, and not the state. It is the same on
  /// every rank. A conversion takes ConvertOptions::policy instead.
  std::optional<Policy> policy = std::nullopt;
};

/// How convert() works.
struct ConvertOptions {
  /// How to write; its group does the whole conversion. With GCC 12, write `.output =
  /// SaveOptions{...}` if a later initialiser may throw: it destroys a bare `{...}` twice.
  SaveOptions output = SaveOptions();
  Policy policy;
  /// Shards of a sharded format; 0 means one for each rank.
  int shards = 0;
  /// Casts floating-point weights. Integers, scalars, optimizer state, and float8 tensors with
  /// their scales stay as they are.
  std::optional<DType> dtype;
  /// A checkpoint whose names, shapes and dtypes the result takes; empty for none.
  std::string like;
  /// As in LoadOptions.
  bool verify = true;
  ReadMode read = ReadMode::automatic;
  std::string adapter;
};

/// How average() works.
struct AverageOptions {
  /// How to read and write. Its policy and adapter apply to each source.
  ConvertOptions conversion = ConvertOptions();
  /// One for each checkpoint, or none for equal weights. They are divided by their sum.
  std::vector<double> weights;
  /// If above zero, the one source is a run folder, and stands for its last so many steps, oldest
  /// first.
  int last = 0;
};

/// Loads a checkpoint of any format into `state`, in place: tensors are filled, plain values are
/// replaced, and modules and other Stateful objects are loaded. Each rank reads only its slices.
///
/// Names, shapes and dtypes are checked on all ranks before the first byte of the target changes;
/// a MismatchError lists all that disagree. An error in reading then says that the target is partly
/// overwritten.
LoadReport load(Dict& state, const std::string& path, const LoadOptions& options = {});
/// The same for a checkpoint that holds just one module or other Stateful object.
LoadReport load(Stateful& target, const std::string& path, const LoadOptions& options = {});

/// Reads a whole checkpoint into new memory on every rank, like `torch.load`, running nothing.
Value read(const std::string& path, const LoadOptions& options = {});

/// Saves the union of what the ranks hold. The destination appears whole or not at all. Tensors
/// and values that several ranks hold must be equal, unless they are buffers or marked PerRank.
SaveReport save(const Dict& state, const std::string& path, const SaveOptions& options = {});
SaveReport save(Stateful& source, const std::string& path, const SaveOptions& options = {});

/// A save that goes on behind its caller. A handle, on which any thread may wait. Dropping it
/// stops nothing.
class PendingSave {
 public:
  /// Opaque to users.
  explicit PendingSave(std::shared_ptr<BackgroundSave> save) : save_(std::move(save)) {}
  /// Collective. Whether wait() would return or throw at once.
  bool done() const;
  /// Collective. Waits until the checkpoint is committed, or throws why it is not.
  SaveReport wait() const;

 private:
  std::shared_ptr<BackgroundSave> save_;
};

/// save(), which returns as soon as it has copied the state; the caller may then change that. A
/// group has one such save at a time: its next save waits for it, and so does the end of the
/// process. An error that wait() has not thrown comes out there.
PendingSave async_save(const Dict& state, const std::string& path, const SaveOptions& options = {});
PendingSave async_save(Stateful& source, const std::string& path, const SaveOptions& options = {});

/// Rewrites a checkpoint in another format or sharding, in flat memory, sharing the work by bytes.
/// Throws UsageError if that would leave state behind, unless the policy selects a part;
/// with_select(".") takes the checkpoint alone.
SaveReport convert(const std::string& source, const std::string& destination,
                   const ConvertOptions& options = {});

/// Writes the weighted mean of checkpoints of any formats and shardings, as convert() would write
/// one. Floating-point tensors are summed in a wider type, and rounded once. Plain values,
/// counters, generators and optimizers are the last source's. Throws MismatchError if the sources
/// differ in their names, shapes or any other tensor.
SaveReport average(const std::vector<std::string>& sources, const std::string& destination,
                   const AverageOptions& options = {});

}  // namespace shardwright
