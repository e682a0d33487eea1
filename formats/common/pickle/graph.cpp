#include "formats/common/pickle/graph.h"

#include <algorithm>
#include <bit>

#include "shard/huge_pages.h"

namespace shardwright::pickle {

double Graph::real(Ref ref) const {
  return kind(ref) == Kind::real ? std::bit_cast<double>(node(ref).bits()) : 0.0;
}

Ref Graph::find(Ref dict, std::string_view key) const {
  if (kind(dict) != Kind::dict) return kAbsent;
  const std::span<const Ref> all = items(dict);
  for (std::size_t i = 0; i < all.size(); i += 2) {
    if (text(all[i]) == key) return all[i + 1];
  }
  return kAbsent;
}

GraphBuilder::GraphBuilder(std::string_view bytes) {
  graph_.bytes_ = bytes;
  // Enough for PyTorch's pickles, so the tables are not copied. Untouched pages cost nothing.
  const std::size_t likely = std::min<std::size_t>(bytes.size(), 16 << 20);
  reserve_large(graph_.nodes_, likely / 6 + 16);
  reserve_large(graph_.items_, likely / 3 + 16);
  // The constants, from kAbsent to kEmptyTuple.
  for (const Kind kind : {Kind::absent, Kind::none, Kind::boolean, Kind::boolean, Kind::tuple}) {
    add(kind);
  }
}

Graph GraphBuilder::finish(Ref root, std::size_t size) {
  graph_.root_ = root;
  graph_.size_ = size;
  return std::move(graph_);
}

Ref GraphBuilder::copied_data(Kind kind, std::string_view data) {
  const Ref ref = add(kind, graph_.decoded_.size(), data.size());
  graph_.nodes_.back().indirect = true;
  graph_.decoded_ += data;
  return ref;
}

Ref GraphBuilder::persistent(Ref id) {
  graph_.persistent_ids_.push_back(id);
  return add(Kind::persistent, Graph::number(id));
}

void GraphBuilder::extend(Ref container, std::span<const Ref> items) {
  Graph::Node& node = graph_.nodes_[Graph::number(container)];
  std::vector<Ref>& all = graph_.items_;
  const std::size_t size = node.b + items.size();
  if (size > node.c) {
    const std::size_t first = all.size();
    node.c = static_cast<std::uint32_t>(std::max<std::size_t>(size, node.b + node.b / 2));
    all.resize(first + node.c);
    std::copy_n(all.data() + node.a, node.b, all.data() + first);
    node.a = static_cast<std::uint32_t>(first);
  }
  std::copy(items.begin(), items.end(), all.data() + node.a + node.b);
  node.b = static_cast<std::uint32_t>(size);
}

void GraphBuilder::set_parts(Ref object, const Parts& parts) {
  Graph::Node& node = graph_.nodes_[Graph::number(object)];
  if (node.indirect) {
    graph_.long_parts_[node.a] = parts;
  } else if (parts.kwargs == kAbsent && parts.items == kAbsent && parts.entries == kAbsent) {
    node.c = Graph::number(parts.state);
  } else {
    node.indirect = true;
    node.a = static_cast<std::uint32_t>(graph_.long_parts_.size());
    graph_.long_parts_.push_back(parts);
  }
}

}  // namespace shardwright::pickle
