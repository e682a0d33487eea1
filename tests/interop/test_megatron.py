"""Models on their way through real Megatron Core, which loads, runs and saves them on 2 ranks."""

import argparse
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file

import shardwright as sw
from harness import assert_bit_equal, assert_same_tensors, refusal, run_on_gloo, shardwright
from megatron_models import FAMILIES, VARIANTS, publish

SCRIPT = Path(__file__).with_name("megatron_families.py")
WITH_EXPERTS = ["qwen3-moe", "deepseek-v3"]
WITH_MOMENTS = [(family, "tensor/reshardable") for family in FAMILIES] + [
    (family, f"expert/{kind}")
    for family in WITH_EXPERTS
    for kind in ("reshardable", "chained", "fsdp")
]
WEIGHTS_ONLY = [(family, "tensor/ranks") for family in ("llama", "qwen3", "qwen3-moe")] + [
    (family, f"expert/{kind}") for family in WITH_EXPERTS for kind in ("ranks", "buckets")
]


def to_megatron(family):
    return "--to", "megatron", "--policy", f"megatron-{family}", "--reverse"


def to_hub(family):
    return "--to", "hf", "--select", "model", "--policy", f"megatron-{family}"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A folder for each family. Making it checks Megatron's outputs against Transformers'."""
    top = tmp_path_factory.mktemp("megatron")
    for family in FAMILIES:
        publish(family, top / family)
        how = {"ranks": 2} if family in WITH_EXPERTS else {}
        folders = top / family / "hub", top / family / "written"
        shardwright("convert", *folders, *to_megatron(family), **how)
    run_on_gloo(SCRIPT, *(top / family for family in FAMILIES), ranks=2, forked=True)
    return top


def original(models, family):
    return load_file(models / family / "hub/model.safetensors")


def assert_runs_alike(folder, expected_file):
    expected = torch.load(expected_file)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    logits = model(expected["tokens"]).logits
    torch.testing.assert_close(logits, expected["logits"], atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("family", FAMILIES)
def test_what_we_write_comes_back_with_its_configuration(models, family, tmp_path):
    policy = "--policy", f"megatron-{family}"
    shardwright("convert", models / family / "written", tmp_path, "--to", "hf", *policy)
    assert_same_tensors(load_file(tmp_path / "model.safetensors"), original(models, family))
    config = models / family / "hub/config.json"
    assert (tmp_path / "config.json").read_text() == config.read_text()


@pytest.mark.parametrize(("family", "saved"), WITH_MOMENTS + WEIGHTS_ONLY)
def test_what_megatron_saves_becomes_the_same_model(models, family, saved, tmp_path):
    shardwright("convert", models / family / saved, tmp_path, *to_hub(family))
    assert_same_tensors(load_file(tmp_path / "model.safetensors"), original(models, family))
    assert_runs_alike(tmp_path, models / family / "expected.pt")


@pytest.mark.skipif(
    not os.environ.get("SHARDWRIGHT_SWEEP"), reason="on demand: .ci/full frameworks"
)
@pytest.mark.parametrize(("family", "settings", "arguments"), VARIANTS)
def test_less_usual_models(tmp_path, family, settings, arguments):
    publish(family, tmp_path, settings, arguments)
    shardwright("convert", tmp_path / "hub", tmp_path / "written", *to_megatron(family))
    run_on_gloo(SCRIPT, tmp_path, ranks=2, forked=True)
    shardwright("convert", tmp_path / "expert/reshardable", tmp_path / "back", *to_hub(family))
    assert_same_tensors(
        *(load_file(tmp_path / name / "model.safetensors") for name in ("back", "hub"))
    )
    assert_runs_alike(tmp_path / "back", tmp_path / "expected.pt")


@pytest.mark.parametrize(("family", "saved"), WITH_MOMENTS)
def test_moments_follow_their_weights(models, family, saved):
    policy = {"rules": [{"include": f"megatron-{family}", "under": "model"}]}
    optimizer = sw.read(models / family / saved, policy)["optimizer"]
    copies = ("model.layers.3.embed_tokens.weight", "model.layers.3.shared_head.head.weight")
    trained = {
        name: weight
        for name, weight in original(models, family).items()
        if not name.endswith("e_score_correction_bias") and name not in copies
    }
    state = optimizer["state"]
    moments = {name: own["exp_avg"] / 2 for name, own in state.items()}
    assert_same_tensors(moments, trained)
    assert {int(own["step"]) for own in state.values()} == {1}
    groups = {name: group for group in optimizer["param_groups"] for name in group["params"]}
    for name, weight in trained.items():
        assert groups[name]["wd_mult"] == (weight.dim() > 1), name
        # Megatron-FSDP gives the experts no groups of their own.
        is_spread = saved in ("expert/reshardable", "expert/chained") and ".experts." in name
        assert groups[name]["is_expert_parallel"] == is_spread, name


def test_an_optimizer_resumes_from_megatrons(models):
    model = transformers.AutoModelForCausalLM.from_pretrained(models / "llama/hub")
    groups = [{"params": [p for p in model.parameters() if p.dim() == n]} for n in (2, 1)]
    optimizer = torch.optim.AdamW(groups)
    policy = {
        "rules": [{"include": "megatron-llama", "under": "model"}],
        "unexpected": ["common_state.*"],
    }
    sw.load({"model": model, "optimizer": optimizer}, models / "llama/tensor/reshardable", policy)
    for parameter in model.parameters():
        assert_bit_equal(optimizer.state[parameter]["exp_avg"], 2 * parameter.data)


def test_for_buckets_the_error_says_what_to_save(models):
    model = transformers.AutoModelForCausalLM.from_pretrained(models / "qwen3-moe/hub")
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    policy = {
        "rules": [{"include": "megatron-qwen3-moe", "under": "model"}],
        "unexpected": "ignore",
    }
    with pytest.raises(sw.MismatchError, match="--dist-ckpt-optim-fully-reshardable"):
        sw.load(state, models / "qwen3-moe/expert/buckets", policy)


def test_latent_attention_that_is_cut_among_rank_files_needs_a_rule(models):
    """Transformer Engine, which the policy is for, has these two whole on each rank."""
    ranks = models / "deepseek-v3/tensor/ranks"
    assert "no replicas" in refusal("load", ranks, *to_hub("deepseek-v3")[2:])
    rules = [
        {"join": {"match": "*_down_proj.weight", "dim": 0}},
        {"include": "megatron-deepseek-v3"},
    ]
    found = sw.read(ranks, {"select": "model", "rules": rules})
    assert_same_tensors(found, original(models, "deepseek-v3"))


def keys_of(step):
    stored = dcp.FileSystemReader(step).read_metadata().state_dict_metadata
    return {key: getattr(item, "size", None) for key, item in stored.items()}


@pytest.mark.parametrize("saved", ["expert/ranks", "expert/reshardable", "expert/fsdp"])
@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_megatrons_own_kinds_become_a_release(models, family, saved, tmp_path):
    how = "--to", "megatron", "--select", "model", "--policy", "megatron-whole"
    shardwright("convert", models / family / saved, tmp_path / "run", *how)
    own = keys_of(models / family / "expert/reshardable/iter_0000005")
    own = {key: size for key, size in own.items() if not key.startswith("optimizer.")}
    assert own.items() <= keys_of(tmp_path / "run/release").items()
    back = "--to", "hf", "--policy", f"megatron-{family}"
    shardwright("convert", tmp_path / "run", tmp_path / "hub", *back)
    assert_same_tensors(load_file(tmp_path / "hub/model.safetensors"), original(models, family))
    assert_runs_alike(tmp_path / "hub", models / family / "expected.pt")


def test_transformer_engines_keys_are_there_too(models):
    """It needs a GPU, so these are from Megatron's gpt_layer_specs.py."""
    latent = keys_of(models / "deepseek-v3/written/release")
    assert {
        "decoder.layers.0.mlp.linear_fc1.layer_norm_weight",
        "decoder.layers.1.pre_mlp_layernorm.weight",
        "decoder.layers.1.pre_mlp_layernorm._extra_state/shard_0_1",
        "decoder.layers.1.input_layernorm.weight",
        "decoder.layers.1.self_attention.linear_q_up_proj.layer_norm_weight",
        "decoder.layers.1.self_attention.linear_kv_up_proj.layer_norm_weight",
        "decoder.final_layernorm._extra_state/shard_0_1",
        "mtp.layers.0.enorm._extra_state/shard_0_1",
    } <= latent.keys()
    assert {
        "decoder.layers.pre_mlp_layernorm.weight",
        "decoder.layers.self_attention.linear_qkv.layer_norm_weight",
        "decoder.layers.self_attention.q_layernorm._extra_state/shard_1_2",
        "decoder.layers.mlp.experts.experts.linear_fc1._extra_state/shard_1.11_2.12",
    } <= keys_of(models / "qwen3-moe/written/release").keys()


def changed_copy(models, family, folder, change):
    shutil.copytree(models / family / "hub", folder)
    weights = original(models, family)
    change(weights)
    save_file(weights, folder / "model.safetensors")
    return folder


def without(part):
    return lambda weights: [weights.pop(name) for name in list(weights) if part in name]


@pytest.mark.parametrize(
    ("family", "change", "cause"),
    [
        ("qwen3", without("layers.0."), "of the layers, number 0 is missing"),
        ("qwen3", without("layers.1."), "has 2 layers, but the weights have 1"),
        ("llama", without("lm_head"), "output_layer.weight"),
        ("qwen3", without("1.self_attn.o_proj"), "layers.1.self_attention.linear_proj.weight"),
        ("qwen3", without("1.self_attn.q_norm"), "layers.1.self_attention.q_layernorm.weight"),
        ("qwen3-moe", without("model.norm"), "model.norm"),
        ("deepseek-v3", without("2.mlp.shared"), "layers.2.mlp.shared_experts.linear_fc1"),
        ("deepseek-v3", without("1.mlp.gate.e_score"), "layers.1.mlp.router.expert_bias"),
        ("deepseek-v3", without("hnorm"), "mtp.layers.0.hnorm.weight"),
        ("qwen3", without("_norm"), "q_norm"),
        ("qwen3", lambda w: w.update({"score.weight": torch.ones(2, 32)}), "score.weight"),
        ("qwen3-moe", without("experts.4."), "number 4 is missing"),
        ("qwen3-moe", without("experts.11."), "has 11 experts"),
        ("qwen3-moe", lambda w: w.update({"model.layers.0.mlp.x": torch.ones(2)}), "mlp.x"),
        ("deepseek-v3", lambda w: w["model.layers.3.embed_tokens.weight"].neg_(), "differ"),
        ("deepseek-v3", lambda w: w.update({"model.layers.3.x.weight": torch.ones(2)}), "x.weight"),
    ],
)
def test_nothing_is_dropped_or_made_up(models, tmp_path, family, change, cause):
    hub = changed_copy(models, family, tmp_path / "hub", change)
    assert cause in refusal("convert", hub, tmp_path / "run", *to_megatron(family))
    assert not (tmp_path / "run").exists()


def test_a_deepseek_without_the_prediction_layer_gains_nothing(models, tmp_path):
    hub = changed_copy(models, "deepseek-v3", tmp_path / "hub", without("layers.3."))
    shardwright("convert", hub, tmp_path / "run", *to_megatron("deepseek-v3"))
    found = sw.read(tmp_path / "run", "megatron-deepseek-v3")
    assert_same_tensors(found, load_file(hub / "model.safetensors"))


def test_a_float8_deepseek_is_dequantised_on_the_way(models, tmp_path):
    expected = original(models, "deepseek-v3")

    def quantise(weights):
        for name, weight in list(weights.items()):
            if "_proj" not in name or "eh_proj" in name:
                continue
            rows, columns = weight.shape
            scales = torch.rand(-(-rows // 8), -(-columns // 8)) + 0.5
            codes = weight.to(torch.float8_e4m3fn)
            weights |= {name: codes, name + "_scale_inv": scales}
            factors = torch.kron(scales, torch.ones(8, 8))[:rows, :columns]
            expected[name] = (codes.float() * factors).bfloat16()

    hub = changed_copy(models, "deepseek-v3", tmp_path / "hub", quantise)
    config = json.loads((hub / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [8, 8]}
    (hub / "config.json").write_text(json.dumps(config))
    shardwright("convert", hub, tmp_path / "run", *to_megatron("deepseek-v3"), ranks=2)
    back = "--to", "hf", "--policy", "megatron-deepseek-v3"
    shardwright("convert", tmp_path / "run", tmp_path / "back", *back)
    assert_same_tensors(load_file(tmp_path / "back/model.safetensors"), expected)
    assert "quantization_config" not in json.loads((tmp_path / "back/config.json").read_text())


def test_other_states_are_refused_with_advice(models, tmp_path):
    for source, advice in (("hub", "--reverse"), ("tensor/reshardable", "--select model")):
        assert advice in refusal("convert", models / "qwen3" / source, tmp_path, "--to", "megatron")
    stacked = models / "qwen3/tensor/reshardable", tmp_path, "--select", "model"
    assert "megatron-whole" in refusal("convert", *stacked, "--to", "megatron")


def with_arguments(run, folder, **changes):
    """A copy of a torch_dist run. An argument that is given as ... is left out."""
    path = shutil.copytree(run, folder) / "iter_0000005/common.pt"
    common = torch.load(path, weights_only=False)
    changed = vars(common["args"]) | changes
    common["args"] = argparse.Namespace(**{k: v for k, v in changed.items() if v is not ...})
    torch.save(common, path)
    return folder


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("qwen3", {"rotary_base": ..., "layernorm_epsilon": ...}, "layernorm_epsilon, rotary_base"),
        ("qwen3", {"window_size": (8, 0)}, "window_size is (8, 0)"),
        ("llama", {"rope_scaling_factor": 32.0}, "pretrain_gpt.py ignores it"),
        ("qwen3", {"ffn_hidden_size": 64}, "of the shape [64, 32]"),
        ("qwen3", {"num_layers": 1}, 'has no "model.layers.1.'),
        ("qwen3", {"untie_embeddings_and_output_weights": True}, "lm_head.weight"),
    ],
)
def test_no_configuration_is_guessed(models, tmp_path, family, changes, cause):
    run = with_arguments(models / family / "tensor/reshardable", tmp_path / "run", **changes)
    warnings = shardwright("convert", run, tmp_path / "hub", *to_hub(family)).stderr
    assert cause in warnings and "--assets" in warnings
    assert not (tmp_path / "hub/config.json").exists()


def test_a_given_configuration_wins_and_a_made_one_has_the_new_dtype(models, tmp_path):
    run, hub = models / "qwen3/tensor/ranks", models / "qwen3/hub"
    shardwright("convert", run, tmp_path / "a", *to_hub("qwen3"), "--assets", hub)
    assert (tmp_path / "a/config.json").read_text() == (hub / "config.json").read_text()
    shardwright("convert", run, tmp_path / "b", *to_hub("qwen3"), "--dtype", "bfloat16")
    assert json.loads((tmp_path / "b/config.json").read_text())["torch_dtype"] == "bfloat16"


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def assets_with(models, family, folder, **changes):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config_in(models / family / "hub") | changes))
    return folder


SINKHORN = {"moe_router_load_balancing_type": "sinkhorn"}


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("qwen3", {"rotary_percent": 0.5}, "rotary_percent is 0.5"),
        ("qwen3-moe", {"moe_router_score_function": "sigmoid"}, "moe_router_score_function"),
        ("qwen3-moe", SINKHORN | {"moe_router_topk": 1}, "sinkhorn"),
        ("qwen3-moe", {"moe_router_force_load_balancing": True}, "force_load_balancing"),
        ("deepseek-v3", SINKHORN, "sinkhorn"),
        ("deepseek-v3", {"moe_router_topk": 6}, "moe_router_group_topk"),
        ("deepseek-v3", {"layernorm_epsilon": 1e-5}, "always take 1e-06"),
    ],
)
def test_what_transformers_cannot_compute_gets_no_configuration(
    models, tmp_path, family, changes, cause
):
    run = with_arguments(models / family / "tensor/reshardable", tmp_path / "run", **changes)
    warnings = shardwright("convert", run, tmp_path / "a", *to_hub(family)).stderr
    assert cause in warnings and "--assets" not in warnings
    assert not (tmp_path / "a/config.json").exists()
    how = run, tmp_path / "b", *to_hub(family), "--assets", models / family / "hub"
    assert cause in refusal("convert", *how)
    shardwright("convert", *how, "--whole-snapshot")


def test_sinkhorn_does_not_normalise_and_a_capacity_is_pointed_out(models, tmp_path):
    changes = SINKHORN | {"moe_expert_capacity_factor": 1.5}
    run = with_arguments(models / "qwen3-moe/tensor/reshardable", tmp_path / "run", **changes)
    warnings = shardwright("convert", run, tmp_path / "hub", *to_hub("qwen3-moe")).stderr
    assert "moe_expert_capacity_factor is 1.5" in warnings
    assert config_in(tmp_path / "hub")["norm_topk_prob"] is False


@pytest.mark.parametrize("family", FAMILIES)
def test_the_models_own_assets_fit_and_cut_the_padding(models, tmp_path, family):
    """A run that takes its vocabulary from a tokenizer records no size but the padded one."""
    run = with_arguments(models / family / "tensor/reshardable", tmp_path / "run", vocab_size=None)
    hub = tmp_path / "hub"
    shardwright("convert", run, hub, *to_hub(family), "--assets", models / family / "hub")
    assert_same_tensors(load_file(hub / "model.safetensors"), original(models, family))


def llama_rope(factor):
    rope = FAMILIES["llama"][1]["rope_scaling"] | {"factor": factor}
    return {"rope_parameters": rope}


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("qwen3", {"tie_word_embeddings": False}, "lm_head.weight"),
        ("llama", {"tie_word_embeddings": True}, "tie_word_embeddings"),
        ("llama", {"vocab_size": 40}, "vocab_size is 40"),
        ("llama", {"num_hidden_layers": 3}, "3 layers"),
        ("llama", {"num_key_value_heads": 4}, "num_key_value_heads"),
        ("llama", {"attention_bias": True}, "k_proj.bias"),
        ("llama", {"rms_norm_eps": 1e-5}, "rms_norm_eps"),
        ("llama", llama_rope(32.0), "rope_scaling.factor"),
        ("llama", {"model_type": "qwen3"}, "q_norm"),
        ("llama", {"model_type": "gemma"}, "gemma"),
        ("qwen3", {"rope_parameters": {"rope_theta": 1e6}}, "rope_theta"),
        ("qwen3-moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3-moe", {"mlp_only_layers": [1]}, "layers.1.mlp.gate.weight"),
        ("deepseek-v3", {"routed_scaling_factor": 1.0}, "routed_scaling_factor"),
    ],
)
def test_another_models_assets_are_refused(models, tmp_path, family, settings, cause):
    assets = assets_with(models, family, tmp_path / "assets", **settings)
    run, hub = models / family / "tensor/reshardable", tmp_path / "hub"
    assert cause in refusal("convert", run, hub, *to_hub(family), "--assets", assets)
    assert not hub.exists()


MISTRAL = {"model_type": "mistral", "sliding_window": 8}


@pytest.mark.parametrize(
    ("changes", "fitting", "other"),
    [
        ({"rope_scaling_factor": 32.0}, llama_rope(32.0), llama_rope(16.0)),
        ({"rope_scaling_factor": 32.0}, llama_rope(8.0), llama_rope(16.0)),
        ({"window_size": (7, 0)}, MISTRAL, {}),
        ({"seq_length": 64}, MISTRAL | {"sliding_window": 64}, MISTRAL),
        ({"rotary_base": ..., "swiglu": ...}, {}, {"rms_norm_eps": 1e-5}),
    ],
)
def test_assets_settle_what_the_arguments_leave_open(models, tmp_path, changes, fitting, other):
    run = with_arguments(models / "llama/tensor/reshardable", tmp_path / "run", **changes)
    how = "convert", run, tmp_path / "hub", *to_hub("llama"), "--assets"
    assert "another model" in refusal(*how, assets_with(models, "llama", tmp_path / "a", **other))
    shardwright(*how, assets_with(models, "llama", tmp_path / "b", **fitting))


def test_the_source_wins_over_an_earlier_export(models, tmp_path):
    run, hub = models / "qwen3/tensor/reshardable", tmp_path / "hub"
    again = *to_hub("qwen3"), "--overwrite"
    shardwright("convert", run, hub, *again, "--assets", models / "qwen3/hub")
    shardwright("convert", run, hub, *again)
    assert config_in(hub) == config_in(models / "qwen3/hub")  # It agrees, and says more.

    shardwright("convert", with_arguments(run, tmp_path / "a", rotary_base=900), hub, *again)
    assert config_in(hub)["rope_theta"] == 900
    shardwright("convert", tmp_path / "a", hub, *again, "--set", "vocab_size=64")
    assert config_in(hub)["vocab_size"] == 64
    partial = with_arguments(run, tmp_path / "b", rotary_percent=0.5)
    assert "another model" in refusal("convert", partial, hub, *again)

    llama = models / "llama/written", hub, "--to", "hf", "--policy", "megatron-llama", "--overwrite"
    assert "generation_config.json" in refusal("convert", *llama)
    (hub / "generation_config.json").unlink()
    shardwright("convert", *llama)
    assert config_in(hub) == config_in(models / "llama/hub")

    run = with_arguments(models / "llama/tensor/reshardable", tmp_path / "c", rope_scaling_factor=4)
    doubtful = "convert", run, hub, *to_hub("llama"), "--overwrite"
    assert "rope_scaling_factor" in refusal(*doubtful)
    shardwright(*doubtful, "--assets", hub)


@pytest.mark.parametrize(
    ("family", "model_type"),
    [("llama", "granite"), ("qwen3", "olmo2"), ("qwen3-moe", "olmoe"), ("deepseek-v3", "mistral4")],
)
def test_another_family_with_the_same_names_is_refused(models, tmp_path, family, model_type):
    hub = assets_with(models, family, tmp_path / "hub", model_type=model_type)
    shutil.copy(models / family / "hub/model.safetensors", hub)
    how = "convert", hub, tmp_path / "run", *to_megatron(family)
    said = refusal(*how)
    assert model_type in said and "any_model_type=1" in said
    shardwright(*how, "--set", "any_model_type=1")
    back = "inspect", tmp_path / "run", "--policy", f"megatron-{family}"
    assert model_type in refusal(*back)


@pytest.mark.parametrize("model_type", ["mistral", "qwen2", "qwen3", None])
def test_llamas_by_other_names_pass(models, tmp_path, model_type):
    hub = assets_with(models, "llama", tmp_path / "hub", model_type=model_type)
    shutil.copy(models / "llama/hub/model.safetensors", hub)
    shardwright("convert", hub, tmp_path / "run", *to_megatron("llama"))


def test_a_narrower_dtype_spares_the_routers_bias(models, tmp_path):
    narrow = "--dtype", "bfloat16"
    run, hub = tmp_path / "run", tmp_path / "hub"
    shardwright("convert", models / "deepseek-v3/hub", run, *to_megatron("deepseek-v3"), *narrow)
    shardwright("convert", run, hub, "--to", "hf", "--policy", "megatron-deepseek-v3", *narrow)
    expected = {
        name: weight if name.endswith("e_score_correction_bias") else weight.bfloat16()
        for name, weight in original(models, "deepseek-v3").items()
    }
    assert_same_tensors(load_file(hub / "model.safetensors"), expected)


@pytest.mark.parametrize(
    ("source", "options", "advice"),
    [
        ("llama/tensor/reshardable", ["megatron-llama"], "--select model"),
        ("qwen3-moe/tensor/ranks", ["megatron-qwen3-moe"], "--select model"),
        ("llama/hub", ["megatron-llama"], "--reverse"),
        ("llama/tensor/ranks", ["megatron-qwen3-moe", "--select", "model"], "kind of model"),
        ("qwen3-moe/tensor/reshardable", ["megatron-llama", "--select", "model"], "kind of model"),
    ],
)
def test_a_shipped_policy_gives_advice_that_can_be_followed(
    models, tmp_path, source, options, advice
):
    said = refusal("convert", models / source, tmp_path / "a.pt", "--policy", *options)
    assert advice in said and "optional" not in said
