#include "formats/common/annex/annex.h"

#include <optional>
#include <unordered_map>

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
  BinaryReader facts;
  BinaryReader tree;
};

std::optional<AnnexFields> split_annex(std::string_view annex, const std::string& path) {
  if (!annex.ends_with(kVersion)) return std::nullopt;
  annex.remove_suffix(1);
  const std::string origin = fmt::format("{}: {}", path, kAnnexName);
  BinaryReader in(annex, origin);
  const auto sum = in.fixed<std::uint32_t>();
  if (sum != crc32_of(bytes_of(annex.substr(sizeof sum)))) in.corrupt("its checksum is wrong");
  const auto outline = in.fixed<std::uint32_t>();
  std::map<std::string, std::string> metadata;
  for (std::uint64_t left = in.number(); left > 0; --left) {
    const std::string_view key = in.text();
    metadata.emplace(key, in.text());
  }
  const BinaryReader facts(in.text(), origin);
  return AnnexFields{outline, std::move(metadata), facts, in};
}

}  // namespace

std::uint32_t outline_of(const Value& root) {
  BinaryWriter names;
  for (const NamedEntry& tensor : stored_tensors(root)) names.text(tensor.name);
  return crc32_of(bytes_of(names.bytes()));
}

ByteChain encode_annex(const Catalog& catalog, std::uint32_t outline, const std::string& path) {
  BinaryWriter tensors;
  std::unordered_map<const Value*, std::size_t> numbers;
  std::unordered_map<const Entry*, std::size_t> first_numbers;
  walk(catalog.root, [&](const std::string&, const Value& node) {
    if (const auto* stored = node.get_if<StoredTensor>()) {
      const std::size_t number = numbers.emplace(&node, numbers.size()).first->second;
      tensors.fixed(stored->entry()->role);
      tensors.number(number - first_numbers.emplace(stored->entry().get(), number).first->second);
    }
    return true;
  });

  BinaryWriter out;
  out.fixed(outline);
  out.number(catalog.metadata.size());
  for (const auto& [key, text] : catalog.metadata) {
    out.text(key);
    out.text(text);
  }
  out.text(tensors.bytes());
  const auto number_tensor = [&](const Value& node) {
    if (!numbers.contains(&node)) {
      fail<FormatError>("{}: would lose a {} that is a dict's key or attribute", printable(path),
                        repr(node));
    }
    return numbers[&node];
  };
  ByteChain fields(out.take());
  fields.append(encode_tree(catalog.root, number_tensor));
  ByteChain annex(encode_fixed(fields.crc32()));
  annex.append(fields);
  annex.append(object_bytes(kVersion));
  return annex;
}

Value tree_in_annex(std::string_view annex, const std::string& path) {
  std::optional<AnnexFields> fields = split_annex(annex, path);
  if (!fields) return {};
  std::vector<Value> tensors;
  for (; !fields->facts.done(); tensors.emplace_back()) {
    fields->facts.fixed<Role>();
    fields->facts.number();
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
  auto& [written_outline, metadata, facts, in] = *fields;
  std::vector<Value> tensors;
  std::unordered_map<const Entry*, EntryPtr> with_role;
  for (const NamedEntry& seen : stored_tensors(catalog.root)) {
    const auto role = static_cast<Role>(facts.index(static_cast<std::size_t>(Role::buffer) + 1));
    EntryPtr& entry = with_role[seen.entry.get()];
    if (!entry) entry = make_role_entry(seen.entry, role);
    tensors.emplace_back(StoredTensor(entry));
    const EntryPtr& first =
        tensors[tensors.size() - 1 - facts.index(tensors.size())].as<StoredTensor>().entry();
    if (first != entry) catalog.former_ties.emplace_back(entry, first);
  }
  Value root = decode_tree(in, tensors);
  const std::vector<NamedEntry> placed = stored_tensors(root);
  const auto is_in_place = [](const NamedEntry& a, const Value& b) {
    return a.entry == b.as<StoredTensor>().entry();
  };
  if (!in.done() || !facts.done() ||
      !std::equal(placed.begin(), placed.end(), tensors.begin(), tensors.end(), is_in_place)) {
    in.corrupt("it does not hold each tensor once");
  }
  catalog.root = std::move(root);
  catalog.metadata = std::move(metadata);
  return true;
}

}  // namespace shardwright
