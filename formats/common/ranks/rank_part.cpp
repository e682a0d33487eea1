#include "formats/common/ranks/rank_part.h"

#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

void append_parts(const Value& node, std::vector<const RankPart*>& parts) {
  if (const RankPart* part = as_rank_part(node)) parts.push_back(part);
  for_each_child(node, [&](const Value&, const Value& child) { append_parts(child, parts); });
}

}  // namespace

void RankPart::append_pieces(const Box&, const Destination&, std::vector<Piece>&) const {
  throw FormatError(defect());
}

std::string RankPart::defect() const {
  return fmt::format("{}: cannot read {}", printable(path),
                     refusal.empty() ? "one rank's shard of a tensor on its own" : refusal);
}

bool RankPart::is_whole() const {
  std::int64_t left = numel(shape);
  for (const Chunk& chunk : chunks) {
    if (left > 0) left -= numel(chunk.box.shape);
  }
  return left <= 0;
}

const RankPart* as_rank_part(const Value& value) {
  const auto* tensor = value.get_if<StoredTensor>();
  return tensor != nullptr ? dynamic_cast<const RankPart*>(tensor->entry().get()) : nullptr;
}

std::vector<const RankPart*> rank_parts(const Value& root) {
  std::vector<const RankPart*> parts;
  append_parts(root, parts);
  return parts;
}

}  // namespace shardwright
