#include "runtime/names/policy/shard_rules.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "shard/fail.h"
#include "shard/geometry.h"
#include "shard/tree.h"
#include "shard/views.h"

namespace shardwright {
namespace {

// The start and length of what `rank` gets of one part of a fused dimension. `heads` is 0 if the
// part may be cut anywhere.
std::pair<std::int64_t, std::int64_t> share_of(std::int64_t size, std::int64_t heads,
                                               std::int64_t ranks, std::int64_t rank) {
  if (heads == 0) {
    const Box box = Sharding(Mesh({ranks}), {Shard{0}}).boxes({size}, static_cast<int>(rank))[0];
    return {box.offset[0], box.shape[0]};
  }
  if (heads % ranks != 0 && ranks % heads != 0)
    fail<UsageError>("{} heads cannot be shared out among {} ranks", heads, ranks);
  // With fewer heads than ranks, neighbours hold the same one.
  return {rank * heads / ranks * (size / heads), size / std::min(heads, ranks)};
}

}  // namespace

void ShardRules::set_mesh(const Setting& mesh) {
  if (mesh.kind != Setting::Kind::mapping) mesh.expected("sizes by name, such as {dp: -1, tp: 2}");
  for (const Setting& axis : mesh.children) mesh_.emplace_back(axis.key, Expression(axis));
}

void ShardRules::add(const Setting& setting, const Lets& lets) {
  Item item{setting.place(), PatternList::required(setting.at("match"))};
  const Setting* dim = setting.find("dim");
  const Setting* replicate = setting.find("replicate");
  if ((replicate != nullptr && replicate->flag()) == (dim != nullptr))
    setting.reject(fmt::format("an item of {} needs either `dim: N` or `replicate: true`",
                               quote(setting.key)));
  if (dim != nullptr && dim->kind != Setting::Kind::mapping)
    item.dims.emplace_back("", Expression(*dim));
  if (dim != nullptr && item.dims.empty()) {
    if (mesh_.empty() || dim->children.empty())
      dim->expected("an integer, or with a `mesh`, integers by its axes");
    std::vector<std::string_view> axes;
    for (const auto& axis : mesh_) axes.push_back(axis.first);
    dim->allow_keys(axes);
    for (const Setting& axis : dim->children) item.dims.emplace_back(axis.key, Expression(axis));
  }
  for (const char* key : {"parts", "heads"}) {
    const Setting* parts = setting.find(key);
    if (parts == nullptr) continue;
    if (!item.parts.empty() || dim == nullptr)
      parts->reject("give `dim`, and either `parts` or `heads`");
    item.parts = {parts->one_or_more().begin(), parts->one_or_more().end()};
    item.are_parts_heads = parts->key == "heads";
  }
  item.lets = lets;
  items_.push_back(std::move(item));
}

void ShardRules::append(const ShardRules& other, const std::string& under, const Lets& outer) {
  if (mesh_.empty()) mesh_ = other.mesh_;
  for (Item item : other.items_) {
    item.under = item.under.empty() ? under : join_name(under, item.under);
    item.lets.insert(item.lets.begin(), outer.begin(), outer.end());
    items_.push_back(std::move(item));
  }
}

Mesh ShardRules::mesh_of(int ranks, Numbers& numbers) const {
  Shape sizes;
  for (const auto& axis : mesh_) sizes.push_back(numbers(axis.second));
  const std::string wanted = to_string(sizes);
  if (const auto open = std::ranges::find(sizes, -1); open != sizes.end()) {
    *open = 1;
    if (checked_nbytes(sizes, DType::uint8) > 0) *open = ranks / numel(sizes);
  }
  if (checked_nbytes(sizes, DType::uint8) != ranks)
    fail<PolicyError>("{}: a mesh of {} does not fit a world size of {}", mesh_[0].second.place(),
                      wanted, ranks);
  return Mesh(sizes);
}

Sharding ShardRules::cut(const Item& item, const Shape& shape, int ranks, Numbers& numbers) const {
  numbers.enter(item.lets);
  const bool has_mesh = !item.dims.empty() && !item.dims[0].first.empty();
  const Mesh mesh = has_mesh ? mesh_of(ranks, numbers) : Mesh::line(ranks);
  std::vector<Placement> placements(mesh.shape().size());
  std::size_t axis = 0;
  std::size_t dim = 0;
  for (const auto& [name, expression] : item.dims) {
    if (has_mesh)
      axis = std::ranges::find(mesh_, name, &NamedNumbers::value_type::first) - mesh_.begin();
    if (axis == placements.size()) fail<UsageError>("the mesh has no axis {}", quote(name));
    dim = views::dimension(numbers(expression), shape);
    placements[axis] = Shard{static_cast<int>(dim)};
  }
  if (item.parts.empty()) return {mesh, placements};

  // The parts are cut by the last axis that the item names.
  if (std::ranges::count(placements, placements[axis]) > 1)
    fail<UsageError>("only one axis of the mesh may cut the dim that has parts");
  placements[axis] = Replicate{};
  const Sharding others(mesh, placements);
  Shape parts;
  for (const Expression& part : item.parts) parts.push_back(numbers.positive(part));
  const std::int64_t total = std::accumulate(parts.begin(), parts.end(), std::int64_t{0});
  if (shape[dim] % total != 0)
    fail<UsageError>("{} cannot be divided in the proportions {}", shape[dim], to_string(parts));
  std::vector<RankBox> shards;
  for (int rank = 0; rank < ranks; ++rank) {
    Box box = others.boxes(shape, rank)[0];
    std::int64_t start = 0;
    for (const std::int64_t part : parts) {
      const std::int64_t size = shape[dim] / total * part;
      std::tie(box.offset[dim], box.shape[dim]) =
          share_of(size, item.are_parts_heads ? part : 0, mesh.shape()[axis],
                   mesh.coordinate(rank).value()[axis]);
      box.offset[dim] += std::exchange(start, start + size);
      if (!box.empty()) shards.push_back({rank, box});
    }
  }
  return Sharding(std::move(shards));
}

Sharding ShardRules::sharding(std::string_view name, const Shape& shape, int ranks,
                              Numbers& numbers) const {
  // A mesh takes time in proportion to its ranks to make, and this is called for every tensor.
  static thread_local Mesh line = Mesh::line(1);
  if (line.shape()[0] != ranks) line = Mesh::line(ranks);
  if (shape.empty()) return {line, {Replicate{}}};
  for (const Item& item : items_) try {
      if (is_below(name, item.under) && item.patterns.matches(relative_name(name, item.under)))
        return cut(item, shape, ranks, numbers);
    } catch (const UsageError& error) {
      fail<PolicyError>("{} (shard): {}: {}", item.place, quote(name), error.what());
    }
  return {line, {Shard{0}}};
}

}  // namespace shardwright
