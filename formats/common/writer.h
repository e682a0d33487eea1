#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>

#include <shardwright/sharding.h>

#include "formats/store/store.h"
#include "shard/catalog.h"
#include "shard/layout.h"
#include "shard/tree.h"

namespace shardwright {

class HiddenFiles;

/// How to write a model folder. Only a format with Format::is_model_folder looks at it.
struct ModelExport {
  // These three are as in SaveOptions.
  std::int64_t max_shard_size = 0;
  std::string assets;
  bool whole_snapshot = false;
  /// Small files by name, such as a live model's config.json, which take the place of such assets.
  std::map<std::string, std::string> own_assets;
  /// What a conversion has cast the weights to, which config.json must then say.
  std::optional<DType> weights_dtype;
};

/// What to write. Every rank makes an equal one.
struct WriteRequest {
  std::string path;
  Catalog catalog;
  /// For sharded formats: how many shards there are, and for every entry which of them stores which
  /// box. A sharding's ranks are shard numbers, and it holds each element exactly once.
  int shards = 1;
  std::unordered_map<const Entry*, Sharding> shardings;
  /// Random; it keeps the files of this write apart from those of any other.
  std::uint64_t id = 0;
  bool overwrite = false;
  bool sync = true;
  /// The entries that every rank has whole. A format with Format::holds_replicas stores them in
  /// every shard.
  std::unordered_set<const Entry*> replicated;

  /// Whether the data files of a native checkpoint that is replaced are left to the caller.
  bool keeps_replaced_files = false;
  /// Set before the commit if the write may have begun uploads that it does not know of.
  bool has_stray_uploads = false;
  /// On the rank that commits, if this write goes on with the files of an earlier one, whose id it
  /// has: those files, locked.
  std::shared_ptr<HiddenFiles> resumed;

  /// The path of the checkpoint that is being converted, if any.
  std::string source;
  ModelExport model;
};

/// What Writer::prepare() learns of the destination, which all ranks need to make their files.
struct Preparation {
  /// For a format that numbers its data files, a number that the destination does not have yet.
  std::uint64_t generation = 0;
  /// Whether files are to be their owner's alone while they grow, as what they replace is not for
  /// everybody.
  bool is_private = false;
  /// Of the destination. This is known before prepare().
  Abilities abilities;
};

/// A format's side of one write. It moves no payload: between prepare() and commit() the engine
/// creates, fills and syncs the files that file() describes. Until commit(), the destination
/// reads as it did before. Making one refuses what the format cannot hold.
class Writer {
 public:
  virtual ~Writer() = default;

  /// Whether file i holds exactly the boxes of shard i. Otherwise slots are whole tensors.
  virtual bool is_sharded() const = 0;
  virtual std::size_t file_count() const = 0;
  /// Pure: any rank may ask for any file, and gets the same answer.
  virtual FileLayout file(std::size_t index) const = 0;
  /// In a bucket, the path to which the file with this one is uploaded. If the two differ, the
  /// upload stays open until commit() renames the file there.
  virtual std::string upload_path(const std::string& path) const { return path; }
  /// Where the write has its HiddenFiles.
  virtual std::string directory() const = 0;

  /// Set by prepare(), and copied to the other ranks' writers before they ask for a file().
  Preparation preparation;

  // One rank calls the rest.

  /// Refuses a destination that may not be replaced, and makes the directories.
  virtual void prepare(Store& files) = 0;
  /// After prepare(): sentences for a person.
  virtual std::vector<std::string> warnings() const { return {}; }
  /// Publishes the checkpoint, given each file's receipt, then removes what it replaced.
  virtual void commit(Store& files, const std::vector<std::string>& receipts) = 0;
  /// After any failure, removes what this write made, unless it has been published.
  virtual void abandon(Store& files) noexcept = 0;
};

/// The request's tensors, for a format that holds them under flat names. Throws FormatError if two
/// have one name. `format` is for the message.
std::vector<NamedEntry> distinctly_named_tensors(const WriteRequest& request,
                                                 std::string_view format);

}  // namespace shardwright
