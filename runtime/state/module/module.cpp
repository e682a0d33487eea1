#include <shardwright/module.h>

#include <typeinfo>
#include <unordered_map>
#include <unordered_set>

#include "runtime/state/module/module_parts.h"
#include "shard/any_tensor.h"
#include "shard/fail.h"
#include "shard/tree.h"

namespace shardwright {
namespace {

void claim_name(ModuleParts& parts, const std::string& name) {
  if (name.empty() || name.find('.') != std::string::npos) {
    fail<UsageError>("{} cannot name a part of a module: it is empty or has a dot", quote(name));
  }
  if (!parts.names.insert(name).second) fail<UsageError>("the module already has {}", quote(name));
}

template <class Hook>
HookHandle add_hook(const std::shared_ptr<ModuleParts>& parts,
                    ModuleParts::Hooks<Hook> ModuleParts::*hooks, Hook hook) {
  const std::uint64_t number = parts->hooks_registered++;
  ((*parts).*hooks).emplace(number, std::move(hook));
  return HookHandle([weak = std::weak_ptr(parts), hooks, number] {
    if (const auto alive = weak.lock()) ((*alive).*hooks).erase(number);
  });
}

void add_sharded_to_state_dict(Module& module, Dict& state_dict, const std::string& prefix, Dict&) {
  for (const DictItem& item : ModuleParts::of(module).sharded) {
    state_dict[prefix + key_name(item.key)] = item.value;
  }
}

void request_sharded(Module& module, LoadContext& context) {
  for (const DictItem& item : ModuleParts::of(module).sharded) {
    context.request(context.prefix + key_name(item.key), item.value);
  }
}

void add_to_state_dict(Module& module, const std::string& path, Dict& state_dict) {
  const ModuleParts& parts = ModuleParts::of(module);
  const auto own_metadata = [&]() -> Value& {
    return state_dict.attributes().at(kMetadataAttribute).as<Dict>()[path];
  };
  own_metadata() = Dict{{"version", parts.version}};
  for (const DictItem& item : parts.saved_tensors()) {
    state_dict[child_name(path, item.key)] = item.value;
  }
  for (const auto& child : parts.children) {
    add_to_state_dict(*child.second, join_name(path, child.first), state_dict);
  }
  // A copy, since a hook may remove itself.
  for (const auto& hook : ModuleParts::Hooks<Module::StateDictHook>(parts.state_dict_hooks)) {
    Dict metadata = own_metadata().as<Dict>();
    hook.second(module, state_dict, hook_prefix(path), metadata);
    own_metadata() = std::move(metadata);
  }
}

// The tensors of these kinds in the whole tree, by dotted name. A tied one gets its first name
// only.
Dict named_once(const Module& root, std::initializer_list<Dict ModuleParts::*> kinds) {
  Dict named;
  std::unordered_set<std::string> seen;
  for_each_module(root, [&](const std::string& path, const Module& module) {
    for (const auto kind : kinds) {
      for (const DictItem& item : ModuleParts::of(module).*kind) {
        if (!seen.insert(tie_key(item.value)).second) continue;
        named[child_name(path, item.key)] = item.value;
      }
    }
  });
  return named;
}

const Value& find_part(const Module& root, const std::string& name, std::string_view what,
                       std::initializer_list<Dict ModuleParts::*> kinds) {
  const std::size_t dot = name.rfind('.');
  const Module& owner = dot == std::string::npos ? root : *root.child(name.substr(0, dot));
  for (const auto kind : kinds) {
    if (const Value* found = (ModuleParts::of(owner).*kind).find(name.substr(dot + 1)))
      return *found;
  }
  fail<UsageError>("the module has no {} {}", what, quote(name));
}

void visit_modules(const std::string& path, const Module& module,
                   const std::function<void(const std::string&, const Module&)>& visit) {
  visit(path, module);
  for (const auto& child : ModuleParts::of(module).children) {
    visit_modules(join_name(path, child.first), *child.second, visit);
  }
}

}  // namespace

void for_each_module(const Module& root,
                     const std::function<void(const std::string&, const Module&)>& visit) {
  visit_modules("", root, visit);
}

Dict ModuleParts::saved_tensors() const {
  Dict saved = parameters;
  for (const DictItem& item : buffers) {
    if (!unsaved_buffers.contains(key_name(item.key))) saved[item.key] = item.value;
  }
  return saved;
}

Module::Module() : parts_(std::make_shared<ModuleParts>()) {}
Module::Module(const Module& other)
    : Stateful(other), parts_(std::make_shared<ModuleParts>(*other.parts_)) {}
Module::~Module() = default;

Tensor Module::register_parameter(const std::string& name, Tensor tensor) {
  claim_name(*parts_, name);
  if (tensor.role() != Role::frozen_parameter) tensor.set_role(Role::parameter);
  parts_->parameters[name] = tensor;
  return tensor;
}

Tensor Module::register_buffer(const std::string& name, Tensor tensor, bool persistent) {
  claim_name(*parts_, name);
  if (tensor.role() == Role::plain) tensor.set_role(Role::buffer);
  if (!persistent) parts_->unsaved_buffers.insert(name);
  parts_->buffers[name] = tensor;
  return tensor;
}

ShardedTensor Module::register_sharded(const std::string& name, ShardedTensor tensor) {
  claim_name(*parts_, name);
  if (parts_->sharded.empty()) {
    register_state_dict_hook(add_sharded_to_state_dict);
    register_load_pre_hook(request_sharded);
  }
  if (tensor.role() == Role::plain) tensor.set_role(Role::parameter);
  parts_->sharded[name] = tensor;
  return tensor;
}

void Module::add_child(const std::string& name, std::shared_ptr<Module> child) {
  if (!child) fail<UsageError>("the child {} is null", quote(name));
  for_each_module(*child, [&](const std::string&, const Module& below) {
    if (&below == this) fail<UsageError>("the child {} holds its own parent", quote(name));
  });
  claim_name(*parts_, name);
  parts_->children.emplace_back(name, std::move(child));
}

Tensor Module::tensor(const std::string& name) const {
  return find_part(*this, name, "tensor", {&ModuleParts::parameters, &ModuleParts::buffers})
      .as<Tensor>();
}

ShardedTensor Module::sharded(const std::string& name) const {
  return find_part(*this, name, "ShardedTensor", {&ModuleParts::sharded}).as<ShardedTensor>();
}

std::shared_ptr<Module> Module::child(const std::string& name) const {
  const std::size_t dot = name.find('.');
  for (const auto& own : parts_->children) {
    if (own.first != std::string_view(name).substr(0, dot)) continue;
    return dot == std::string::npos ? own.second : own.second->child(name.substr(dot + 1));
  }
  fail<UsageError>("the module has no child {}", quote(name));
}

Dict Module::named_parameters() const {
  return named_once(*this, {&ModuleParts::parameters, &ModuleParts::sharded});
}

Dict Module::named_buffers() const { return named_once(*this, {&ModuleParts::buffers}); }

Dict Module::state_dict() {
  Dict state;
  state.set_kind(Dict::Kind::ordered);
  state.attributes()[kMetadataAttribute] = Dict(state);  // Empty, and ordered too.
  add_to_state_dict(*this, "", state);
  return state;
}

HookHandle Module::register_state_dict_hook(StateDictHook hook) {
  return add_hook(parts_, &ModuleParts::state_dict_hooks, std::move(hook));
}

HookHandle Module::register_load_pre_hook(LoadPreHook hook) {
  return register_load_pre_hook(
      [hook = std::move(hook)](Module&, LoadContext& context) { hook(context); });
}

HookHandle Module::register_load_pre_hook(LoadPreHookWithModule hook) {
  return add_hook(parts_, &ModuleParts::load_pre_hooks, std::move(hook));
}

HookHandle Module::register_load_post_hook(LoadPostHook hook) {
  return add_hook(parts_, &ModuleParts::load_post_hooks, std::move(hook));
}

void Module::set_version(int version) { parts_->version = version; }

std::shared_ptr<Module> Module::copy() const {
  if (typeid(*this) != typeid(Module)) {
    fail<UsageError>("a subclass of Module must override copy() to be cloned");
  }
  return std::shared_ptr<Module>(new Module(*this));
}

std::shared_ptr<Module> Module::clone() const {
  std::unordered_map<std::string, Value> tensors;
  std::unordered_map<const Module*, std::shared_ptr<Module>> modules;
  const auto clone_tensor = [&](Value& tensor) {
    Value& made = tensors[tie_key(tensor)];
    if (made.is<None>()) {
      made = tensor.is<Tensor>() ? Value(tensor.as<Tensor>().clone())
                                 : Value(tensor.as<ShardedTensor>().clone());
    }
    tensor = made;
  };
  const std::function<std::shared_ptr<Module>(const Module&)> clone_module =
      [&](const Module& old) {
        std::shared_ptr<Module>& made = modules[&old];
        if (made) return made;
        made = old.copy();
        ModuleParts& parts = *made->parts_;
        for (Dict* kind : {&parts.parameters, &parts.buffers, &parts.sharded}) {
          for (DictItem& item : *kind) clone_tensor(item.value);
        }
        for (auto& own : parts.children) own.second = clone_module(*own.second);
        return made;
      };
  return clone_module(*this);
}

}  // namespace shardwright
