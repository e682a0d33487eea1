#include "formats/common/annex/annex.h"

#include <optional>
#include <unordered_map>

#include "formats/common/annex/state_codec.h"
#include "shard/crc.h"
#include "shard/fail.h"
#include "shard/tree.h"
#include "shard/tree_codec.h"

namespace shardwright {
namespace {

// It comes last, so that an annex never ends in the zeros that pad an HDF5 string.
constexpr char kVersion = 1;

struct AnnexFields {
  std::uint32_t outline = 0;
  std::map<std::string, std::string> metadata;
  BinaryReader table;
  BinaryReader tree;
};

std::optional<AnnexFields> split_annex(std::string_view annex, const std::string& path) {
  if (!annex.ends_with(kVersion)) return std::nullopt;
  annex.remove_suffix(1);
  const std::string origin = fmt::format("{}: {}", path, kAnnexName);
  BinaryReader in = checked_fields(annex, origin);
  const auto outline = in.fixed<std::uint32_t>();
  std::map<std::string, std::string> metadata;
  for (std::uint64_t left = in.number(); left > 0; --left) {
    const std::string_view key = in.text();
    metadata.emplace(key, in.text());
  }
  const BinaryReader table(in.text(), origin);
  return AnnexFields{outline, std::move(metadata), table, in};
}

}  // namespace

std::uint32_t outline_of(const Value& root) {
  BinaryWriter names;
  for (const NamedEntry& tensor : stored_tensors(root)) names.text(tensor.name);
  return crc32_of(bytes_of(names.bytes()));
}

ByteChain encode_annex(const Catalog& catalog, std::uint32_t outline, const std::string& path) {
  const EncodedState state = encode_state(catalog.root, TensorOrder::as_in_tree, path);
  BinaryWriter out;
  out.fixed(outline);
  out.number(catalog.metadata.size());
  for (const auto& [key, text] : catalog.metadata) {
    out.text(key);
    out.text(text);
  }
  out.text(state.table);
  ByteChain fields(out.take());
  fields.append(state.tree);
  ByteChain annex = with_checksum(fields);
  annex.append(object_bytes(kVersion));
  return annex;
}

Value tree_in_annex(std::string_view annex, const std::string& path) {
  std::optional<AnnexFields> fields = split_annex(annex, path);
  if (!fields) return {};
  std::vector<Value> tensors;
  for (; !fields->table.done(); tensors.emplace_back()) {
    fields->table.fixed<Role>();
    fields->table.number();
  }
  return decode_tree(fields->tree, tensors);
}

bool restore_from_annex(Catalog& catalog, std::string_view annex, std::uint32_t outline,
                        const std::string& path) {
  std::optional<AnnexFields> fields = split_annex(annex, path);
  if (!fields || fields->outline != outline) {
    catalog.losses.push_back(fmt::format(
        "{} {}, so it is read as its own library sees it; key types, ties and values that the "
        "format has no place for are not restored",
        printable(path),
        fields ? "has been changed since Shardwright wrote it" : "was written by a later release"));
    return false;
  }
  auto& [written_outline, metadata, table, in] = *fields;
  const std::vector<NamedEntry> seen = stored_tensors(catalog.root);
  std::unordered_map<const Entry*, EntryPtr> with_role;  // Names that the format ties stay tied.
  const auto make_tensor = [&](std::size_t i, Role role) {
    EntryPtr& entry = with_role[seen[i].entry.get()];
    return entry ? entry : entry = make_role_entry(seen[i].entry, role);
  };
  const std::vector<Value> tensors =
      decode_tensor_table(table, seen.size(), make_tensor, catalog.former_ties);
  Value root = decode_tree(in, tensors);
  const std::vector<NamedEntry> placed = stored_tensors(root);
  const auto is_in_place = [](const NamedEntry& a, const Value& b) {
    return a.entry == b.as<StoredTensor>().entry();
  };
  if (!in.done() || !table.done() ||
      !std::equal(placed.begin(), placed.end(), tensors.begin(), tensors.end(), is_in_place)) {
    in.corrupt("it does not hold each tensor once");
  }
  catalog.root = std::move(root);
  catalog.metadata = std::move(metadata);
  return true;
}

}  // namespace shardwright
