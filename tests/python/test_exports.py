"""The owners of hf and dcp find the names and the configuration that they expect."""

import json
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import shardwright as sw
from harness import assert_same_tensors, refusal, shardwright, shardwright_json
from programs import ROOT, run_on_gloo

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    llama().save_pretrained(folder := tmp_path_factory.mktemp("base"))
    (folder / "tokenizer.json").write_text("{}")
    return folder


def pretrained(folder):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not info["missing_keys"]
    assert not info["unexpected_keys"]
    return model


def wrap_inside(model):
    model.model.layers[0] = torch.compile(checkpoint_wrapper(model.model.layers[0]))
    return model


WRAPS = {
    "compiled": torch.compile,
    "parallel": nn.DataParallel,
    "inside": wrap_inside,
    "all": lambda model: torch.compile(nn.DataParallel(wrap_inside(model))),
}


@pytest.mark.parametrize("way", ["module", "async", "state dict", "convert"])
@pytest.mark.parametrize("wrap", WRAPS)
def test_from_pretrained_finds_a_wrapped_models_weights(tmp_path, base, wrap, way):
    weights = dict((model := llama()).state_dict())
    wrapped, out = WRAPS[wrap](model), tmp_path / "out"
    if way == "convert":
        torch.save({"model": wrapped.state_dict(), "step": 3}, tmp_path / "a.pt")
        how = ("--to", "hf", "--select", "model", "--assets", base)
        shardwright("convert", tmp_path / "a.pt", out, *how)
    elif way == "async":
        sw.async_save(wrapped, out, "hf").result()
    else:
        sw.save(wrapped if way == "module" else wrapped.state_dict(), out, "hf", assets=base)
    assert_same_tensors(dict(pretrained(out).state_dict()), weights)
    if way == "module":
        assert sw.diff(wrapped, out) == []


def test_the_live_configuration_is_written(tmp_path, base):
    model = pretrained(base).bfloat16()
    model.resize_token_embeddings(24, mean_resizing=False)
    model.config.rms_norm_eps = 0.25
    model.generation_config.eos_token_id = 20

    report = sw.save(torch.compile(model), tmp_path / "out", "hf", assets=base)

    loaded = pretrained(tmp_path / "out")
    assert (loaded.config.vocab_size, loaded.config.rms_norm_eps) == (24, 0.25)
    assert (loaded.dtype, loaded.generation_config.eos_token_id) == (torch.bfloat16, 20)
    assert (tmp_path / "out/tokenizer.json").read_text() == "{}"
    assert (report.warnings, model.config.dtype) == ([], torch.float32)


def test_a_cast_is_stated_in_the_configuration(tmp_path, base):
    report = shardwright_json("convert", base, tmp_path / "a", "--to", "hf", "--dtype", "float16")
    assert not any("config.json" in warning for warning in report["warnings"])
    assert pretrained(tmp_path / "a").dtype == torch.float16

    kept = {"note": '"dtype": "x"', "quantization_config": {"dtype": "int4"}, "n": float("inf")}
    (assets := tmp_path / "assets").mkdir()
    (assets / "config.json").write_text(json.dumps({"text_config": {"dtype": None}, **kept}))
    how = ("--to", "hf", "--dtype", "bfloat16", "--assets", assets)
    shardwright("convert", base, tmp_path / "b", *how)
    stated = {"torch_dtype": "bfloat16", "text_config": {"dtype": "bfloat16"}}
    assert json.loads((tmp_path / "b/config.json").read_text()) == stated | kept


def test_a_model_whose_weights_would_be_random_is_refused(tmp_path, base):
    adapted = peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["q_proj"]))
    injected = llama()
    injected.add_adapter(peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]))
    cases = [
        ({"net": adapted}, "merge_and_unload"),
        (nn.ModuleDict({"policy": injected}), "merge_and_unload"),
        (adapted.state_dict(), "PEFT's names"),
        (peft.get_peft_model_state_dict(adapted), "PEFT's names"),
        ({"net": llama()}, "lies under 'net'"),
        (nn.ModuleDict({"policy": llama()}), "lies under 'policy'"),
    ]
    for state, cause in cases:
        with pytest.raises(sw.UsageError, match=cause):
            sw.save(state, tmp_path / "out", "hf", assets=base)
    sw.save(adapted, tmp_path / "a.pt")
    assert "PEFT's names" in refusal("convert", tmp_path / "a.pt", tmp_path / "out", "--to", "hf")
    assert not (tmp_path / "out").exists()

    sw.save(merged := adapted.merge_and_unload(), tmp_path / "out", "hf")
    assert_same_tensors(dict(pretrained(tmp_path / "out").state_dict()), dict(merged.state_dict()))


def test_another_models_tokenizer_is_never_left_beside_the_new_one(tmp_path, base):
    sw.save(llama(), out := tmp_path / "out", "hf", assets=base)
    (out / "chat_template.jinja").write_text("for this tokenizer")
    sw.save(llama(), out, "hf", assets=base, overwrite=True)
    sw.save(llama(), out, "hf", overwrite=True)
    (other := tmp_path / "other").mkdir()
    (other / "tokenizer.model").write_text("another")
    with pytest.raises(sw.UsageError, match=r"chat_template\.jinja.*tokenizer\.json"):
        sw.save(llama(), out, "hf", assets=other, overwrite=True)


def training(wrap, steps):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    parts = list(model)
    model = wrap(model)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        parts[1](parts[0](torch.randn(4, 2))).pow(3).sum().backward()
        optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


@pytest.mark.parametrize("way", ["save", "convert"])
@pytest.mark.parametrize(
    "wrap",
    [torch.compile, lambda model: nn.Sequential(checkpoint_wrapper(model[0]), model[1])],
    ids=["compiled", "checkpointed"],
)
def test_dcp_resumes_a_wrapped_model_and_its_optimizer(tmp_path, wrap, way):
    model, optimizer = training(wrap, 2)
    state = {"model": model, "optimizer": optimizer}
    if way == "save":
        sw.save(state, tmp_path / "dcp", "dcp")
    else:
        sw.save(state, tmp_path / "native")
        shardwright("convert", tmp_path / "native", tmp_path / "dcp", "--to", "dcp")

    fresh = training(wrap, 0)
    weights, moments = get_state_dict(*fresh)
    dcp.load(target := {"model": weights, "optimizer": moments}, checkpoint_id=tmp_path / "dcp")
    set_state_dict(*fresh, model_state_dict=target["model"], optim_state_dict=target["optimizer"])
    ours = dict(zip(state, training(wrap, 0), strict=True))
    sw.load(ours, tmp_path / "dcp")

    assert sw.diff(state, dict(zip(state, fresh, strict=True))) == []
    assert sw.diff(state, ours) == []


def test_names_that_are_no_wrappers_stay(tmp_path):
    def keys(name):
        return set(dcp.FileSystemReader(tmp_path / name).read_metadata().state_dict_metadata)

    layer = nn.Linear(2, 2, bias=False)
    sw.save(torch.compile(nn.ModuleDict({"module": layer})), tmp_path / "child", "dcp")
    assert keys("child") == {"module.weight"}
    shardwright("convert", tmp_path / "child", tmp_path / "again", "--to", "dcp")
    assert keys("again") == {"module.weight"}

    sw.save(nn.DataParallel(layer).state_dict(), tmp_path / "spelled", "dcp")
    assert keys("spelled") == {"module.weight"}

    torch.save(torch.optim.swa_utils.AveragedModel(layer).state_dict(), tmp_path / "a.pt")
    shardwright("convert", tmp_path / "a.pt", tmp_path / "averaged", "--to", "dcp")
    assert keys("averaged") == {"module.weight", "n_averaged"}

    torch.save(nn.DataParallel(layer).state_dict(), tmp_path / "b.pt")
    (policy := tmp_path / "exact.yaml").write_text("wrappers: exact\n")
    shardwright("convert", tmp_path / "b.pt", tmp_path / "exact", "--to", "dcp", "--policy", policy)
    assert keys("exact") == {"module.weight"}


def test_replicas_and_large_values_on_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/interop"), prepend=":")
    said = run_on_gloo(Path(__file__).parent / "saving_ranks.py", tmp_path, ranks=2).stdout
    assert said.count("passed") == 2 * 6
