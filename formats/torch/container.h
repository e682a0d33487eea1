#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "formats/common/pickle/machine.h"
#include "formats/common/zip/zip_reader.h"
#include "formats/torch/tensor_record.h"

namespace shardwright::torch_save {

/// What one torch.save call wrote into a range of a file: a pickle and its storages. The
/// constructors read no payload, and faults are Malformed.
class Container {
 public:
  Container(const Container&) = delete;
  Container& operator=(const Container&) = delete;

  const pickle::Graph& graph() const { return main_graph; }
  const StoredRange& storage(std::string_view key) const;
  /// Empty if there is none.
  const std::string& annex() const { return annex_bytes; }
  /// As parse_tensor().
  std::optional<TensorRecord> tensor(pickle::Ref ref) const {
    return parse_tensor(main_graph, ref, keyed_tensors);
  }

 protected:
  struct Storage {
    std::string_view key;
    StoredRange range;
  };

  Container() = default;
  ~Container() = default;
  /// Makes `storages` searchable.
  void sort_storages();
  /// Parses the pickle at `offset` into `buffer`, which grows until it holds the end, and moves
  /// `offset` past it.
  static pickle::Graph read_pickle(const ByteSource& bytes, std::int64_t& offset, std::int64_t end,
                                   std::string& buffer, pickle::PersistentLoad load = nullptr);

  std::string main_pickle;
  pickle::Graph main_graph;
  std::vector<Storage> storages;
  KeyedTensors keyed_tensors;
  std::string annex_bytes;
};

/// The format since PyTorch 1.6.
class ZipContainer final : public Container {
 public:
  /// `most_structure` bounds the pickle, for an archive that was itself compressed.
  ZipContainer(const ByteSource& bytes, std::int64_t offset, std::int64_t size,
               std::int64_t most_structure = pickle::kMaxSize);
  /// Verifies the version, and the small records that loading has no use for.
  void verify_other_records() const;
  std::span<const ZipRecord> records() const { return zip_.records(); }

 private:
  const ZipRecord& find_pickle() const;
  bool is_big_endian(const ZipRecord& byteorder) const;

  ZipReader zip_;
  std::string_view folder_;
};

/// The older stream: five pickles, then the storages.
class LegacyContainer final : public Container {
 public:
  LegacyContainer(const ByteSource& bytes, std::int64_t offset, std::int64_t size);
  static bool starts(std::string_view head);

 private:
  void find_storages(const ByteSource& bytes, const pickle::Graph& keys, std::int64_t offset,
                     std::int64_t end);
};

}  // namespace shardwright::torch_save
