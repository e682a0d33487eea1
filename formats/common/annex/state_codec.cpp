#include "formats/common/annex/state_codec.h"

#include <algorithm>
#include <unordered_map>

#include "shard/crc.h"
#include "shard/fail.h"
#include "shard/tree.h"
#include "shard/tree_codec.h"

namespace shardwright {

EncodedState encode_state(const Value& root, TensorOrder order, const std::string& path) {
  std::vector<std::pair<std::string, const Value*>> tensors;
  walk(root, [&](const std::string& name, const Value& node) {
    if (node.is<StoredTensor>()) tensors.emplace_back(name, &node);
    return true;
  });
  if (order == TensorOrder::by_name) std::ranges::sort(tensors);

  BinaryWriter table;
  std::unordered_map<const Value*, std::size_t> numbers;
  std::unordered_map<const Entry*, std::size_t> first_numbers;
  for (const auto& [name, node] : tensors) {
    const std::size_t number = numbers.emplace(node, numbers.size()).first->second;
    const Entry* entry = node->as<StoredTensor>().entry().get();
    table.fixed(entry->role);
    table.number(number - first_numbers.emplace(entry, number).first->second);
  }
  const auto number_tensor = [&](const Value& node) {
    if (!numbers.contains(&node)) {
      fail<FormatError>("{}: would lose a {} that is a dict's key or attribute", printable(path),
                        repr(node));
    }
    return numbers[&node];
  };
  return {tensors.size(), table.take(), encode_tree(root, number_tensor)};
}

std::vector<Value> decode_tensor_table(
    BinaryReader& in, std::size_t count,
    const std::function<EntryPtr(std::size_t, Role)>& make_tensor,
    decltype(Catalog::former_ties)& former_ties) {
  std::vector<Value> tensors;
  for (std::size_t i = 0; i < count; ++i) {
    const auto role = static_cast<Role>(in.index(static_cast<std::size_t>(Role::buffer) + 1));
    const EntryPtr entry = make_tensor(i, role);
    tensors.emplace_back(StoredTensor(entry));
    const EntryPtr& first = tensors[i - in.index(i + 1)].as<StoredTensor>().entry();
    if (first != entry) former_ties.emplace_back(entry, first);
  }
  return tensors;
}

ByteChain with_checksum(const ByteChain& fields) {
  ByteChain summed(encode_fixed(fields.crc32()));
  summed.append(fields);
  return summed;
}

BinaryReader checked_fields(std::string_view bytes, std::string origin) {
  BinaryReader in(bytes, std::move(origin));
  const auto sum = in.fixed<std::uint32_t>();
  if (sum != crc32_of(bytes_of(bytes.substr(sizeof sum)))) in.corrupt("its checksum is wrong");
  return in;
}

}  // namespace shardwright
