#include "runtime/state/target/match_module.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <unordered_map>
#include <unordered_set>

#include "runtime/names/match/wrappers.h"
#include "runtime/state/module/module_parts.h"
#include "shard/any_tensor.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

using Node = SavedIndex::Node;
// Paths that differ only by wrappers, by their bare form, innermost first.
using PathsByBareForm = std::unordered_map<std::string, std::vector<std::string>>;

void add_path(PathsByBareForm& paths, const std::string& path) {
  std::vector<std::string>& alike = paths[bare_path(path)];
  const auto longer = [](const std::string& a, const std::string& b) {
    return a.size() > b.size();
  };
  alike.insert(std::upper_bound(alike.begin(), alike.end(), path, longer), path);
}

// relative_name(), but for `prefix` itself it gives "".
std::string below(std::string_view name, std::string_view prefix) {
  return std::string(name.substr(prefix.empty() ? 0 : std::min(prefix.size() + 1, name.size())));
}

std::string join_paths(const std::string& outer, const std::string& inner) {
  return inner.empty() ? outer : join_name(outer, inner);
}

// Fills the targets of `bindings`, which belong to `matching`, at once, so that a module's own code
// finds them loaded. Those that are loaded, kept or missing are passed over. If one does not fit,
// the load is bound to fail: then this fills none, and returns false.
bool load_ahead(std::span<Binding* const> bindings, Matching& matching, const MatchContext& context,
                EarlyRead how) {
  // The check works on copies, since the check of all bindings reports on these again.
  Matching batch;
  for (const Binding* binding : bindings) {
    if (!binding->is_loaded) batch.bindings.push_back(*binding);
  }
  check_bindings(batch, context);
  if (!batch.mismatch.misfits.empty()) return false;
  if (batch.bindings.empty()) return true;

  context.fill_bindings(std::move(batch.bindings), how);
  // The later check will find the new shapes in place, and so cannot report these.
  std::ranges::move(batch.report.resized, std::back_inserter(matching.report.resized));
  std::ranges::sort(batch.report.kept);
  for (Binding* binding : bindings) {
    if (binding->entry && !std::ranges::binary_search(batch.report.kept, binding->name))
      binding->is_loaded = true;
  }
  return true;
}

// Follows PyTorch's load_state_dict(). gather() makes the state dict that the module would be given
// there, of unread tensors under the module's own keys. That goes through the hooks: visit() runs
// those of a C++ module, and hand_over() has a hosted one run its own. What the module then asks
// for becomes bindings, and run() reports the rest.
class ModuleMatcher {
 public:
  ModuleMatcher(const ModuleScope& scope, SavedIndex& saved, const MatchContext& context,
                Matching& matching)
      : scope_(scope), saved_(saved), context_(context), matching_(matching) {
    if (scope.hosted != nullptr) {
      for (const std::string& path : scope.hosted->paths()) add_path(own_paths_, path);
    } else {
      for_each_module(*scope.module,
                      [&](const std::string& path, const Module&) { add_path(own_paths_, path); });
    }
    find_metadata();
  }

  std::vector<Renamed> run() {
    Dict state = gather();
    scope_.hosted != nullptr ? hand_over(state) : visit(*scope_.module, "", state);

    // Hooks may have added to the list of missing keys, or taken from it.
    std::unordered_set<std::string> missing(keys_->missing_keys.begin(), keys_->missing_keys.end());
    for (auto& [key, binding] : unmet_) {
      if (missing.erase(key) > 0) matching_.bindings.push_back(std::move(binding));
    }
    for (const std::string& key : keys_->missing_keys) {
      if (missing.erase(key) > 0) note_missing({full(key), "a hook's"}, matching_, context_.policy);
    }
    for (const std::string& key : keys_->unexpected_keys) {
      if (const auto given = given_.find(key); given != given_.end()) {
        for (Node& node : saved_.subtree(*given->second)) node.is_taken = false;
      } else {
        matching_.leftovers.push_back({{full(key), "a hook's"}, Leftover::unexpected});
      }
    }
    for (const std::string& error : errors_) matching_.mismatch.other.push_back(error);
    return std::move(renamed_);
  }

 private:
  std::string full(const std::string& key) const { return join_name(scope_.name, key); }
  bool through_wrappers() const { return context_.policy.matches_wrappers(); }

  // Indexes the saved metadata by the modules' full paths, since the state dicts of the file need
  // not begin where the target's modules do.
  void find_metadata() {
    for (const Node& node : saved_.nodes()) {
      const auto* dict = node.value->get_if<Dict>();
      const Value* metadata =
          dict != nullptr ? dict->attributes().find(kMetadataAttribute) : nullptr;
      if (metadata == nullptr || !metadata->is<Dict>()) continue;
      for (const DictItem& item : metadata->as<Dict>()) {
        const std::string path = join_paths(node.name, key_name(item.key));
        if (item.value.is<Dict>() && metadata_.emplace(path, &item.value.as<Dict>()).second) {
          add_path(saved_paths_, path);
        }
      }
    }
  }

  // The saved metadata of the module at `path`. A wrapper has metadata of its own, and the two
  // sides may have different wrappers. So paths that differ only by wrappers pair up from the
  // innermost outwards.
  const Dict& metadata_of(const std::string& path) const {
    static const Dict none;
    std::string saved_path = join_paths(scope_.name, path);
    if (const auto saved = saved_paths_.find(bare_path(saved_path));
        through_wrappers() && saved != saved_paths_.end()) {
      const std::vector<std::string>& own = own_paths_.at(bare_path(path));
      const std::size_t depth = std::find(own.begin(), own.end(), path) - own.begin();
      if (depth >= saved->second.size()) return none;
      saved_path = saved->second[depth];
    }
    const auto found = metadata_.find(saved_path);
    return found != metadata_.end() ? *found->second : none;
  }

  // For a saved name that is none of the module's keys, the key under which its hooks should see
  // it: with the wrappers that the nearest submodule has in the target. Nothing if it lies outside
  // the module.
  std::optional<std::string> key_for(const std::string& name, const std::string& bare_scope) const {
    if (!through_wrappers() || exact_owners_.contains(parent_name(name))) {
      return is_under(name, scope_.name) ? std::optional(below(name, scope_.name)) : std::nullopt;
    }
    const std::string bare = without_wrappers(name);
    if (!is_under(bare, bare_scope)) return std::nullopt;
    const std::string key = below(bare, bare_scope);
    for (std::string owner = key; !owner.empty();) {
      owner.resize(parent_name(owner).size());
      if (const auto own = own_paths_.find(owner); own != own_paths_.end()) {
        return join_name(own->second.front(), below(key, owner));
      }
    }
    return std::nullopt;
  }

  Dict gather() {
    Dict state;
    std::unordered_set<std::string> claimed;
    const auto give = [&](const std::string& key, Node& node) {
      state[key] = *node.value;
      given_.emplace(key, &node);
      saved_.take(node);
    };
    for (const auto& [key, node] : scope_.keys) {
      claimed.insert(key);
      if (node == nullptr) continue;
      give(key, *node);
      if (node->name == full(key)) exact_owners_.insert(parent_name(node->name));
    }
    const std::string bare_scope = bare_path(scope_.name);
    for (Node& node : saved_.nodes()) {
      if (!node.is_leaf || node.is_taken) continue;
      // A key of the module's own that was left unmatched was ambiguous, and stays unmatched.
      const auto key = key_for(node.name, bare_scope);
      if (key && claimed.insert(*key).second) give(*key, node);
    }
    return state;
  }

  // Records a rename, if a hook has moved the tensor under `key` there from another key.
  void note_source(const std::string& key, const Value& tensor) {
    const auto own = given_.find(key);
    if (!tensor.is<StoredTensor>() || (own != given_.end() && *own->second->value == tensor))
      return;
    if (given_by_entry_.empty()) {
      for (const auto& item : given_) {
        if (const auto* stored = item.second->value->get_if<StoredTensor>())
          given_by_entry_.emplace(stored->entry(), item.second);
      }
    }
    if (const auto source = given_by_entry_.find(entry_of(tensor)); source != given_by_entry_.end())
      renamed_.push_back({full(key), source->second});
  }

  void bind(const std::string& key, const Value& target, const Dict& state) {
    if (!target.is<Tensor>() && !target.is<ShardedTensor>()) {
      fail<UsageError>("a hook asked to load {} into a {}", quote(key), target.type_name());
    }
    Binding binding{full(key), full(key), target};
    const Value* found = state.find(key);
    if (found == nullptr) {
      keys_->missing_keys.push_back(key);
      unmet_.emplace_back(key, std::move(binding));
      return;
    }
    if (const auto given = given_.find(key); given != given_.end()) {
      binding.saved_name = given->second->name;
    }
    if (is_tensor(*found)) {
      binding.entry = entry_of(*found);
      note_source(key, *found);
      matching_.bindings.push_back(std::move(binding));
    } else if (context_.policy.keeps(binding.name)) {
      matching_.bindings.push_back(std::move(binding));
    } else {
      matching_.mismatch.misfits.push_back(
          {binding.name, binding.saved_name, form_of(target), form_of(*found), ""});
    }
  }

  // For a module whose code may look at any tensor: fills all that has been matched since the last
  // call, in one plan. Once the load is bound to fail, it leaves the target alone.
  void catch_up() {
    if (is_hopeless_ || !matching_.mismatch.empty()) return;
    std::list<Binding>& all = matching_.bindings;
    std::vector<Binding*> fresh;
    const auto count = static_cast<std::ptrdiff_t>(all.size() - caught_up_);
    for (auto binding = std::prev(all.end(), count); binding != all.end(); ++binding)
      fresh.push_back(&*binding);
    is_hopeless_ = !load_ahead(fresh, matching_, context_, EarlyRead::with_others);
    caught_up_ = all.size();
  }

  void hand_over(const Dict& state) {
    const auto request = [&](const std::string& key, const Value& target,
                             const std::string& given_key, const Value& source) {
      const auto given = given_.find(given_key);
      Binding& binding = matching_.bindings.emplace_back(
          Binding{full(key), given != given_.end() ? given->second->name : full(key), target});
      if (is_tensor(source)) binding.entry = entry_of(source);
      if (given != given_.end() && given_key != key) renamed_.push_back({full(key), given->second});
      return [&binding, &matching = matching_, &context = context_] {
        load_ahead(std::array{&binding}, matching, context, EarlyRead::alone);
      };
    };
    HostedLoad load{state,
                    [&](const std::string& path) -> const Dict& { return metadata_of(path); },
                    request,
                    [&context = context_](const Value& source, const Value& target) {
                      const EntryPtr entry = entry_of(source);
                      if (const std::string defect = entry->defect(); !defect.empty())
                        fail<FormatError>("a hook cannot read a tensor: {}", defect);
                      context.fill(*entry, target);
                    },
                    [this] { catch_up(); },
                    [&](const std::string& name) { return context_.policy.keeps(name); },
                    *keys_,
                    errors_};
    scope_.hosted->load(load);
  }

  void visit(Module& module, const std::string& path, Dict& state) {
    const ModuleParts& parts = ModuleParts::of(module);
    const std::string prefix = hook_prefix(path);
    std::vector<std::pair<std::string, Value>> requests;
    LoadContext hook_context{
        state,
        prefix,
        metadata_of(path),
        context_.policy.if_missing(full(path)) == Severity::error &&
            context_.policy.if_unexpected(full(path)) == Severity::error,
        keys_->missing_keys,
        keys_->unexpected_keys,
        errors_,
        [&](const std::string& key, const Value& target) { requests.emplace_back(key, target); },
        [&](const StoredTensor& stored) {
          Tensor tensor = Tensor::empty(stored.shape(), stored.dtype());
          context_.fill(*stored.entry(), tensor);
          return tensor;
        }};
    // A copy, since a hook may remove itself.
    for (const auto& hook : decltype(parts.load_pre_hooks)(parts.load_pre_hooks)) {
      hook.second(module, hook_context);
    }
    for (const DictItem& item : parts.saved_tensors()) {
      requests.emplace_back(prefix + key_name(item.key), item.value);
    }
    for (const auto& request : requests) bind(request.first, request.second, state);
    for (const auto& request : requests) state.erase(request.first);

    // What is left goes to the child that its key starts with, or else is unexpected.
    std::unordered_map<std::string, Dict> shares;
    for (const auto& child : parts.children) shares[prefix + child.first];
    for (DictItem& item : state) {
      const std::string key = key_name(item.key);
      const std::size_t dot = key.find('.', prefix.size());
      const auto share = dot == std::string::npos ? shares.end() : shares.find(key.substr(0, dot));
      if (share == shares.end()) {
        keys_->unexpected_keys.push_back(key);
      } else {
        share->second[item.key] = std::move(item.value);
      }
    }
    for (const auto& child : parts.children) {
      visit(*child.second, prefix + child.first, shares[prefix + child.first]);
    }
    for (const auto& hook : parts.load_post_hooks) {
      matching_.finishers.emplace_back(
          [&module, hook = hook.second, keys = keys_] { hook(module, *keys); });
    }
  }

  const ModuleScope& scope_;
  SavedIndex& saved_;
  const MatchContext& context_;
  Matching& matching_;
  PathsByBareForm own_paths_;
  PathsByBareForm saved_paths_;
  std::unordered_map<std::string, const Dict*> metadata_;
  // The modules that have a key which the checkpoint spells exactly as they do, wrappers and all.
  std::unordered_set<std::string_view> exact_owners_;
  // The node behind each key of the state dict that gather() made.
  std::unordered_map<std::string, Node*> given_;
  std::unordered_map<EntryPtr, const Node*> given_by_entry_;
  std::vector<Renamed> renamed_;
  // Bindings without an entry, by key. They count as missing unless a hook takes them off the list.
  std::vector<std::pair<std::string, Binding>> unmet_;
  std::shared_ptr<IncompatibleKeys> keys_ = std::make_shared<IncompatibleKeys>();
  std::vector<std::string> errors_;
  // How many of the matching's bindings catch_up() has dealt with.
  std::size_t caught_up_ = 0;
  bool is_hopeless_ = false;
};

}  // namespace

std::vector<Renamed> match_module(const ModuleScope& scope, SavedIndex& saved,
                                  const MatchContext& context, Matching& matching) {
  return ModuleMatcher(scope, saved, context, matching).run();
}

}  // namespace shardwright
