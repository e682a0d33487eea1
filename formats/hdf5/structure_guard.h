#pragma once

#include <map>
#include <memory>
#include <vector>

#include "formats/hdf5/header_messages.h"
#include "shard/piece.h"

namespace shardwright::hdf5 {

/// HDF5's oldest format, which h5py writes by default, has no checksums on its structure. The 1.10
/// library trusts much of it, so that a flipped bit can crash it or change a tensor's shape. This
/// looks at each such structure as the library reads it, before it is parsed. Addresses here are
/// offsets in the file. Faults are Malformed.
class StructureGuard {
 public:
  /// `file` must outlive it.
  StructureGuard(const ByteSource& file, std::int64_t size) : file_(file), size_(size) {}

  // Each takes the bytes that the library has just read at `address`.
  void check_superblock(std::uint64_t address, std::string_view bytes);
  void check_object_header(std::uint64_t address, std::string_view bytes);
  void check_tree_node(std::uint64_t address, std::string_view bytes);

 private:
  // What the structure that points to a B-tree's node says about it.
  struct Node {
    /// As HeaderMessages::chunk.
    std::shared_ptr<const std::vector<std::uint64_t>> chunk;
    std::optional<std::uint64_t> level;
  };
  struct Block {
    std::uint64_t address;
    std::uint64_t size;
  };

  std::string read(Block block) const;
  bool is_checked(std::uint64_t address) const;
  void follow_new_header(std::uint64_t address, std::string_view bytes);
  void check_old_header(std::uint64_t address, std::string_view bytes);
  void expect_tree(const HeaderMessages& messages);
  /// Returns their number, and appends the blocks in which the header goes on.
  std::uint64_t check_messages(std::string_view bytes, HeaderMessages& messages,
                               std::vector<Block>& blocks) const;

  const ByteSource& file_;
  std::uint64_t size_;
  FieldSizes sizes_;
  bool is_on_ = false;
  // Addresses in the file's structures count from `base_`, and stay below `end_`.
  std::uint64_t base_ = 0;
  std::uint64_t end_ = 0;
  // The end of each block of an object header, by its start.
  std::map<std::uint64_t, std::uint64_t> checked_;
  std::map<std::uint64_t, Node> nodes_;
};

}  // namespace shardwright::hdf5
