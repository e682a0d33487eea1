#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "formats/common/payload_reader.h"
#include "formats/common/writer.h"
#include "formats/store/paths.h"
#include "shard/binary.h"

// What a format is. Each format's folder fills in a Format, and formats/registry lists them. All
// other code asks these descriptors, so adding a format changes nothing else.
//
// A format deals in structure only. Opening gives a Catalog, whose entries say where each tensor's
// bytes lie; a Writer gives FileLayouts, which say where they go. The engine moves the bytes.
//
// This folder has the interfaces, and may use shard/ and formats/store/. Its subfolders have the
// machinery that several formats share. None of them names a particular format.
namespace shardwright {

class Formats;

/// What a format needs to open a checkpoint.
struct OpenContext {
  Store& files;
  PayloadReader& payload;
};

/// A directory, with the sorted names that it had when it was listed.
struct Directory {
  Store& files;
  std::string path;
  std::vector<std::string> names;

  bool has(std::string_view name) const;
  std::string path_of(std::string_view name) const { return path_inside(path, name, path); }
  std::vector<std::string> paths_of(std::vector<std::string> some_names) const;
  std::unique_ptr<File> open(std::string_view name) const { return files.open(path_of(name)); }
};

/// The names that pass `test`, in their order.
std::vector<std::string> names_where(const std::vector<std::string>& names,
                                     const std::function<bool(std::string_view)>& test);

/// The files of one checkpoint in a directory.
struct CheckpointFiles {
  /// In the order in which to take them away: the index comes first.
  std::vector<std::string> names;
  /// Files that the index does not list, but that are read with the checkpoint if they are there.
  std::vector<std::string> also_read;
  /// The index cannot be read, so there may be more files.
  bool is_damaged = false;
};

/// How often a file with some extension holds saved training state, rather than a data set or such.
enum class HoldsState { never, sometimes, usually, always };

struct Extension {
  /// With its dot, in lower case.
  std::string_view text;
  HoldsState holds_state = HoldsState::never;

  /// Whether `path` ends in it, in any case.
  bool ends(std::string_view path) const;
};

/// Whether a file is of some format. `maybe` is enough to open a file that the user has named, but
/// not to take a file that merely lies in a folder for a checkpoint.
enum class Recognized { no, maybe, yes };

/// Whether a file stands for the whole checkpoint of its directory. Of a directory's files, only
/// those of the highest kind count.
enum class EntryPoint {
  no,
  last_resort,  ///< Such as any single *.safetensors.
  fallback,     ///< Such as pytorch_model.bin, which often lies beside a newer copy.
  index,        ///< Such as index.h5 or model.safetensors.
};

/// One format. A function that it has no use for stays null.
struct Format {
  /// As `convert --to` and Catalog::format spell it.
  std::string_view name;
  /// A write that names no format chooses this one for a path that ends so.
  std::vector<Extension> extensions;

  // Opening. The registry asks the formats in the order of its list.

  /// `head` is read_head() of the file.
  Recognized (*recognize)(const File& file, std::string_view head) = nullptr;
  /// Opens a file that was recognized. Giving nothing passes it on to the next format.
  std::optional<Catalog> (*open_file)(const OpenContext& context, const File& file) = nullptr;
  /// Opens a directory that has no entry point, or gives nothing if it is not of this format.
  std::optional<Catalog> (*open_directory)(const OpenContext& context,
                                           const Directory& directory) = nullptr;
  /// Of a directory's names, those that look like files which the ranks of a job wrote, one each.
  std::vector<std::string> (*rank_files)(const std::vector<std::string>& names) = nullptr;
  /// Joins such files. Errors about the set as a whole start with `origin`.
  Catalog (*open_rank_files)(const OpenContext& context, const std::vector<std::string>& paths,
                             const std::string& origin) = nullptr;
  /// The reverse of Frame::encode(), which must first write the format's name as text.
  std::shared_ptr<const Frame> (*decode_frame)(BinaryReader& in) = nullptr;

  // Which files of a directory are its own. A format that is one file needs none of these.

  EntryPoint (*entry_point)(std::string_view name) = nullptr;
  /// Whether this is the name of a data file that only an index gives meaning to. Each write names
  /// those anew, so that the files of the old and the new checkpoint can lie side by side.
  bool (*is_data_file)(std::string_view name) = nullptr;
  /// Its checkpoints in a directory, going by their indexes. One without names stands for none.
  std::vector<CheckpointFiles> (*find_checkpoints)(const Directory& directory) = nullptr;

  // Writing, and what the format holds or expects.

  /// Throws if the format cannot hold the request's state. Both arguments outlive the writer.
  std::unique_ptr<Writer> (*make_writer)(const WriteRequest& request,
                                         const Formats& formats) = nullptr;
  /// The folder inside the destination in which a write grows, if it is not the destination itself.
  std::string_view inner_folder;
  /// It has a file for each of WriteRequest::shards.
  bool is_sharded = false;
  /// Each shard holds the whole of every replicated tensor.
  bool holds_replicas = false;
  /// Its own library looks for names without wrappers such as "module.".
  bool expects_bare_names = false;
  /// It is a model's weights with their configuration, and heeds WriteRequest::model.
  bool is_model_folder = false;
  /// The config.json of ModelExport::assets goes along with what is written.
  bool carries_model_config = false;
  /// Its files hold data sets and results as often as state, so content alone does not make one a
  /// checkpoint. One that lies beside a checkpoint is compared as bytes, since it may hold what no
  /// tensor can.
  bool is_for_any_data = false;
  /// For such a format: whether a file is known to hold nothing else, or to be damaged. It is then
  /// opened after all.
  bool (*holds_only_tensors)(const File& file) = nullptr;
};

/// A list of formats, and the questions that are put to all of them. Code below the registry is
/// given one where it must respect other formats' files.
class Formats {
 public:
  explicit Formats(std::vector<Format> formats) : formats_(std::move(formats)) {}

  auto begin() const { return formats_.begin(); }
  auto end() const { return formats_.end(); }

  // These three give null if there is none.
  const Format* named(std::string_view name) const;
  const Format* by_extension(std::string_view path) const;
  /// The first that says Recognized::yes.
  const Format* by_content(const File& file, std::string_view head) const;

  EntryPoint entry_point(std::string_view name) const;
  /// Of the names in a directory, the entry points of the highest kind that it has.
  std::vector<std::string> checkpoint_names(const std::vector<std::string>& names) const;
  bool is_data_file(std::string_view name) const;
  /// Every checkpoint in the directory that has an index.
  std::vector<CheckpointFiles> indexed_checkpoints(const Directory& directory) const;
  /// The first format that can join some of these names as the files of ranks, or null.
  const Format* by_rank_files(const std::vector<std::string>& names) const;

 private:
  std::vector<Format> formats_;
};

}  // namespace shardwright
