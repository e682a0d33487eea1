"""Dequantising, against Transformers' own dequantisers and plain PyTorch arithmetic."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import shardwright as sw
from harness import (
    assert_bit_equal,
    assert_same_tensors,
    assert_slices,
    load_slices,
    refusal,
    shardwright,
    shardwright_json,
)
from quantized_files import (
    FP8,
    as_dtype,
    codes_of,
    multiplied,
    scales_of,
    write_blocks,
    write_folder,
)

RAGGED = {"a.weight": (576, 1300), "b.weight": (130, 127), "c.weight": (3, 200, 129)}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rule(**more):
    return {"dequantize": {"match": "*", "to": "bfloat16", **more}}


def read(path, *rules):
    return sw.read(path, {"rules": list(rules) or [rule()]})


@pytest.mark.parametrize("to", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("block", [(128, 128), (1, 32), (64, 7)], ids=str)
def test_blocks_with_ragged_edges(tmp_path, block, to):
    values = write_blocks(tmp_path, RAGGED, block)
    assert_same_tensors(read(tmp_path, rule(to=to)), as_dtype(values, getattr(torch, to)))


@pytest.mark.parametrize("code", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"])
@pytest.mark.parametrize("scale_shape", [(), (1,), (1, 1), (70, 1), (70,)], ids=str)
def test_scales_for_a_tensor_or_a_channel(tmp_path, code, scale_shape):
    codes, scales = codes_of(70, 70, dtype=getattr(torch, code)), torch.rand(scale_shape).bfloat16()
    tensors = {"k_proj.weight": codes, "k_proj.weight_scale": scales, "norm": torch.ones(3)}
    tensors |= {"k_proj.input_scale": torch.ones(1), "k_scale": torch.ones(1)}
    write_folder(tmp_path, tensors, {"quant_method": "fp8"})
    expected = (codes.float() * scales.float().reshape(-1, 1)).bfloat16()
    assert_same_tensors(read(tmp_path), {"k_proj.weight": expected, "norm": torch.ones(3)})


def test_every_code_and_exponent_as_transformers_has_them(tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    every = torch.arange(256, dtype=torch.uint8).repeat(256, 1)
    exponents = torch.arange(256, dtype=torch.uint8).clamp(max=240)[:, None]
    tensors = {
        "fp8.weight": every.view(torch.float8_e4m3fn),
        "fp8.weight_scale_inv": exponents.repeat(1, 8),
        "fp4.weight": every.view(torch.int8).clone(),
        "fp4.scale": exponents.repeat(1, 16).view(torch.float8_e8m0fnu),
    }
    found = read(write_folder(tmp_path, tensors, FP8 | {"weight_block_size": [1, 32]}))
    for name, scale in ("fp8.weight", "fp8.weight_scale_inv"), ("fp4.weight", "fp4.scale"):
        expected = Fp8Dequantize(None)._dequantize_one(tensors[name], tensors[scale])
        assert torch.equal(found[name].isnan(), expected.isnan())
        assert_bit_equal(found[name].nan_to_num(), expected.nan_to_num(), name)


def quantise_folder(folder, quantization, quantise):
    """Replaces tensors of a saved model by what `quantise(name, tensor)` gives, if anything."""
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        tensors |= quantise(name, tensor) or {name: tensor}
    write_folder(folder, tensors, quantization, **json.loads((folder / "config.json").read_text()))


@pytest.fixture(scope="module", params=["qwen3_moe", "gpt_oss"])
def released(request, tmp_path_factory):
    """A model's quantised folder, and the model that Transformers dequantises from it."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp(request.param)
    sizes = {"hidden_size": 256, "intermediate_size": 128, "vocab_size": 64, "head_dim": 64}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"num_local_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    config = transformers.AutoConfig.for_model(request.param, **sizes)
    auto = transformers.AutoModelForCausalLM
    auto.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)

    def to_float8(name, weight):
        if name.endswith("_proj.weight"):
            scales = scales_of(weight.shape, (128, 128))
            return {name: codes_of(*weight.shape), f"{name}_scale_inv": scales}

    def to_mxfp4(name, weight):
        if name.endswith(("gate_up_proj", "down_proj")):
            grid = len(weight), weight.shape[2], weight.shape[1] // 32
            return {
                f"{name}_blocks": torch.randint(0, 256, (*grid, 16), dtype=torch.uint8),
                f"{name}_scales": torch.randint(110, 130, grid, dtype=torch.uint8),
            }

    if request.param == "gpt_oss":
        quantise_folder(folder, {"quant_method": "mxfp4"}, to_mxfp4)
        how = transformers.Mxfp4Config(dequantize=True)
    else:
        quantise_folder(folder, FP8, to_float8)
        how = transformers.FineGrainedFP8Config(dequantize=True)
    return folder, auto.from_pretrained(folder, quantization_config=how).state_dict()


def test_a_converted_folder_is_the_model_that_transformers_dequantises(released, tmp_path):
    folder, expected = released
    arguments = "--to", "hf", "--policy", "dequantize"
    report = shardwright_json("convert", folder, tmp_path, *arguments, ranks=3)
    assert report["dequantized"]
    before, after = (json.loads((f / "config.json").read_text()) for f in (folder, tmp_path))
    del before["quantization_config"]
    assert after == before
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same_tensors(model.state_dict(), expected)


def test_a_load_into_a_plain_model_dequantises_and_says_so(released, tmp_path):
    folder, expected = released
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    report = sw.load(model, folder)
    assert_same_tensors(model.state_dict(), expected)
    assert report.dequantized
    assert any("dequantised" in warning for warning in report.warnings)
    assert not hasattr(model.config, "quantization_config")
    model.config.quantization_config = FP8
    sw.save(model, tmp_path, "hf", assets=folder)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())


def test_the_configuration_of_a_quantised_release_is_corrected_later_too(released, tmp_path):
    folder, _ = released
    shardwright("convert", folder, tmp_path / "native", "--policy", "dequantize")
    shardwright("convert", tmp_path / "native", tmp_path / "hf", "--to", "hf", "--assets", folder)
    assert "quantization_config" not in json.loads((tmp_path / "hf/config.json").read_text())


def test_a_load_rounds_once_and_leaves_what_has_a_place_for_its_scales(tmp_path):
    values = write_blocks(tmp_path, dict.fromkeys(["half", "full", "kept"], (130, 200)))
    stored = load_file(tmp_path / "model.safetensors")
    expected = {"half": values["half"].half(), "full": values["full"]}
    expected |= {name: stored[name] for name in ("kept", "kept_scale_inv")}
    state = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    assert sorted(sw.load(state, tmp_path).dequantized) == ["full", "half"]
    assert_same_tensors(state, expected)
    save_file(expected, like := tmp_path.parent / "like.safetensors")
    shardwright("convert", tmp_path, out := tmp_path.parent / "out.safetensors", "--like", like)
    assert_same_tensors(load_file(out), expected)


def test_a_hook_that_applies_the_scales_still_gets_them(tmp_path):
    values = write_blocks(tmp_path, {"weight": (130, 200)})
    model = torch.nn.Linear(200, 130, bias=False)

    def apply_scales(_module, state, *_):
        state["weight"] = multiplied(state["weight"], state.pop("weight_scale_inv"), (128, 128))

    model.register_load_state_dict_pre_hook(apply_scales)
    assert sw.load(model, tmp_path).dequantized == []
    assert_bit_equal(model.weight, values["weight"])


@pytest.mark.parametrize(
    ("by", "ranks", "how"),
    [
        ("rows", 3, {"threads": 3}),
        ("columns", 3, {"memory": 1 << 20}),
        ((2, 2), 4, {"read": "shared", "memory": 1 << 20}),
    ],
    ids=str,
)
def test_any_ranks_get_the_same_bits(tmp_path, by, ranks, how):
    values = as_dtype(write_blocks(tmp_path, RAGGED | {"d": (2000, 1500)}), torch.bfloat16)
    loaded = load_slices(tmp_path, ranks=ranks, by=by, policy="dequantize", **how)
    assert_slices(loaded, values, by)
    if by == "rows":
        size = (tmp_path / "model.safetensors").stat().st_size
        assert sum(rank.report["bytes_read"] for rank in loaded) < 1.05 * size


@pytest.mark.parametrize("format", ["dcp", "torch", "hdf5"])
def test_any_format_can_hold_the_codes_and_is_verified(tmp_path, format):
    values = write_blocks(tmp_path / "hf", {"w": (2000, 1500)})
    (folder := tmp_path / "other").mkdir()
    source = folder / "source"
    shardwright("convert", tmp_path / "hf", source, "--to", format, "--shards", 3)
    (policy := tmp_path / "policy.yaml").write_text(
        json.dumps({"rules": [rule(scheme="fp8", block=[128, 128])]})
    )
    arguments = source, tmp_path / "out.safetensors", "--policy", policy, "--overwrite"
    for mode in "direct", "shared":
        report = shardwright_json("convert", *arguments, "--read", mode, ranks=2)
        assert report["bytes_unverified"] == 0
        assert_same_tensors(load_file(arguments[1]), as_dtype(values, torch.bfloat16))
    file = max([source] if source.is_file() else source.iterdir(), key=lambda f: f.stat().st_size)
    contents = bytearray(file.read_bytes())
    contents[len(contents) // 2] ^= 1
    file.write_bytes(contents)
    assert "corrupt" in refusal("convert", *arguments, ranks=2)


def test_layout_rules_may_come_before_and_after(tmp_path):
    values = write_blocks(tmp_path, {"q": (256, 300), "k": (128, 300), "v": (70, 300)})
    after = [rule(), {"concat": {"from": ["v", "q"], "to": "vq"}}, {"transpose": "vq"}]
    expected = torch.cat([values["v"], values["q"]]).t().bfloat16()
    assert_bit_equal(read(tmp_path, *after)["vq"], expected)
    before = [{"transpose": "v"}, {"rename": {"from": "v", "to": "w"}}, rule()]
    assert_bit_equal(read(tmp_path, *before)["w"], values["v"].t().bfloat16())
    (policy := tmp_path / "policy.yaml").write_text(json.dumps({"rules": after}))
    planned = shardwright_json("plan", tmp_path, "--policy", policy)
    (made,) = (tensor for tensor in planned["tensors"] if tensor["name"] == "vq")
    assert sorted(made["sources"]) == ["q", "q_scale_inv", "v", "v_scale_inv"]
    assert "(dequantize)" in made["rules"][0]
    assert planned["ranks"][0]["bytes_needed"] == 454 * 300 + 4 * 3 * 4


def test_a_weight_that_has_been_parted_from_its_scales(tmp_path):
    codes, scales = codes_of(8, 8), torch.rand(8, 1)
    write_folder(tmp_path, {"a.weight": codes, "a.weight_scale": scales}, {"quant_method": "fp8"})
    renamed = read(tmp_path, {"rename": {"from": "a.weight", "to": "b"}}, rule())
    assert_same_tensors(renamed, {"b": (codes.float() * scales).bfloat16()})
    with pytest.raises(sw.PolicyError, match="rearranged it without its scales"):
        read(tmp_path, {"transpose": "a.weight"}, rule())
    with pytest.raises(sw.PolicyError, match="has no scale beside it"):
        read(tmp_path, {"drop": "a.weight_scale"}, rule())


def test_a_save_dequantises_too(tmp_path):
    state = {"w": codes_of(200, 130), "w_scale_inv": scales_of((200, 130), (128, 128))}
    policy = {"rules": [rule(scheme="fp8", block=[128, 128])]}
    assert sw.save(state, tmp_path / "w.pt", policy=policy).dequantized == ["w"]
    expected = multiplied(*state.values(), (128, 128)).bfloat16()
    assert_same_tensors(torch.load(tmp_path / "w.pt"), {"w": expected})


INT8 = {"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": {"type": "int"}}}}


@pytest.mark.parametrize(
    ("quantization", "cause"),
    [
        ({"quant_method": "gptq", "bits": 4}, '"gptq"'),
        ({"quant_method": "bitsandbytes"}, '"bitsandbytes"'),
        (INT8, 'weights.type = "int"'),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "transform_config"),
        (FP8 | {"weight_block_size": [64, 64]}, "in blocks of [64, 64]"),
        ({"quant_method": "fp8"}, "no size of block is stated"),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
def test_other_schemes_are_refused_by_name(tmp_path, quantization, cause):
    tensors = {"w": codes_of(256, 256), "w_scale_inv": torch.ones(2, 2)}
    folder = write_folder(tmp_path / "in", tensors, quantization)
    assert cause in refusal("convert", folder, tmp_path / "out", "--policy", "dequantize")
    with pytest.raises(sw.Error) as raised:
        sw.load({"w": torch.zeros(256, 256)}, folder)
    assert cause in str(raised.value)


def test_what_cannot_be_right_is_not_written(tmp_path):
    write_blocks(folder := tmp_path / "in", {"a": (4, 4), "b": (4, 4)})
    out, policy = tmp_path / "out", tmp_path / "policy.yaml"
    policy.write_text(json.dumps({"rules": [rule(match="a")]}))
    assert '"b" is not' in refusal("convert", folder, out, "--to", "hf", "--policy", policy)
    shutil.copy(folder / "model.safetensors", bare := tmp_path / "bare.safetensors")
    assert "State the scheme" in refusal("convert", bare, out, "--policy", "dequantize")
    huge = {"a": torch.full((1, 1), 400).to(torch.float8_e4m3fn), "a_scale": torch.tensor(400.0)}
    policy.write_text(json.dumps({"rules": [rule(to="float16")]}))
    message = refusal("convert", write_folder(folder, huge), out, "--policy", policy)
    assert "float16 cannot hold" in message
    assert not out.exists()
