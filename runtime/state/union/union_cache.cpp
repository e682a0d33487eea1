#include "runtime/state/union/union_cache.h"

#include <map>
#include <utility>

#include "runtime/names/optimizer/optimizer.h"
#include "runtime/state/union/rank_state.h"
#include "shard/binary.h"
#include "shard/tree.h"
#include "shard/tree_codec.h"

namespace shardwright {
namespace {

// Parameter groups count as one value, since the union's need not be any one rank's.
bool is_plain_leaf(const Value& node) {
  return are_named_groups(node) || !(is_tensor(node) || node.is<Dict>() || node.is<List>() ||
                                     node.is<Tuple>() || node.is<Object>());
}

// Calls `visit` for each plain leaf, with what `own` has in its place, or null.
template <class Node, class Visit>
void for_each_plain_leaf(Node& node, const Value* own, const Visit& visit) {
  if (is_plain_leaf(node)) return visit(node, own);
  for_each_child(node, std::function<void(const Value&, Node&)>([&](const Value& key, Node& child) {
                   for_each_plain_leaf(child, child_of(own, key), visit);
                 }));
}

std::string encode_plain(const Value& value) {
  BinaryWriter out;
  encode_tree(value, {}, out);
  return out.take();
}

Value decode_plain(std::string_view encoded) {
  BinaryReader in(encoded);
  return decode_tree(in, {});
}

}  // namespace

UnionCache::PlainValues UnionCache::plain_values(const Value& own, int rank) {
  Value structure = own;
  for_each_plain_leaf(structure, nullptr, [](Value& leaf, const Value*) { leaf = None(); });
  next_structure_ = encode_notes(structure, rank);
  if (next_structure_ != structure_) return {};
  std::map<std::size_t, std::string> values;
  std::size_t position = 0;
  for_each_plain_leaf(std::as_const(united_), &own, [&](const Value&, const Value* mine) {
    if (mine != nullptr) values.emplace(position, encode_plain(*mine));
    ++position;
  });
  return values;
}

void UnionCache::merge(PlainValues& all, PlainValues&& later) {
  if (!all || !later) return all.reset();
  for (const auto& [position, own] : *later) {
    std::string& known = all->try_emplace(position, own).first->second;
    if (known == own) continue;
    // For any other difference, making the union anew gives the error.
    Value groups = decode_plain(known);
    const Value more = decode_plain(own);
    if (!are_named_groups(groups) || !are_named_groups(more) ||
        merge_groups(groups.as<List>(), more.as<List>()))
      return all.reset();
    known = encode_plain(groups);
  }
}

Value UnionCache::renewed(const PlainValues& merged) const {
  Value united = united_;
  std::size_t position = 0;
  for_each_plain_leaf(united, nullptr, [&](Value& leaf, const Value*) {
    leaf = decode_plain(merged.value().at(position++));
  });
  return united;
}

void UnionCache::remember(Value united) {
  united_ = std::move(united);
  structure_ = std::move(next_structure_);
}

}  // namespace shardwright
