#include "formats/safetensors/tree_entry.h"

#include <resolv.h>

#include <algorithm>

#include <numeric>
#include <unordered_map>
#include <unordered_set>

#include "formats/common/annex/kind_marks.h"
#include "formats/common/annex/state_codec.h"
#include "shard/fail.h"
#include "shard/tree_codec.h"

namespace shardwright::safetensors {
namespace {

constexpr std::string_view kVersionPrefix = "1:";

// Three bytes become four characters, so only the last part may have another size.
void stream_base64(const ByteChain& bytes, const ByteSink& sink) {
  constexpr std::size_t kStep = 3 << 16;
  std::string held;
  std::string text;
  const auto flush = [&] {
    text.resize(held.size() / 3 * 4 + 5);
    text.resize(b64_ntop(reinterpret_cast<const unsigned char*>(held.data()), held.size(),
                         text.data(), text.size()));
    sink(text);
    held.clear();
  };
  bytes.stream([&](std::string_view part) {
    while (!part.empty()) {
      const std::size_t taken = std::min(part.size(), kStep - held.size());
      held += part.substr(0, taken);
      part.remove_prefix(taken);
      if (held.size() == kStep) flush();
    }
  });
  flush();
}

// Empty if `text` is not base64.
std::string from_base64(const std::string& text) {
  std::string bytes(text.size(), '\0');
  bytes.resize(std::max(
      0, b64_pton(text.c_str(), reinterpret_cast<unsigned char*>(bytes.data()), bytes.size())));
  return bytes;
}

bool is_told_by_names(const Value& root) {
  const auto* dict = root.get_if<Dict>();
  // A flat dict of NumPy arrays gives the same file as one of PyTorch's tensors.
  if (dict == nullptr || dict->kind() != Dict::Kind::plain ||
      !std::all_of(dict->attributes().begin(), dict->attributes().end(), is_kind_mark)) {
    return false;
  }
  std::unordered_set<const Entry*> seen;
  return std::all_of(dict->begin(), dict->end(), [&](const DictItem& item) {
    const auto* tensor = item.value.get_if<StoredTensor>();
    return item.key.is<std::string>() && tensor != nullptr &&
           tensor->entry()->role == Role::plain && seen.insert(tensor->entry().get()).second;
  });
}

}  // namespace

ByteChain encode_tree_entry(const Value& root, const std::string& path) {
  if (is_told_by_names(root)) return {};
  const EncodedState state = encode_state(root, TensorOrder::by_name, path);
  BinaryWriter count;
  count.number(state.tensors);
  ByteChain fields(count.take() + state.table);
  fields.append(state.tree);
  const auto summed = std::make_shared<ByteChain>(with_checksum(fields));
  ByteChain text{std::string(kVersionPrefix)};
  text.append((summed->size() + 2) / 3 * 4,
              [summed](const ByteSink& sink) { stream_base64(*summed, sink); });
  return text;
}

std::optional<Value> decode_tree_entry(
    const std::string& text, const std::vector<std::string_view>& names,
    const std::function<EntryPtr(std::size_t, Role)>& make_tensor, const std::string& path,
    decltype(Catalog::former_ties)& former_ties) {
  if (!text.starts_with(kVersionPrefix)) return std::nullopt;
  const std::string bytes = from_base64(text.substr(kVersionPrefix.size()));
  BinaryReader in = checked_fields(bytes, fmt::format("{}: metadata {}", path, kTreeKey));
  if (in.number() != names.size()) return std::nullopt;

  std::vector<std::size_t> sorted(names.size());
  std::iota(sorted.begin(), sorted.end(), 0);
  std::sort(sorted.begin(), sorted.end(), [&](auto a, auto b) { return names[a] < names[b]; });
  decltype(Catalog::former_ties) ties;
  std::unordered_map<const Entry*, std::string_view> unplaced;
  const auto make_sorted = [&](std::size_t number, Role role) {
    EntryPtr entry = make_tensor(sorted[number], role);
    unplaced[entry.get()] = names[sorted[number]];
    return entry;
  };
  const std::vector<Value> tensors = decode_tensor_table(in, names.size(), make_sorted, ties);
  Value root = decode_tree(in, tensors);
  if (!in.done()) in.corrupt("bytes follow the tree");

  // The entry counts only if its tree gives every tensor the name that it has in the file.
  for (const NamedEntry& tensor : stored_tensors(root)) {
    const auto placed = unplaced.extract(tensor.entry.get());
    if (!placed || placed.mapped() != tensor.name) return std::nullopt;
  }
  if (!unplaced.empty()) return std::nullopt;
  former_ties = std::move(ties);
  return root;
}

}  // namespace shardwright::safetensors
