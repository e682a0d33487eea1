#include "runtime/names/rewrite/module_metadata.h"

#include <algorithm>
#include <unordered_map>

#include "shard/tree.h"

namespace shardwright {
namespace {

// Evidence that the module at `from` is now at `to` in the dict `home`. If several modules claim
// one place, the claim with the least `doubt` wins.
struct Claim {
  std::string_view from;
  std::string_view to;
  Dict* home;
  int doubt;
};

// The doubt for a path that merely starts both the old and the new name of a leaf.
constexpr int kMereAncestor = 1 << 30;

class Claims {
 public:
  explicit Claims(std::size_t leaves) { by_source_.reserve(leaves); }

  // A leaf that goes from "a.b.w" to "x.b.w" is good evidence that module "a.b" is now "x.b", and
  // weaker evidence that "a" is now "x".
  void add_leaf(const LeafMove& move) {
    std::string_view from = parent_name(move.from);
    for (std::string_view path = from; by_source_.try_emplace(path).second;) {
      path = parent_name(path);
    }
    if (move.home == nullptr) return;
    // Parents correspond for as long as their children's own names agree.
    std::string_view to = parent_name(move.to);
    for (int doubt = from == to ? 0 : 1;; doubt += 2) {
      if (!add({from, to, move.home, doubt})) return;
      if (from.empty() || to.empty() || last_component(from) != last_component(to)) break;
      from = parent_name(from);
      to = parent_name(to);
    }
    while (!is_under(to, from)) from = parent_name(from);
    while (add({from, from, move.home, kMereAncestor})) from = parent_name(from);
  }

  // Call this once all leaves have been added.
  void settle() {
    for (const Claim& claim : claims_) by_source_[claim.from].push_back(&claim);
  }

  // The claims that a module has won. Null for a module without leaves.
  const std::vector<const Claim*>* of(std::string_view module) const {
    const auto found = by_source_.find(module);
    return found == by_source_.end() ? nullptr : &found->second;
  }

  bool is_taken(Dict* home, std::string_view path) const {
    return by_place_.at(home).contains(path);
  }

 private:
  // Returns false if the claims for the module's parents have been added already, by another leaf.
  bool add(const Claim& claim) {
    const auto place = by_place_[claim.home].try_emplace(claim.to, claims_.size());
    if (place.second) {
      claims_.push_back(claim);
      return true;
    }
    Claim& held = claims_[place.first->second];
    if (claim.doubt >= held.doubt) return claim.from != held.from && !claim.from.empty();
    held = claim;
    return true;
  }

  std::vector<Claim> claims_;
  std::unordered_map<Dict*, std::unordered_map<std::string_view, std::size_t>> by_place_;
  std::unordered_map<std::string_view, std::vector<const Claim*>> by_source_;
};

// Adds an entry to the metadata of `home`, unless it has one for that path.
void give(Dict& home, const Value& path, const Value& facts) {
  Value& attribute = home.attributes()[kMetadataAttribute];
  if (!attribute.is<Dict>()) {
    attribute = Dict();
    attribute.as<Dict>().set_kind(Dict::Kind::ordered);
    home.set_kind(Dict::Kind::ordered);  // A plain Python dict cannot have attributes.
  }
  Dict& metadata = attribute.as<Dict>();
  const std::size_t before = metadata.size();
  Value& slot = metadata[path];
  if (metadata.size() > before) slot = facts;
}

}  // namespace

void carry_metadata(const Dict& metadata, std::span<const LeafMove> moves) {
  if (moves.empty()) return;
  Claims claims(moves.size());
  for (const LeafMove& move : moves) claims.add_leaf(move);
  claims.settle();
  for (const DictItem& item : metadata) {
    const std::string module = key_name(item.key);
    if (const auto* own = claims.of(module)) {
      for (const Claim* claim : *own) give(*claim->home, std::string(claim->to), item.value);
      continue;
    }
    // A module without leaves, such as an activation, follows its nearest parent that has some.
    std::string_view parent = parent_name(module);
    while (claims.of(parent) == nullptr) parent = parent_name(parent);
    const auto& options = *claims.of(parent);
    if (options.empty()) continue;
    const auto doubt = [](const Claim* claim) {
      return std::pair(claim->doubt == kMereAncestor, claim->from != claim->to);
    };
    const Claim& best = **std::ranges::min_element(options, {}, doubt);
    const std::string path = join_name(best.to, relative_name(module, parent));
    if (!claims.is_taken(best.home, path)) give(*best.home, path, item.value);
  }
}

}  // namespace shardwright
