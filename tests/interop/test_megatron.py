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
        ("qwen3", {"rotary_percent": 0.5}, "rotary_percent is 0.5"),
        ("qwen3", {"ffn_hidden_size": 64}, "of the shape [64, 32]"),
        ("qwen3", {"num_layers": 1}, 'has no "model.layers.1.'),
        ("qwen3", {"untie_embeddings_and_output_weights": True}, "lm_head.weight"),
        ("qwen3-moe", {"moe_router_score_function": "sigmoid"}, "moe_router_score_function"),
        ("deepseek-v3", {"moe_router_topk": 6}, "moe_router_group_topk"),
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
