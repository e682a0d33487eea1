#pragma once

#include "formats/common/pickle/pickle_writer.h"
#include "formats/common/zip/zip_writer.h"
#include "shard/catalog.h"

namespace shardwright::torch_save {

enum class Style { zip, legacy };

/// A tensor as a pickle describes it. Sizes count elements.
struct TensorView {
  std::size_t storage = 0;
  std::int64_t storage_size = 0;
  std::int64_t offset = 0;
  Strides strides;
};

void write_tensor(pickle::Pickler& out, DType dtype, const Shape& shape, Role role,
                  const TensorView& view, Style style);
void write_size(pickle::Pickler& out, const Shape& shape);
void write_dtype(pickle::Pickler& out, DType dtype);
void write_strided_layout(pickle::Pickler& out);
/// `module`'s TensorProperties of a dense tensor; `encoding` is its enumeration of memory formats.
void write_tensor_properties(pickle::Pickler& out, std::string_view module,
                             std::string_view encoding, DType dtype);

/// The name of a storage's record in a zip.
std::string storage_record(std::size_t storage);
/// Adds the records other than storages. An empty `annex` is left out.
void add_structure(ZipWriter& zip, const ByteChain& pickle, const ByteChain& annex);

/// What one torch.save call would write: a pickle, and a dense storage for each tensor in it.
class Archive {
 public:
  explicit Archive(Style style = Style::zip) : style_(style) {}

  pickle::Pickler& pickler() { return pickler_; }
  /// Pickles a box of an entry.
  void add_tensor(const Slot& slot, Role role);
  /// Pickles a tree, with each tensor whole.
  void add_tree(const Value& root);
  /// Ends the pickle, and appends everything to `layout`.
  void lay_out(FileLayout& layout, const ByteChain& annex = {});

 private:
  Style style_;
  pickle::Pickler pickler_;
  std::vector<Slot> storages_;
};

/// The annex that a catalog needs beside its pickle, or nothing if the pickle says it all.
ByteChain annex_beside(const pickle::Pickler& pickler, const Catalog& catalog,
                       const std::string& path);
/// A warning if loading the pickle in Python would run foreign code.
std::vector<std::string> warnings_about(const std::set<std::string>& foreign_names);

}  // namespace shardwright::torch_save
