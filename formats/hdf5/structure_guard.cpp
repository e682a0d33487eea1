#include "formats/hdf5/structure_guard.h"

#include <algorithm>

#include "shard/binary.h"

namespace shardwright::hdf5 {
namespace {

constexpr std::string_view kAnObjectHeader = "an object header";
constexpr std::uint64_t kHeaderPrefixSize = 16;
constexpr std::uint64_t kContinuationMessage = 16;

constexpr std::uint64_t kLayoutMessageType = 8;
constexpr std::uint64_t kChecksumSize = 4;

}  // namespace

std::string StructureGuard::read(Block block) const {
  RawFields("", sizes_, kAnObjectHeader)
      .require(block.address <= size_ && block.size <= size_ - block.address,
               "reaches past the end of the file");
  std::string bytes(block.size, '\0');
  file_.read(static_cast<std::int64_t>(block.address), writable_bytes_of(bytes));
  return bytes;
}

bool StructureGuard::is_checked(std::uint64_t address) const {
  const auto next = checked_.upper_bound(address);
  return next != checked_.begin() && address < std::prev(next)->second;
}

void StructureGuard::check_superblock(std::uint64_t address, std::string_view bytes) {
  if (is_on_ || !bytes.starts_with(kSignature)) return;
  constexpr std::uint64_t kLongest = 64;
  const std::string superblock = read({address, std::min(kLongest, size_ - address)});
  RawFields in(std::string_view(superblock).substr(8), sizes_, "the superblock");
  const std::uint64_t version = in.number(1);
  if (version < 2) in.take(4);  // The versions of other structures.
  sizes_.address = in.number(1);
  sizes_.length = in.number(1);
  for (const std::size_t size : {sizes_.address, sizes_.length})
    in.require(size == 2 || size == 4 || size == 8, "has addresses or lengths of an unknown size");
  if (version < 2) in.take(5);  // The widths of B-trees.
  in.require(in.number(version < 2 ? 4 : 1) < 8, "has unknown flags");
  if (version == 1) in.take(4);
  const std::uint64_t stated_base = in.number(sizes_.address);
  in.take(sizes_.address);
  end_ = in.number(sizes_.address) - stated_base;
  // A user block may have been put in front since, so the library too goes by where this lies.
  base_ = address;
  is_on_ = true;
}

std::uint64_t StructureGuard::check_messages(std::string_view bytes, HeaderMessages& messages,
                                             std::vector<Block>& blocks) const {
  std::uint64_t count = 0;
  for (RawFields in(bytes, sizes_, kAnObjectHeader); in.left() > 0; ++count) {
    const std::uint64_t type = in.number(2);
    const std::uint64_t size = in.number(2);
    const std::uint64_t flags = in.number(4) & 0xff;
    RawFields body = in.part(size, "a message in an object header");
    messages.add(type, flags, body);
    if (type != kContinuationMessage) continue;
    const std::uint64_t address = base_ + body.address();
    blocks.push_back({address, body.length()});
  }
  return count;
}

void StructureGuard::check_object_header(std::uint64_t address, std::string_view bytes) {
  // The library comes back for the rest of a long header, and for its further blocks.
  if (!is_on_ || is_checked(address)) return;
  if (bytes.starts_with("OHDR")) follow_new_header(address, bytes);
  // Whatever else the library reads as a header starts with a signature, and has a checksum.
  if (bytes.starts_with('\1')) check_old_header(address, bytes);
}

// The library verifies this header's checksum, but it may point to a B-tree that has none.
void StructureGuard::follow_new_header(std::uint64_t address, std::string_view bytes) {
  RawFields prefix(bytes, sizes_, kAnObjectHeader);
  prefix.take(5);  // The signature and the version.
  const std::uint64_t flags = prefix.number(1);
  prefix.take(((flags & 0x20) != 0 ? 16 : 0) + ((flags & 0x10) != 0 ? 4 : 0));  // Times and limits.
  const std::uint64_t first_size = prefix.number(std::size_t{1} << (flags & 3));
  // After a message's type and size come its flags, and perhaps its order of creation.
  const std::size_t skipped = (flags & 4) != 0 ? 3 : 1;
  std::vector<Block> blocks{{address + bytes.size() - prefix.left(), first_size}};
  checked_[address] = blocks[0].address + first_size + kChecksumSize;

  HeaderMessages messages;
  std::uint64_t total = 0;
  for (std::size_t i = 0; i < blocks.size(); ++i) {
    const bool is_at_hand = i == 0 && first_size <= prefix.left();
    const std::string block = is_at_hand ? std::string(prefix.take(first_size)) : read(blocks[i]);
    total += block.size();
    prefix.require(total <= size_, "goes on in a circle");
    for (RawFields in(block, sizes_, kAnObjectHeader); in.left() >= 3 + skipped;) {
      const std::uint64_t type = in.number(1);
      const std::uint64_t size = in.number(2);
      in.take(skipped);
      RawFields body = in.part(size, "a message in an object header");
      if (type == kLayoutMessageType) messages.add(type, 0, body);
      if (type != kContinuationMessage) continue;
      // A further block has its messages between a signature of four bytes and a checksum.
      const std::uint64_t start = base_ + body.address() + 4;
      blocks.push_back({start, body.length() - 4 - kChecksumSize});
    }
  }
  expect_tree(messages);
}

void StructureGuard::check_old_header(std::uint64_t address, std::string_view bytes) {
  RawFields prefix(bytes, sizes_, kAnObjectHeader);
  prefix.take(2);
  const std::uint64_t stated_count = prefix.number(2);
  prefix.take(4);  // The number of links to the object.
  const std::uint64_t first_size = prefix.number(4);

  HeaderMessages messages;
  std::vector<Block> blocks{{address + kHeaderPrefixSize, first_size}};
  std::map<std::uint64_t, std::uint64_t> ends{{address, address + kHeaderPrefixSize + first_size}};
  std::uint64_t total = 0;
  for (std::size_t i = 0; i < blocks.size(); ++i) {
    const Block block = blocks[i];
    total += block.size;
    prefix.require(block.size > 0 && block.size <= size_ && total <= size_, "has no valid size");
    prefix.require(i == 0 || ends.emplace(block.address, block.address + block.size).second,
                   "goes on in a circle");
    const bool is_at_hand = i == 0 && kHeaderPrefixSize + first_size <= bytes.size();
    const std::uint64_t count = check_messages(
        is_at_hand ? std::string(bytes.substr(kHeaderPrefixSize, first_size)) : read(block),
        messages, blocks);
    // Old releases miscounted, so only the first block is held against the count.
    prefix.require(i > 0 || count <= stated_count, "has more messages than it says");
  }
  messages.require_agreement(prefix, end_);
  checked_.merge(ends);
  expect_tree(messages);
}

void StructureGuard::expect_tree(const HeaderMessages& messages) {
  if (messages.b_tree == RawFields::kUndefined) return;
  Node& root = nodes_[base_ + messages.b_tree];
  root.chunk = std::make_shared<const std::vector<std::uint64_t>>(messages.chunk);
}

void StructureGuard::check_tree_node(std::uint64_t address, std::string_view bytes) {
  RawFields in(bytes, sizes_, "a node of a B-tree");
  if (bytes.starts_with("SNOD")) {
    constexpr std::uint64_t kRestOfSymbol = 24;
    in.take(6);
    in.take(in.number(2) * (sizes_.length + sizes_.address + kRestOfSymbol));
  }
  const auto known = nodes_.find(address);
  if (!bytes.starts_with("TREE") || known == nodes_.end()) return;
  const Node node = known->second;
  in.take(5);
  const std::uint64_t level = in.number(1);
  const std::uint64_t children = in.number(2);
  // Levels that fall rule out a circle, which the library would follow for ever.
  in.require(node.level.value_or(level) == level, "is on the wrong level");
  in.take(2 * sizes_.address);  // Its siblings.
  // There is a key on either side of each child. A chunk's has its size, filters and corner.
  for (std::uint64_t i = 0; i <= children; ++i) {
    in.take(node.chunk->empty() ? sizes_.length : 8);
    for (const std::uint64_t size : *node.chunk)
      in.require(in.number(8) % size == 0, "has a chunk that is off the grid");
    if (i == children) break;
    const std::uint64_t child = base_ + in.address();
    if (level == 0) continue;
    const Node& stated = nodes_.try_emplace(child, Node{node.chunk, level - 1}).first->second;
    in.require(stated.level == level - 1, "has a child on the wrong level");
  }
}

}  // namespace shardwright::hdf5
