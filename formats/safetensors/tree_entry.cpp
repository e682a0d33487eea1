#include "formats/safetensors/tree_entry.h"

#include <resolv.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <unordered_map>
#include <unordered_set>

#include "formats/common/annex/kind_marks.h"
#include "shard/crc.h"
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
  std::map<std::string, const Value*> by_name;
  walk(root, [&](const std::string& name, const Value& node) {
    if (node.is<StoredTensor>()) by_name[name] = &node;
    return true;
  });

  BinaryWriter out;
  out.number(by_name.size());
  std::unordered_map<const Value*, std::size_t> numbers;
  std::unordered_map<const Entry*, std::size_t> first_numbers;
  for (const auto& [name, node] : by_name) {
    const std::size_t number = numbers.size();
    numbers[node] = number;
    const Entry* entry = node->as<StoredTensor>().entry().get();
    out.fixed(entry->role);
    out.number(number - first_numbers.emplace(entry, number).first->second);
  }
  const auto number_tensor = [&](const Value& node) {
    if (!numbers.contains(&node)) {
      fail<FormatError>("{}: safetensors cannot hold a {} that is a dict's key or attribute",
                        printable(path), repr(node));
    }
    return numbers[&node];
  };
  ByteChain fields(out.take());
  fields.append(encode_tree(root, number_tensor));
  const auto summed = std::make_shared<ByteChain>(encode_fixed(fields.crc32()));
  summed->append(fields);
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
  BinaryReader in(bytes, fmt::format("{}: metadata {}", path, kTreeKey));
  const auto sum = in.fixed<std::uint32_t>();
  if (sum != crc32_of(bytes_of(bytes).subspan(sizeof sum))) in.corrupt("its checksum is wrong");
  if (in.number() != names.size()) return std::nullopt;

  std::vector<std::size_t> sorted(names.size());
  std::iota(sorted.begin(), sorted.end(), 0);
  std::sort(sorted.begin(), sorted.end(), [&](auto a, auto b) { return names[a] < names[b]; });
  std::vector<Value> tensors;
  decltype(Catalog::former_ties) ties;
  std::unordered_map<const Entry*, std::string_view> unplaced;
  for (const std::size_t i : sorted) {
    const auto role = static_cast<Role>(in.index(static_cast<std::size_t>(Role::buffer) + 1));
    // The tie. Any tool may have changed one of the copies since, so each name keeps its own bytes.
    const std::size_t back = in.index(tensors.size() + 1);
    const EntryPtr entry = make_tensor(i, role);
    if (back > 0)
      ties.emplace_back(entry, tensors[tensors.size() - back].as<StoredTensor>().entry());
    unplaced[entry.get()] = names[i];
    tensors.emplace_back(StoredTensor(entry));
  }
  Value root = decode_tree(in, tensors);
  if (!in.done()) in.corrupt("bytes follow the tree");

  for (const NamedEntry& tensor : stored_tensors(root)) {
    const auto placed = unplaced.extract(tensor.entry.get());
    if (!placed || placed.mapped() != tensor.name) return std::nullopt;
  }
  if (!unplaced.empty()) return std::nullopt;
  former_ties = std::move(ties);
  return root;
}

}  // namespace shardwright::safetensors
