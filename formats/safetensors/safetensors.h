#pragma once

#include "formats/common/format.h"
#include "formats/safetensors/header.h"
#include "shard/tree.h"

// safetensors files: a JSON header (header.h), and then the tensors under flat names. One entry of
// the header's metadata keeps the rest of the state (tree_entry.h). The model folders of formats/hf
// are several such files, and use the parts that are declared here.
namespace shardwright::safetensors {

/// Whether a file that starts with `head` is safetensors, whole or not.
bool is_safetensors(std::string_view head);

/// A file of whole tensors. One of a rank's slices is a FormatError.
struct OpenedFile {
  explicit OpenedFile(const File& file);

  Header header;
  std::shared_ptr<const SourceFile> source;
};

/// A tensor in one of those.
struct Located {
  const OpenedFile* file;
  const TensorRecord* record;

  EntryPtr entry(Role role) const;
};

/// Gives the catalog its tree: the one in its metadata if that fits `tensors`, or else a flat one.
void fill_tree(Catalog& catalog, const std::vector<Located>& tensors, const std::string& path);

/// Joins the files, with sorted paths, in which torch.distributed.checkpoint saves each rank's
/// slices. The format is "dcp".
Catalog open_rank_files(const OpenContext& context, const std::vector<std::string>& paths,
                        const std::string& origin);

/// One file, without its path. The first of a checkpoint's files has the catalog's metadata and the
/// state tree.
FileLayout lay_out(std::span<const NamedEntry> tensors, const WriteRequest& request, bool is_first);

}  // namespace shardwright::safetensors
