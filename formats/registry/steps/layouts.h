#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/common/format.h"

// Training tools save a step as a folder with several files of state. This folder makes one tree of
// those. Start here: a Layout says, as data, which file gives which key. open_step.h puts the tree
// together, and other_runs.h finds such steps in a run's folder.
namespace shardwright::steps {

/// In the place of a file's name: the checkpoint that the folder itself holds.
inline constexpr std::string_view kTop = ".";
/// Likewise: the subfolder that the file `latest` names.
inline constexpr std::string_view kLatest = "latest";

struct Part {
  enum class Kind {
    checkpoint,  ///< One file or subfolder. Of several ranks' files, rank 0's stands for all.
    shards,      ///< A file for each rank, with that rank's shards.
    per_rank,    ///< PerRank state. One file without a rank in its name holds for every rank.
    json,
    step,      ///< A subfolder that is a step itself.
    adapters,  ///< Each subfolder that has this file joins the part, under the subfolder's name.
  };
  /// Its key in the tree. Without one, its own keys join the tree.
  std::string_view key;
  /// A FilePattern. The number at `{n}` goes into the key, as in "optimizer_1", unless it is 0.
  std::string_view files;
  Kind kind = Kind::checkpoint;
  /// The name within the file of what is taken, if that is not all of it.
  std::string_view inside;
  /// Keys that it gets, each with the name that the file has for the value.
  std::vector<std::pair<std::string_view, std::string_view>> renames;
};

struct Layout {
  std::string_view tool;
  /// The folder has a file for at least one pattern of each list.
  std::vector<std::vector<std::string_view>> signs;
  /// Of several parts with one key, the first that the folder has is taken.
  std::vector<Part> parts;
  /// Whether the tool makes the optimizer itself, with each group in the model's order.
  bool builds_optimizer = false;
};

/// The layout that a folder has, or null.
const Layout* layout_of(const Directory& directory);
/// Whether the folder itself holds a model under a name that these tools give one. Any other file
/// of weights, such as an average of them, must not pass for the model.
bool has_model_at_top(const Directory& directory);
/// Whether some layout gives this key, with or without a number.
bool is_key_of_a_step(std::string_view key);

/// A name in which `{n}`, `{rank}` and `{size}` stand for numbers. It may lie in one subfolder.
struct FilePattern {
  struct Match {
    std::string path;
    std::optional<std::int64_t> n;
    std::optional<std::int64_t> rank;
    std::optional<std::int64_t> size;
  };
  std::string_view text;

  /// The result has no path.
  std::optional<Match> match(std::string_view name) const;
  std::vector<Match> find_in(const Directory& directory) const;
};

}  // namespace shardwright::steps
