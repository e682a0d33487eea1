#include <algorithm>
#include <charconv>
#include <unordered_set>
#include <utility>

#include "runtime/names/rewrite/flat_tree.h"
#include "runtime/names/rewrite/module_metadata.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

Value key_of(const TreeNode& node) {
  return node.key != nullptr ? *node.key : Value(node.position);
}

const Dict& attributes_of(const TreeNode& branch) {
  static const Dict none;
  const Dict* dict = branch.value->get_if<Dict>();
  return dict != nullptr ? dict->attributes() : none;
}

void refuse_collisions(const FlatTree& tree) {
  std::unordered_map<std::string_view, const Leaf*> arrivals;
  arrivals.reserve(tree.leaves.size());
  for (const Leaf& leaf : tree.leaves) {
    if (leaf.moves()) arrivals.emplace(leaf.new_name, &leaf);
  }
  for (const Leaf& leaf : tree.leaves) {
    const auto found = arrivals.find(leaf.final_name());
    if (leaf.dropped || found == arrivals.end() || found->second == &leaf) continue;
    const Leaf& first = *found->second;
    fail<PolicyError>("{}: {} and {} collide: both would be named {}",
                      *(leaf.moves() ? leaf : first).rule, quote(first.name), quote(leaf.name),
                      quote(first.new_name));
  }
}

void record_origins(const FlatTree& tree, Catalog& catalog) {
  // All leave before any arrives, since names may swap.
  std::vector<std::pair<std::string, Origin>> arrivals;
  for (const Leaf& leaf : tree.leaves) {
    if (leaf.dropped || leaf.rule == nullptr) continue;
    std::vector<std::string> sources = leaf.other_sources;
    sources.insert(sources.begin(), leaf.name);
    Origin origin = trace(catalog, sources, *leaf.rule, !leaf.siblings.empty());
    origin.is_rearranged |= leaf.is_derived;
    for (const auto& sibling : leaf.siblings) arrivals.emplace_back(sibling.first, origin);
    if (leaf.is_derived || origin.stored_name != leaf.final_name() || !origin.other_sources.empty())
      arrivals.emplace_back(leaf.final_name(), std::move(origin));
  }
  for (const Leaf& leaf : tree.leaves) {
    if (leaf.moves() || leaf.dropped) catalog.origins.erase(leaf.name);
  }
  catalog.origins.reserve(catalog.origins.size() + arrivals.size());
  for (auto& [name, origin] : arrivals) catalog.origins[name] = std::move(origin);
}

// Turns each sibling into a leaf of its own, which moves away from its source's place. Their values
// are kept in `values`.
void add_siblings(FlatTree& tree, std::deque<Value>& values) {
  if (std::ranges::all_of(tree.leaves, [](const Leaf& leaf) { return leaf.siblings.empty(); }))
    return;
  for (Leaf& leaf : std::exchange(tree.leaves, {})) {
    auto siblings = std::exchange(leaf.siblings, {});
    tree.leaves.push_back(leaf);
    for (auto& [name, value] : siblings) {
      leaf.new_name = std::move(name);
      leaf.value = &values.emplace_back(std::move(value));
      tree.leaves.push_back(leaf);
    }
  }
}

// Builds the new tree by putting the leaves into it in their old order. Containers are made when
// their first leaf arrives, so those that get none vanish. All are dicts at first, and the ones
// that stand for lists and tuples are turned back at the end.
class Rebuilder {
 public:
  explicit Rebuilder(FlatTree& tree) : tree_(tree) {
    if (tree.branches.empty()) tree.branches.push_back({"", &no_root_});
    start(root_, tree.branches[0], "", nullptr);
    same_place_[&tree.branches[0]] = &containers_[0];
    for (const Leaf& leaf : tree.leaves) {
      if (leaf.moves() || leaf.dropped) continue;
      const TreeNode* branch = leaf.parent;
      while (branch != nullptr && staying_.insert(branch).second) {
        staying_by_name_.emplace(branch->name, branch);
        branch = branch->parent;
      }
    }
  }

  Value run() {
    // Leaves that join another container come last, so that it keeps its place and order.
    std::vector<std::pair<Leaf*, const TreeNode*>> guests;
    for (Leaf& leaf : tree_.leaves) {
      if (leaf.dropped) {
        note_move(leaf, nullptr);
      } else if (!leaf.moves()) {
        put(in_place(*leaf.parent), key_of(leaf), leaf);
      } else if (const TreeNode* host = host_of(leaf)) {
        guests.emplace_back(&leaf, host);
      } else {
        move(leaf, anchor_of(leaf));
      }
    }
    for (const auto& [leaf, host] : guests) move(*leaf, *host);
    carry_attributes();
    for (auto container = containers_.rbegin(); container != containers_.rend(); ++container) {
      restore_sequence(*container);
    }
    return std::move(root_);
  }

 private:
  struct Container {
    Value* value;
    const TreeNode* prototype;  // The old container from which it takes its type.
    std::string name;
    Container* parent;
  };

  static int depth_of(const TreeNode& node) {
    return node.parent == nullptr ? 0 : 1 + depth_of(*node.parent);
  }

  // Makes an empty container in `slot`.
  Container& start(Value& slot, const TreeNode& prototype, std::string name, Container* parent) {
    slot = Dict();
    if (const Dict* dict = prototype.value->get_if<Dict>()) slot.as<Dict>().set_kind(dict->kind());
    Container& container =
        containers_.emplace_back(Container{&slot, &prototype, std::move(name), parent});
    by_value_[&slot] = &container;
    return container;
  }

  [[noreturn]] void refuse_overlap(const std::string& name) const {
    const auto culprit = std::ranges::find_if(tree_.leaves, [&](const Leaf& leaf) {
      return leaf.moves() && is_under(leaf.new_name, name);
    });
    fail<PolicyError>("{}: {} cannot become {}: the name {} would be both a value and a subtree",
                      *culprit->rule, quote(culprit->name), quote(culprit->new_name), quote(name));
  }

  // The container under `key`, which is made if it is not there yet.
  Container& open(Container& parent, const Value& key, const TreeNode& prototype) {
    Dict& dict = parent.value->as<Dict>();
    const Value* held = dict.find(key);
    if (held == nullptr) return start(dict[key], prototype, child_name(parent.name, key), &parent);
    const auto found = by_value_.find(held);
    if (found == by_value_.end()) refuse_overlap(child_name(parent.name, key));
    return *found->second;
  }

  // The new container that has the same name as an old one.
  Container& in_place(const TreeNode& branch) {
    Container*& known = same_place_[&branch];
    if (known == nullptr) known = &open(in_place(*branch.parent), key_of(branch), branch);
    return *known;
  }

  void put(Container& container, const Value& key, Leaf& leaf) {
    Dict& dict = container.value->as<Dict>();
    const std::size_t before = dict.size();
    Value& slot = dict[key];
    if (dict.size() == before) refuse_overlap(leaf.final_name());
    slot = std::move(*leaf.value);
    note_move(leaf, &container);
  }

  // The deepest of its own containers that a moved leaf can stay in.
  const TreeNode& anchor_of(const Leaf& leaf) const {
    const TreeNode* branch = leaf.parent != nullptr ? leaf.parent : &tree_.branches[0];
    while (!is_below(leaf.new_name, branch->name)) branch = branch->parent;
    return *branch;
  }

  // A container elsewhere that stays, and that lies deeper on the way to the leaf's new name than
  // its anchor does. Null if there is none.
  const TreeNode* host_of(const Leaf& leaf) const {
    const std::size_t shallowest = anchor_of(leaf).name.size();
    for (auto name = parent_name(leaf.new_name); name.size() > shallowest;
         name = parent_name(name)) {
      const auto found = staying_by_name_.find(name);
      if (found != staying_by_name_.end()) return found->second;
    }
    return nullptr;
  }

  // The key for `text` in `container`, for what was the node `old`. A number stays an integer if it
  // was one, and becomes one in a list.
  static Value new_key(std::string_view text, const TreeNode& old, const TreeNode& container) {
    const bool in_sequence = !container.value->is<Dict>();
    if (old.parent != nullptr && text == old.own_name() && !in_sequence) return key_of(old);
    if (in_sequence || (old.parent != nullptr && key_of(old).is<std::int64_t>())) {
      std::int64_t number = 0;
      std::from_chars(text.data(), text.data() + text.size(), number);
      if (std::to_string(number) == text) return number;
    }
    return std::string(text);
  }

  // Puts a moved leaf below `anchor`. The containers whose keys still end its name are made again
  // around it: that is its trail. Whatever is left of the name becomes one dotted key.
  void move(Leaf& leaf, const TreeNode& anchor) {
    // The leaf sinks no deeper than it was, so a flat dict stays flat.
    std::string_view rest = relative_name(leaf.new_name, anchor.name);
    std::vector<const TreeNode*> trail{&leaf};
    for (int levels = depth_of(leaf) - depth_of(anchor);
         levels > 1 && ends_in(rest, trail.back()->own_name()); --levels) {
      rest.remove_suffix(trail.back()->own_name().size() + 1);
      trail.push_back(trail.back()->parent);
    }
    Container* container = &in_place(anchor);
    Value key = new_key(rest, *trail.back(), anchor);
    for (; trail.size() > 1; key = key_of(*trail.back())) {
      container = &open(*container, key, *trail.back());
      trail.pop_back();
    }
    put(*container, key, leaf);
  }

  // Records the move for each dict above the leaf that has attributes, together with the leaf's new
  // home: the container that takes that dict's part for it. That is the one made from the dict, or
  // else the one as many levels above the leaf. `holder` is null for a dropped leaf.
  void note_move(const Leaf& leaf, Container* holder) {
    int levels = 0;
    for (const TreeNode* owner = leaf.parent; owner != nullptr; owner = owner->parent, ++levels) {
      if (attributes_of(*owner).empty()) continue;
      AttributeMoves& record = owners_[owner];
      LeafMove move{relative_name(leaf.name, owner->name)};
      if (holder != nullptr) {
        Container* home = holder;
        while (home != nullptr && home->prototype != owner) home = home->parent;
        if (home == nullptr) {
          home = holder;
          for (int up = 0; up < levels && home->parent != nullptr; ++up) home = home->parent;
        }
        move.to = relative_name(leaf.final_name(), home->name);
        move.home = &home->value->as<Dict>();
        if (record.homes.empty() || record.homes.back() != home) record.homes.push_back(home);
      }
      record.changed = record.changed || move.from != move.to || record.homes.size() > 1;
      record.moves.push_back(move);
    }
  }

  void carry_attributes() {
    // Dicts that stay go first: in a home that several share, the first entry for a key is kept.
    for (const bool stays : {true, false}) {
      for (const TreeNode& branch : tree_.branches) {
        const auto found = owners_.find(&branch);
        if (found == owners_.end() || staying_.contains(&branch) != stays) continue;
        carry_attributes(branch.value->as<Dict>(), found->second);
      }
    }
  }

  // Where the leaves below one dict with attributes went.
  struct AttributeMoves {
    std::vector<LeafMove> moves;
    std::vector<Container*> homes;
    bool changed = false;
  };

  // "_metadata" is divided among the homes, module by module. Each gets a copy of any other
  // attribute.
  static void carry_attributes(const Dict& source, const AttributeMoves& owner) {
    for (const DictItem& item : source.attributes()) {
      const bool is_metadata = item.key == Value(kMetadataAttribute) && item.value.is<Dict>();
      if (is_metadata && (owner.changed || owner.homes.empty() || has(*owner.homes[0], item.key))) {
        carry_metadata(item.value.as<Dict>(), owner.moves);
        continue;
      }
      for (Container* home : owner.homes) {
        if (has(*home, item.key)) continue;
        Dict& dict = home->value->as<Dict>();
        dict.attributes()[item.key] = item.value;
        if (source.kind() == Dict::Kind::ordered) dict.set_kind(source.kind());
      }
    }
  }

  static bool has(const Container& container, const Value& attribute) {
    return std::as_const(*container.value).as<Dict>().attributes().contains(attribute);
  }

  // A list or tuple whose positions have gaps stays a dict, so that no other name changes.
  static void restore_sequence(const Container& container) {
    if (container.prototype->value->is<Dict>()) return;
    Dict& dict = container.value->as<Dict>();
    for (std::size_t i = 0; i < dict.size(); ++i) {
      if (!dict.contains(i)) return;
    }
    Value restored = container.prototype->value->is<List>() ? Value(List()) : Value(Tuple());
    for (std::size_t i = 0; i < dict.size(); ++i)
      sequence_in(restored)->push_back(std::move(dict.at(i)));
    *container.value = std::move(restored);
  }

  FlatTree& tree_;
  Value no_root_ = Dict();  // Stands for the container of a bare tensor.
  Value root_;
  std::deque<Container> containers_;
  std::unordered_map<const Value*, Container*> by_value_;
  std::unordered_map<const TreeNode*, Container*> same_place_;
  std::unordered_set<const TreeNode*> staying_;
  std::unordered_map<std::string_view, const TreeNode*> staying_by_name_;
  std::unordered_map<const TreeNode*, AttributeMoves> owners_;
};

}  // namespace

Origin trace(const Catalog& catalog, const std::vector<std::string>& sources,
             const std::string& rule, bool is_part) {
  Origin origin{.rule = rule, .is_part = is_part};
  std::vector<std::string>& names = origin.other_sources;
  const auto note_rule = [&](const std::string& earlier) {
    if (std::ranges::count(origin.earlier_rules, earlier) == 0)
      origin.earlier_rules.push_back(earlier);
  };
  for (const std::string& source : sources) {
    const Origin* before = catalog.origin_of(source);
    if (before == nullptr) {
      names.push_back(source);
      continue;
    }
    names.push_back(before->stored_name);
    names.insert(names.end(), before->other_sources.begin(), before->other_sources.end());
    std::ranges::for_each(before->earlier_rules, note_rule);
    note_rule(before->rule);
    origin.is_part = origin.is_part || before->is_part;
    origin.is_rearranged |= before->is_rearranged;
  }
  origin.stored_name = names[0];
  std::unordered_set<std::string> seen{names[0]};
  std::erase_if(names, [&](const std::string& name) { return !seen.insert(name).second; });
  return origin;
}

void rebuild(FlatTree& tree, Catalog& catalog) {
  record_origins(tree, catalog);
  std::deque<Value> added;
  add_siblings(tree, added);
  const auto is_marked = [](const Leaf& leaf) { return leaf.moves() || leaf.dropped; };
  if (std::none_of(tree.leaves.begin(), tree.leaves.end(), is_marked)) return;
  refuse_collisions(tree);
  catalog.root = Rebuilder(tree).run();
}

}  // namespace shardwright
