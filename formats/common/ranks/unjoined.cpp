#include "formats/common/ranks/unjoined.h"

#include <map>

#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {

void Unjoined::append_pieces(const Box&, const Destination&, std::vector<Piece>&) const {
  throw FormatError(defect());
}

std::string Unjoined::defect() const {
  return fmt::format(
      "{}: each of {} ranks holds a part or a copy of it, and the files do not say which; a "
      "policy's `join` rule does, as in the shipped meta-llama and megatron-llama",
      printable(origin_), parts.size());
}

Value pair_parts(std::span<const Value> roots, const std::string& origin,
                 std::vector<Equality>& equalities) {
  if (roots.size() == 1) return roots[0];
  std::map<std::string, std::vector<EntryPtr>> by_name;
  for (std::size_t rank = 0; rank < roots.size(); ++rank) {
    for (auto& [name, entry] : stored_tensors(roots[rank]))
      by_name[name].push_back(std::move(entry));
    for (const auto& [name, parts] : by_name) {
      if (parts.size() == rank + 1) continue;
      fail<FormatError>("{}: the files do not belong together: not all have one {}",
                        printable(origin), quote(name));
    }
  }
  std::map<std::vector<EntryPtr>, EntryPtr> tied;
  Value root = roots[0];
  walk(root, [&](const std::string& name, Value& node) {
    if (!is_tensor(node)) return true;
    const std::vector<EntryPtr>& parts = by_name.at(name);
    if (!parts[0]->shape.empty()) {
      EntryPtr& entry = tied[parts];
      if (!entry) entry = std::make_shared<Unjoined>(parts, origin);
      node = StoredTensor(entry);
      return false;
    }
    for (std::size_t rank = 1; rank < parts.size(); ++rank) {
      equalities.push_back({parts[0], parts[rank],
                            fmt::format("{}: ranks 0 and {} hold different values for {}",
                                        printable(origin), rank, quote(name))});
    }
    return false;
  });
  return root;
}

}  // namespace shardwright
