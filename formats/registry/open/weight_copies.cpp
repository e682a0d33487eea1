#include "formats/registry/open/weight_copies.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "formats/common/ranks/replicas.h"
#include "shard/borrowed_checksum.h"
#include "shard/geometry.h"
#include "shard/strided_loop.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

constexpr std::int64_t kSampledBytes = 1 << 20;
constexpr std::size_t kMostSampledTensors = 1024;
// Elements that lie far apart, as in a row of a transposed matrix, take a request each.
constexpr std::int64_t kScatteredSample = 8;

// "model" for model.safetensors.index.json and for pytorch_model.bin; empty for no weights file.
std::string_view model_named_by(std::string_view name) {
  if (constexpr std::string_view kIndex = ".index.json"; name.ends_with(kIndex))
    name.remove_suffix(kIndex.size());
  for (const std::string_view extension : {".safetensors", ".bin", ".pt", ".pth", ".ckpt"}) {
    if (!name.ends_with(extension)) continue;
    name.remove_suffix(extension.size());
    return name == "pytorch_model" ? "model" : name;
  }
  return {};
}

// No prefix, and the first one or two components of a few of the names.
std::set<std::string> likely_prefixes(const std::vector<NamedEntry>& tensors) {
  std::set<std::string> prefixes{""};
  for (std::size_t part = 0; part < 3 && !tensors.empty(); ++part) {
    const std::string& name = tensors[(tensors.size() - 1) * part / 2].name;
    const std::size_t first = name.find('.');
    prefixes.insert(name.substr(0, first + 1));
    prefixes.insert(name.substr(0, name.find('.', first + 1) + 1));
  }
  return prefixes;
}

struct Twins {
  const NamedEntry* own;
  const Entry* other;
};

// By name, after the change of prefix that pairs the most. Ties and buffers may be in one only.
std::vector<Twins> find_twins(const std::vector<NamedEntry>& own,
                              const std::vector<NamedEntry>& others) {
  std::unordered_map<std::string_view, const Entry*> by_name;
  for (const NamedEntry& tensor : others) by_name.emplace(tensor.name, tensor.entry.get());
  std::vector<Twins> best;
  for (const std::string& from : likely_prefixes(own)) {
    for (const std::string& to : likely_prefixes(others)) {
      if (best.size() >= std::min(own.size(), others.size())) return best;
      std::vector<Twins> twins;
      for (const NamedEntry& tensor : own) {
        auto twin = by_name.find(tensor.name);
        if (twin == by_name.end() && tensor.name.starts_with(from)) {
          const std::string renamed = to + tensor.name.substr(from.size());
          // A change of prefix must not pair one layer with another.
          if (!std::ranges::binary_search(own, renamed, {}, &NamedEntry::name))
            twin = by_name.find(renamed);
        }
        if (twin != by_name.end()) twins.push_back({&tensor, twin->second});
      }
      if (twins.size() > best.size()) best = std::move(twins);
    }
  }
  return best;
}

bool agree_in(ReplicaComparer& replicas, const Entry& a, const Entry& b, const Box& box) {
  const std::optional<Piece> first = sole_piece(a, box);
  const std::optional<Piece> second = sole_piece(b, box);
  if (!first || !second) return true;
  const DType x = first->conversion.stored();
  const DType y = second->conversion.stored();
  if (x == y) return replicas.are_equal(*first, *second);
  // Buffers such as masks have changed their dtype between versions of a library.
  if (!is_roundable(x) || !is_roundable(y)) return true;
  const DType precision = size_of(x) < size_of(y) || x == DType::bfloat16 ? x : y;
  return replicas.have_equal_digests(slot_of(*first, precision), slot_of(*second, precision));
}

// Compares a small tensor whole, and the start, middle and end of a larger one.
bool agree_in_samples(ReplicaComparer& replicas, const Entry& a, const Entry& b,
                      std::int64_t bytes) {
  const Box whole = Box::whole(a.shape);
  const std::int64_t count = numel(a.shape);
  if (count * size_of(a.dtype) <= bytes) return agree_in(replicas, a, b, whole);
  const auto is_scattered = [&](const Entry& entry) {
    const std::optional<Piece> piece = sole_piece(entry, whole);
    return piece && !is_row_major(*piece);
  };
  const std::int64_t length =
      is_scattered(a) || is_scattered(b) ? kScatteredSample : bytes / size_of(a.dtype) / 3;
  for (const std::int64_t start : {std::int64_t{0}, (count - length) / 2, count - length}) {
    for (const Box& box : boxes_of_range(whole, start, start + length)) {
      if (!agree_in(replicas, a, b, box)) return false;
    }
  }
  return true;
}

// `own` under the checksum of `other`; null unless that one covers exactly the same bytes.
EntryPtr with_checksum_of(const Entry& own, const Entry& other) {
  const Box whole = Box::whole(own.shape);
  std::optional<Piece> borrower = sole_piece(own, whole);
  const std::optional<Piece> lender = sole_piece(other, whole);
  const auto is_plain = [&](const std::optional<Piece>& piece) {
    return piece && piece->conversion.is_identity() && is_row_major(*piece);
  };
  if (own.dtype != other.dtype || !is_plain(borrower) || !is_plain(lender)) return nullptr;
  const Checksum& lent = lender->source.checksum;
  if (borrower->source.checksum.kind != Checksum::Kind::none ||
      lent.kind != Checksum::Kind::whole ||
      lent.end - lent.begin != numel(own.shape) * size_of(own.dtype))
    return nullptr;
  borrower->source.checksum = borrow_checksum(lent, borrower->offset);
  const StoredView view{borrower->source, borrower->offset,
                        row_major_strides(own.shape, size_of(own.dtype))};
  return make_entry(own.dtype, own.shape, view, own.role);
}

void borrow_checksums(Catalog& catalog, const std::vector<Twins>& all_twins) {
  std::unordered_map<EntryPtr, EntryPtr> checked;
  for (const auto& [own, other] : all_twins) {
    if (EntryPtr entry = with_checksum_of(*own->entry, *other))
      checked.emplace(own->entry, std::move(entry));
  }
  const auto replaced = [&](const EntryPtr& entry) {
    const auto found = checked.find(entry);
    return found != checked.end() ? found->second : entry;
  };
  walk(catalog.root, [&](const std::string&, Value& node) {
    if (node.is<StoredTensor>()) node = StoredTensor(replaced(node.as<StoredTensor>().entry()));
    return true;
  });
  for (auto& tie : catalog.former_ties) tie = {replaced(tie.first), replaced(tie.second)};
}

}  // namespace

bool are_named_as_copies(std::string_view first, std::string_view second) {
  const std::string_view model = model_named_by(first);
  return first != second && !model.empty() && model == model_named_by(second);
}

CopyVerdict compare_with_copy(const OpenContext& context, Catalog& catalog, const Catalog& copy) {
  std::vector<NamedEntry> own = stored_tensors(catalog.root);
  std::ranges::sort(own, {}, &NamedEntry::name);
  const std::vector<NamedEntry> others = stored_tensors(copy.root);
  const std::vector<Twins> twins = find_twins(own, others);
  if (twins.empty()) return {};

  ReplicaComparer replicas(context);
  const std::size_t step = (twins.size() - 1) / kMostSampledTensors + 1;
  const auto share = static_cast<std::int64_t>(kSampledBytes * step / twins.size());
  for (std::size_t i = 0; i < twins.size(); ++i) {
    const Entry& entry = *twins[i].own->entry;
    if (entry.shape != twins[i].other->shape ||
        (i % step == 0 && !agree_in_samples(replicas, entry, *twins[i].other, share)))
      return {Agreement::different, twins[i].own->name};
  }
  borrow_checksums(catalog, twins);
  return {Agreement::same, ""};
}

}  // namespace shardwright
