#include "tests/runtime/states.h"

namespace shardwright::test {
namespace {

using testing::HasSubstr;
using Modules = WithCheckpoints;
using Hooks = WithCheckpoints;

void rename_key(LoadContext& context, const std::string& from, const std::string& to) {
  if (!context.state_dict.contains(context.prefix + from)) return;
  context.state_dict[context.prefix + to] = context.state_dict.pop(context.prefix + from);
}

TEST_F(Modules, ListParametersThenPersistentBuffersThenChildren) {
  Module module;
  module.register_module("child", module_of({{"w", 1}}));
  module.register_buffer("mean", floats({2}));
  module.register_buffer("cache", floats({3}), false);
  const Tensor weight = module.register_parameter("weight", floats({4}));
  module.register_parameter("tied", weight);

  EXPECT_EQ(keys_of(module.state_dict()), (Names{"weight", "tied", "mean", "child.w"}));
  EXPECT_EQ(keys_of(module.named_parameters()), (Names{"weight", "child.w"}));
  EXPECT_EQ(keys_of(module.named_buffers()), (Names{"mean", "cache"}));
  EXPECT_TRUE(module.state_dict().at("weight").as<Tensor>().is_same(weight));
}

TEST_F(Modules, RefuseBadNamesAndCycles) {
  const auto root = module_of({{"a.w", 1}});
  for (const char* name : {"", "x.y", "a"}) {
    EXPECT_THROW(root->register_parameter(name, floats({1})), UsageError) << name;
  }
  EXPECT_THROW(root->child("a")->register_module("up", root), UsageError);
  EXPECT_THROW(root->register_module("none", std::shared_ptr<Module>()), UsageError);
  EXPECT_THROW(root->tensor("a.nothing"), UsageError);
  EXPECT_THROW(root->sharded("a.w"), UsageError);
}

TEST_F(Modules, CloneKeepsTiesAndRolesInNewMemory) {
  const auto root = module_of({{"embed.w", 1}});
  root->register_parameter("head", root->tensor("embed.w"));
  root->register_buffer("mean", floats({2}));
  root->register_sharded("table", rows({2})).local().copy_from(floats({3, 4}));

  const auto copy = root->clone();
  EXPECT_TRUE(copy->tensor("head").is_same(copy->tensor("embed.w")));
  EXPECT_NE(copy->tensor("head").data(), root->tensor("head").data());
  EXPECT_NE(copy->sharded("table").local().data(), root->sharded("table").local().data());
  EXPECT_EQ(floats_of(copy->sharded("table")), (Floats{3, 4}));
  EXPECT_EQ(copy->tensor("mean").role(), Role::buffer);

  struct Subclass : Module {};
  EXPECT_THROW(Subclass().clone(), UsageError);
}

TEST_F(Modules, LoadAStateDictFromMemoryThroughWrappers) {
  DataParallel source(module_of({{"fc.w", 7}}), Group());
  EXPECT_EQ(keys_of(source.state_dict()), Names{"module.fc.w"});
  const auto target = module_of({{"fc.w", 0}});
  target->load_state_dict(source.state_dict());
  EXPECT_EQ(floats_of(target->tensor("fc.w")), Floats{7});
  EXPECT_THROW(target->load_state_dict({{"fc.v", floats({1})}}), MismatchError);
}

TEST_F(Hooks, RunInPyTorchsOrder) {
  const auto root = module_of({{"a.w", 1}, {"b.w", 2}});
  const std::string path = saved(root->state_dict());
  Names state_calls;
  Names load_calls;
  for (const std::string name : {"b", "", "a"}) {
    Module& module = name.empty() ? *root : *root->child(name);
    module.register_state_dict_hook([&](Module&, Dict& state, const std::string& prefix, Dict&) {
      state_calls.push_back(prefix + std::to_string(state.size()));
    });
    module.register_load_post_hook(
        [&, name](Module&, const IncompatibleKeys&) { load_calls.push_back("post " + name); });
    module.register_load_pre_hook([&](LoadContext& c) { load_calls.push_back("1 " + c.prefix); });
    module.register_load_pre_hook([&](Module& given, LoadContext& context) {
      EXPECT_EQ(&given, &module);
      load_calls.push_back("2 " + context.prefix);
    });
  }
  root->state_dict();
  EXPECT_EQ(state_calls, (Names{"a.1", "b.2", "2"}));
  load(*root, path);
  EXPECT_EQ(load_calls,
            (Names{"1 ", "2 ", "1 a.", "2 a.", "1 b.", "2 b.", "post a", "post b", "post "}));
}

TEST_F(Hooks, SeeUnreadEntriesBeforeAndLandedBytesAfter) {
  const auto root = module_of({{"a.w", 0}, {"a.new", 5}, {"b.w", 0}});
  Floats seen;
  root->child("a")->register_load_pre_hook([&](Module& module, LoadContext& context) {
    EXPECT_EQ(keys_of(context.state_dict), (Names{"a.w", "a.old"}));
    EXPECT_TRUE(context.state_dict.at("a.w").is<StoredTensor>());
    EXPECT_FALSE(context.strict);
    seen.push_back(floats_of(module.tensor("w"))[0]);
  });
  root->register_load_post_hook([&](Module& module, const IncompatibleKeys& keys) {
    EXPECT_EQ(keys.missing_keys, Names{"a.new"});
    EXPECT_EQ(keys.unexpected_keys, Names{"a.old"});
    seen.push_back(floats_of(module.tensor("a.w"))[0]);
  });
  load(*root, saved(module_of({{"a.w", 1}, {"a.old", 2}, {"b.w", 3}})->state_dict()),
       with_policy("{missing: ignore, unexpected: ignore}"));
  EXPECT_EQ(seen, (Floats{0, 1}));
}

TEST_F(Hooks, AreRemovedByTheirHandleOnly) {
  auto module = module_of({{"w", 1}});
  std::string calls;
  const HookHandle first = module->register_load_pre_hook([&](LoadContext&) { calls += 'a'; });
  module->register_load_pre_hook([&](LoadContext&) { calls += 'b'; });
  std::optional<HookHandle> once;
  once = module->register_load_pre_hook([&](LoadContext&) {
    once->remove();
    calls += 'c';
  });
  module->load_state_dict({{"w", floats({2})}});
  first.remove();
  first.remove();
  module->load_state_dict({{"w", floats({3})}});
  EXPECT_EQ(calls, "abcb");
}

TEST_F(Hooks, DoNotKeepTheirModuleAlive) {
  auto module = std::make_shared<Module>();
  module->register_sharded("w", rows({2}));
  const auto captured = std::make_shared<int>();
  const HookHandle handle = module->register_load_pre_hook([captured](Module&, LoadContext&) {});
  const std::weak_ptr<Module> weak = module;
  module.reset();
  EXPECT_TRUE(weak.expired());
  EXPECT_EQ(captured.use_count(), 1);
  handle.remove();
}

TEST_F(Hooks, OnACloneReceiveTheClone) {
  const auto original = std::make_shared<Module>();
  original->register_sharded("w", rows({2}));
  std::vector<Module*> given;
  original->register_load_pre_hook([&](Module& module, LoadContext&) { given.push_back(&module); });
  const auto copy = DataParallel(original, Group()).clone();
  load(*copy, saved({{"w", floats({1, 2})}}));
  EXPECT_EQ(given, std::vector{copy->child("module").get()});
  EXPECT_EQ(floats_of(copy->sharded("module.w")), (Floats{1, 2}));
  EXPECT_EQ(floats_of(original->sharded("w")), (Floats{0, 0}));
}

TEST_F(Hooks, RebuildShardedTensorsForThisJobsRanks) {
  Module source;
  source.register_sharded("w", rows({6})).local().copy_from(floats({0, 1, 2, 3, 4, 5}));
  const std::string path = saved(source.state_dict());
  const std::vector<Floats> expected{{0, 1}, {2, 3}, {4, 5}, {}};
  for (const std::int64_t size : {6, 0}) {
    for (int rank = 0; rank < 4; ++rank) {
      Module target;
      const ShardedTensor handle = target.register_sharded("w", rows({size}, rank, 4));
      const LoadReport report = load(target, path);
      EXPECT_EQ(handle.shape(), Shape{6});
      EXPECT_EQ(floats_of(handle), expected[rank]);
      EXPECT_EQ(report.ranks[0].bytes_needed, 4 * std::ssize(expected[rank]));
    }
  }
}

TEST_F(Hooks, RenameComputeAndRequest) {
  const auto root = module_of({{"norm.weight", 0}, {"norm.scale", 0}});
  const Tensor outside = floats({0});
  root->child("norm")->register_load_pre_hook([&](LoadContext& context) {
    rename_key(context, "gamma", "weight");
    Value& scale = context.state_dict.at("norm.scale");
    scale = floats({2 * floats_of(context.read(scale.as<StoredTensor>()))[0]});
    context.request("norm.extra", outside);
  });
  load(*root, saved({{"module.norm.gamma", floats({1})},
                     {"module.norm.scale", floats({2})},
                     {"module.norm.extra", floats({3})}}));
  EXPECT_EQ(floats_of(root->tensor("norm.weight")), Floats{1});
  EXPECT_EQ(floats_of(root->tensor("norm.scale")), Floats{4});
  EXPECT_EQ(floats_of(outside), Floats{3});
}

TEST_F(Hooks, FindAnOldNameBesideAChildNamedModule) {
  const auto averaged = module_of({{"n_averaged", 0}, {"count", 0}, {"module.w", 0}});
  averaged->register_load_pre_hook([](LoadContext& c) { rename_key(c, "old_count", "count"); });
  load(*averaged,
       saved(module_of({{"n_averaged", 1}, {"old_count", 2}, {"module.w", 3}})->state_dict()));
  EXPECT_EQ(floats_of(averaged->tensor("count")), Floats{2});
}

TEST_F(Hooks, CarryExtraState) {
  const auto root = module_of({{"layer.w", 1}});
  Value extra = Dict{{"calls", 3}, {"history", List{1, 2}}};
  root->child("layer")->register_state_dict_hook(
      [&](Module&, Dict& state, const std::string& prefix, Dict&) {
        state[prefix + "_extra_state"] = extra;
      });
  root->child("layer")->register_load_pre_hook([&](LoadContext& context) {
    extra = context.state_dict.pop(context.prefix + "_extra_state");
  });
  const std::string path = saved(DataParallel(root, Group()).state_dict());
  const Value before = std::exchange(extra, None{});
  EXPECT_EQ(load(*root, path).unused, Names{});
  EXPECT_EQ(extra, before);
}

TEST_F(Hooks, ThatFailLeaveTheTargetAlone) {
  const std::string path = saved({{"w", floats({1})}});
  const std::vector<Module::LoadPreHook> hooks{
      [](LoadContext& context) { context.errors.emplace_back("too old"); },
      [](LoadContext& context) { context.missing_keys.emplace_back("too old"); },
      [](LoadContext& context) { context.unexpected_keys.emplace_back("too old"); },
      [](LoadContext&) { throw std::runtime_error("too old"); }};
  for (const auto& hook : hooks) {
    const auto module = module_of({{"w", 0}});
    module->register_load_pre_hook(hook);
    module->register_load_post_hook([](Module&, const IncompatibleKeys&) { ADD_FAILURE(); });
    EXPECT_THAT(error_of<std::exception>([&] { load(*module, path); }), HasSubstr("too old"));
    EXPECT_EQ(floats_of(module->tensor("w")), Floats{0});
  }
}

TEST_F(Hooks, GetTheirOwnModulesMetadataHoweverItWasSaved) {
  const auto source = module_of({{"norm.w", 1}});
  source->set_version(5);
  source->child("norm")->set_version(2);
  source->child("norm")->register_state_dict_hook(
      [](Module&, Dict&, const std::string&, Dict& metadata) { metadata["eps"] = 0.5; });
  Module parent;
  parent.register_module("model", source);

  const auto target = module_of({{"norm.w", 0}});
  List seen;
  for (const auto& module : {target, target->child("norm")}) {
    module->register_load_pre_hook([&](LoadContext& c) { seen.emplace_back(c.metadata); });
  }
  const auto expect_seen = [&](const Value& state, const std::string& path, const char* policy) {
    seen.clear();
    if (state.is<Dict>()) {
      load(Value(state).as<Dict>(), path, with_policy(policy));
    } else {
      load(*state.as<std::shared_ptr<Stateful>>(), path, with_policy(policy));
    }
    EXPECT_EQ(Value(seen), Value(List{Dict{{"version", 5}}, Dict{{"version", 2}, {"eps", 0.5}}}))
        << path;
  };
  const auto wrapped = std::make_shared<DataParallel>(source, Group());
  const auto holder = std::make_shared<Module>();
  holder->register_module("model", target);
  expect_seen(target, saved(source->state_dict(), ".safetensors"), "");
  expect_seen(target, saved(wrapped->state_dict()), "");
  expect_seen(target, saved(wrapped->state_dict()), "rules: [unwrap]");
  expect_seen(std::make_shared<DataParallel>(target, Group()), saved(source->state_dict()), "");
  expect_seen(Dict{{"model", target}}, saved({{"model", wrapped}}), "");
  expect_seen(Dict{{"model", target}}, saved(parent.state_dict()), "");
  expect_seen(holder, saved({{"model", source}}), "");
  expect_seen(target, saved({{"model", source}}), "select: model");
  expect_seen(target, saved(parent.state_dict()), "rules: [strip_prefix: model]");
}

TEST_F(Hooks, LetAModuleLoadAFileFromBeforeOneOfItsBuffers) {
  const auto norm = module_of({{"weight", 0}});
  norm->register_buffer("num_batches_tracked", floats({9}));
  norm->set_version(2);
  norm->register_load_pre_hook([](LoadContext& context) {
    if (!context.metadata.contains("version"))
      context.state_dict["num_batches_tracked"] = floats({0});
  });
  Dict damaged = norm->state_dict();
  damaged.erase("num_batches_tracked");
  EXPECT_THROW(load(*norm, saved(damaged)), MismatchError);

  load(*norm, saved({{"weight", floats({1})}}));
  EXPECT_EQ(floats_of(norm->tensor("weight")), Floats{1});
  EXPECT_EQ(floats_of(norm->tensor("num_batches_tracked")), Floats{0});
}

}  // namespace
}  // namespace shardwright::test
