"""Transformers' and PEFT's folders load with no policy, and are written as they write them."""

import copy
import json
import os
import sys

import peft
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import shardwright as sw
from harness import assert_same_tensors, refusal, shardwright
from programs import ROOT, run, run_on_gloo
from shardwright._transformers import command
from tiny_models import TOKENS, check_round_trip, on_meta, outputs_of, tiny, weights_in

HERE = ROOT / "tests/python"
ON_PATH = {"PYTHONPATH": f"{ROOT / 'tests/interop'}:{os.environ.get('PYTHONPATH', '')}"}
CAUSAL, VISION = "AutoModelForCausalLM", "AutoModelForImageTextToText"
HAS_CONVERTERS = int(transformers.__version__.split(".")[0]) >= 5


def needs_converters():
    return pytest.importorskip("transformers.core_model_loading")


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    (model := tiny("mixtral")).save_pretrained(folder := tmp_path_factory.mktemp("mixtral"))
    return model, folder


def assert_same_model(found, expected):
    assert_same_tensors(dict(found.state_dict()), dict(expected.state_dict()))
    assert torch.equal(outputs_of(found), outputs_of(expected))


@pytest.mark.parametrize(
    ("model_type", "auto"),
    [
        *((name, CAUSAL) for name in ("gpt2", "llama", "gpt_neox", "gemma2", "phi3", "opt")),
        *((name, CAUSAL) for name in ("mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v3")),
        ("bert", "AutoModelForMaskedLM"),
        ("vit", "AutoModel"),
        ("t5", "AutoModelForSeq2SeqLM"),
        ("marian", "AutoModelForSeq2SeqLM"),
        ("llava", VISION),
    ],
)
def test_a_model_goes_from_its_folder_into_meta_and_back(tmp_path, model_type, auto):
    if model_type in ("gpt2", "bert", "llava"):
        needs_converters()  # Version 4 makes some of their buffers only in constructors.
    check_round_trip(tiny(model_type, auto), tmp_path)
    for file in (tmp_path / "theirs").iterdir():
        assert (tmp_path / "ours" / file.name).read_bytes() == file.read_bytes(), file.name


@pytest.mark.skipif("SHARDWRIGHT_SWEEP" not in os.environ, reason="on demand: SHARDWRIGHT_SWEEP=1")
def test_every_type_of_model():
    print(run(sys.executable, HERE / "sweep_transformers.py", env=ON_PATH, timeout=3600).stdout)


def test_shards_and_stages_and_policies_on_ranks(tmp_path):
    run_on_gloo(HERE / "transformers_ranks.py", tmp_path, ranks=3, forked=True, env=ON_PATH)


@pytest.mark.parametrize(
    ("name", "auto", "heads"),
    [
        ("openai-community/gpt2", CAUSAL, []),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM", []),
        ("google-bert/bert-base-uncased", "AutoModelForMaskedLM", ["bert.pooler", "cls.seq_"]),
        ("google-bert/bert-base-uncased", "AutoModel", ["cls.predictions", "cls.seq_"]),
    ],
)
def test_the_hubs_models(name, auto, heads):
    try:
        folder = snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    except LocalEntryNotFoundError as error:
        pytest.skip(f"the Hugging Face hub cannot be reached: {error}")
    expected = getattr(transformers, auto).from_pretrained(folder)
    model = on_meta(expected) if HAS_CONVERTERS else type(expected)(expected.config)
    report = sw.load(model, folder)
    assert_same_model(model, expected)
    assert len(report.warnings) == bool(heads)
    assert all(any(one.startswith(head) for one in report.unexpected) for head in heads)


def test_a_real_difference_is_still_refused(tmp_path, mixtral):
    model, folder = mixtral
    config = copy.deepcopy(model.config)
    config.num_hidden_layers -= 1
    for kind in (transformers.MixtralForCausalLM, transformers.MixtralModel):
        with pytest.raises(sw.MismatchError, match=r"(?s)Unexpected.*layers\.3\."):
            sw.load(kind(config), folder)
    with pytest.raises(sw.MismatchError, match=r"(?s)Missing.*score\.weight"):
        sw.load(transformers.MixtralForSequenceClassification(model.config), folder)
    with pytest.raises(sw.MismatchError, match=r"layers\.1\..*experts"):
        sw.load(on_meta(model), folder, {"rules": [{"drop": "*.layers.1.*.experts.2.*"}]})
    snapshot = {"model": model, "optimizer": {"state": {0: torch.ones(1)}}}
    sw.save(snapshot, tmp_path / "snapshot")
    with pytest.raises(sw.MismatchError, match='"select": "model"'):
        sw.load(model, tmp_path / "snapshot")
    # Without its prefix, a further layer must not pass for another task's head.
    model.model.save_pretrained(tmp_path)
    with pytest.raises(sw.MismatchError, match=r"(?s)Unexpected.*layers\.3\."):
        sw.load(transformers.MixtralModel(config), tmp_path)


def test_two_names_for_one_tensor_must_agree(tmp_path):
    model = tiny("bert", "AutoModel")
    weights = dict(model.state_dict())
    weights["embeddings.LayerNorm.gamma"] = weights["embeddings.LayerNorm.weight"].clone()
    torch.save(weights, tmp_path / "pytorch_model.bin")
    model.config.save_pretrained(tmp_path)
    assert sw.load(model, tmp_path).unexpected == ["embeddings.LayerNorm.gamma"]
    weights["embeddings.LayerNorm.gamma"] += 1
    torch.save(weights, tmp_path / "pytorch_model.bin")
    with pytest.raises(sw.MismatchError, match=r"LayerNorm\.gamma.* differ"):
        sw.load(model, tmp_path)


def test_a_model_is_found_under_keys_and_wrappers(tmp_path, mixtral):
    model, folder = mixtral
    torch.save({"net": weights_in(folder), "step": 3}, tmp_path / "a.pt")
    target = on_meta(model)
    target.model.layers[0] = checkpoint_wrapper(target.model.layers[0])
    state = {"net": nn.DataParallel(torch.compile(target)), "step": 0}
    sw.load(state, tmp_path / "a.pt")
    assert state["step"] == 3
    assert torch.equal(outputs_of(target), outputs_of(model))
    sw.save(state["net"], tmp_path / "out", "hf")
    assert_same_tensors(weights_in(tmp_path / "out"), weights_in(folder))

    outer = nn.ModuleDict({"net": on_meta(model)})
    sw.load(outer, tmp_path / "a.pt", {"rules": [{"drop": "step"}]})
    assert_same_model(outer["net"], model)

    state = {"model": on_meta(model), "step": 0}
    sw.Checkpointer(tmp_path / "run").resume(state, init_from=folder, init_into="model")
    assert_same_model(state["model"], model)


@pytest.mark.parametrize("format", ["hdf5", "dcp", "torch", "safetensors"])
def test_a_state_dict_loads_as_it_is(tmp_path, mixtral, format):
    sw.save(mixtral[0], tmp_path / "a", format)
    target = on_meta(mixtral[0])
    assert sw.load(target, tmp_path / "a").through_rules == []
    assert_same_model(target, mixtral[0])


def test_a_policy_that_does_part_of_the_work_still_serves(mixtral):
    needs_converters()
    sw.load(target := on_meta(mixtral[0]), mixtral[1], "stack-experts")
    assert_same_model(target, mixtral[0])


@pytest.mark.parametrize("keys", ["positions", "names"])
def test_the_optimizer_beside_converted_weights_is_left_alone(tmp_path, keys):
    needs_converters()
    model = tiny("qwen3_moe")
    optimizer = torch.optim.AdamW(model.parameters())
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    unstacked = {"rules": [{"include": "stack-experts", "reverse": True}]}
    sw.save(model, tmp_path / "weights.pt", policy=unstacked)
    saved = optimizer.state_dict()
    if keys == "names":
        sw.save({"model": model, "optimizer": optimizer}, tmp_path / "named.pt")
        saved = sw.read(tmp_path / "named.pt")["optimizer"]
    torch.save({"model": sw.read(tmp_path / "weights.pt"), "optimizer": saved}, tmp_path / "a.pt")
    target = on_meta(model)
    state = {"model": target, "optimizer": torch.optim.AdamW(target.parameters())}
    sw.load(state, tmp_path / "a.pt")
    for ours, theirs in zip(target.parameters(), model.parameters(), strict=True):
        assert_same_tensors(state["optimizer"].state[ours], optimizer.state[theirs])


def test_an_optimizer_with_the_files_names_follows_the_weights(tmp_path, mixtral):
    model, folder = mixtral
    weights = weights_in(folder)
    moments = {k: {"momentum_buffer": 2 * v} for k, v in weights.items()}
    [group] = torch.optim.SGD(model.parameters(), momentum=0.5).state_dict()["param_groups"]
    saved = {"state": moments, "param_groups": [group | {"params": list(weights)}]}
    torch.save({"model": weights, "optimizer": saved}, tmp_path / "a.pt")
    target = on_meta(model)
    optimizer = torch.optim.SGD(target.parameters(), momentum=0.5)
    sw.load({"model": target, "optimizer": optimizer}, tmp_path / "a.pt")
    for parameter in target.parameters():
        assert torch.equal(optimizer.state[parameter]["momentum_buffer"], 2 * parameter)


def test_the_initialiser_touches_only_what_no_file_has(tmp_path):
    class Model(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.register_buffer("unknown", torch.ones(3), persistent=False)

    (model := tiny("llama")).save_pretrained(tmp_path)
    with torch.device("meta"):
        target = Model(model.config)
    with pytest.raises(sw.UsageError, match=r"not persistent: 'unknown';"):
        sw.load(target, tmp_path)
    target.unknown = torch.ones(3)
    with pytest.raises(sw.MismatchError):
        sw.load(target, tmp_path, {"rules": [{"drop": "lm_head.weight"}]})
    assert target.model.rotary_emb.inv_freq.is_meta
    generator = torch.get_rng_state()
    sw.load(target, tmp_path)
    assert torch.equal(torch.get_rng_state(), generator)
    assert_same_model(target, model)


def with_converter(monkeypatch, source, target, convert, back=None):
    """Registers a conversion of Llama that Transformers does not have."""
    core = needs_converters()

    class Own(core.ConversionOps):
        def __init__(self, there, back):
            self.there, self.back = there, back

        def convert(self, input_dict, target_patterns, **_):
            return {target_patterns[0]: self.there(next(iter(input_dict.values()))[0])}

        @property
        def reverse_op(self):
            return Own(self.back, self.there)

    def mapping_of(name):
        converters = [core.WeightConverter(source, target, [Own(convert, back or convert)])]
        return {"LlamaForCausalLM": converters, "legacy": []}.get(name)

    mappings = pytest.importorskip("transformers.conversion_mapping")
    monkeypatch.setattr(mappings, "get_checkpoint_conversion_mapping", mapping_of)


@pytest.mark.parametrize(
    ("there", "back"),
    [
        (lambda t: torch.cat([t[8:], t[:8]]), lambda t: torch.cat([t[-8:], t[:-8]])),
        (lambda t: t[:, [1, 0, *range(2, 32)]], None),
        (lambda t: t[:32], lambda t: torch.cat([t, t.new_zeros(3, 32)])),
        (lambda t: t[0].transpose(0, 1), lambda t: torch.stack([t.transpose(0, 1)] * 2)),
        (lambda t: t.unflatten(0, (-1, 2)).permute(1, 0, 2).flatten(0, 1), None),
    ],
    ids=["rolled", "picked", "padded", "doubled", "interleaved"],
)
@pytest.mark.parametrize("stored", ["o_proj.weight", "out.weight"])
def test_a_new_conversion_needs_no_change_here(tmp_path, monkeypatch, stored, there, back):
    with_converter(monkeypatch, stored, "o_proj.weight", there, back)
    (model := tiny("llama")).save_pretrained(tmp_path / "theirs")
    sw.load(target := on_meta(model), tmp_path / "theirs")
    assert_same_model(target, type(model).from_pretrained(tmp_path / "theirs"))
    sw.save(model, tmp_path / "ours", "hf")
    assert_same_tensors(weights_in(tmp_path / "ours"), weights_in(tmp_path / "theirs"))
    # Where names and shapes are the same, only the kind of checkpoint tells a state dict.
    torch.save(model.state_dict(), tmp_path / "theirs/state.pt")
    sw.load(target, tmp_path / "theirs/state.pt")
    assert_same_model(target, model)


def test_a_conversion_that_computes_is_refused_by_name(tmp_path, monkeypatch):
    with_converter(monkeypatch, "o_proj.weight", "o_proj.weight", lambda tensor: -tensor)
    (model := tiny("llama")).save_pretrained(tmp_path / "theirs")
    with pytest.raises(sw.MismatchError, match=r"layers\.0\.self_attn\.o_proj\.weight.*Own.*neg"):
        sw.load(on_meta(model), tmp_path / "theirs")
    with pytest.raises(sw.UsageError, match=r"layers\.0\.self_attn\.o_proj\.weight.*neg"):
        sw.save(model, tmp_path / "ours", "hf")
    assert not (tmp_path / "ours").exists()


def test_the_printed_policy_works_without_python(tmp_path, mixtral, capsys):
    model, folder = mixtral
    said = run(sys.executable, "-m", "shardwright", "policy", folder).stdout
    (policy := tmp_path / "policy.yaml").write_text(said)
    shardwright("convert", folder, tmp_path / "a.pt", "--policy", policy)
    assert_same_tensors(torch.load(tmp_path / "a.pt", weights_only=True), dict(model.state_dict()))
    shardwright("convert", tmp_path / "a.pt", tmp_path / "b", "--policy", policy, "--reverse")
    assert_same_tensors(sw.read(tmp_path / "b"), weights_in(folder))
    assert "python -m shardwright policy" in refusal("policy", folder)

    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert command.main([str(tmp_path)]) == 2
    assert "never run" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


def test_the_number_of_rules_does_not_grow_with_layers_and_experts(tmp_path):
    needs_converters()
    sizes = {"hidden_size": 2, "intermediate_size": 1, "vocab_size": 4, "num_attention_heads": 1}
    texts = []
    for layers, experts in ((2, 2), (24, 40)):
        config = transformers.MixtralConfig(
            num_hidden_layers=layers, num_local_experts=experts, num_key_value_heads=1, **sizes
        )
        sw.save(transformers.MixtralForCausalLM(config), tmp_path / str(layers), "hf")
        texts.append(command.policy_text(str(tmp_path / str(layers)), None))
    assert texts[0] == texts[1]


ADAPTERS = {
    "lora": lambda: peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"),
    "dora": lambda: peft.LoraConfig(target_modules=["v_proj"], use_dora=True),
    "head": lambda: peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]),
    "embedding": lambda: peft.LoraConfig(target_modules=["embed_tokens"]),
    "ia3": lambda: peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]),
}


def adapted(kind, seed, is_injected=False):
    model = tiny("llama")
    if is_injected:
        model.add_adapter(ADAPTERS[kind]())
    else:
        model = peft.get_peft_model(model, ADAPTERS[kind]())
    torch.manual_seed(seed)
    for parameter in (p for p in model.parameters() if p.requires_grad):
        nn.init.normal_(parameter, std=0.1)
    return model


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(("kind", "is_injected"), [*((k, False) for k in ADAPTERS), ("lora", True)])
def test_an_adapter_goes_from_its_folder_and_back(tmp_path, kind, is_injected):
    theirs, ours = tmp_path / "theirs", tmp_path / "ours"
    (model := adapted(kind, 1, is_injected)).save_pretrained(theirs)
    sw.load(target := adapted(kind, 2, is_injected), theirs)
    assert_same_model(target, model)
    for _ in range(2):
        sw.save(target, ours, "hf", overwrite=True)
    assert sorted(os.listdir(ours)) == ["adapter_config.json", "adapter_model.safetensors"]
    assert_same_tensors(weights_in(ours), weights_in(theirs))
    configs = [
        json.loads((folder / "adapter_config.json").read_text()) for folder in (ours, theirs)
    ]
    assert configs[0] == configs[1]
    assert torch.equal(
        outputs_of(peft.PeftModel.from_pretrained(tiny("llama"), ours)), outputs_of(model)
    )

    torch.save({"model": weights_in(theirs)}, tmp_path / "a.pt")
    target = adapted(kind, 3, is_injected)
    sw.load({"model": nn.DataParallel(target)}, tmp_path / "a.pt")
    assert_same_model(target, model)


def test_an_adapter_that_would_be_wrong_or_cost_a_model_is_refused(tmp_path):
    (model := adapted("lora", 1)).save_pretrained(tmp_path / "a")
    config = peft.LoraConfig(target_modules=["q_proj"], lora_alpha=64)
    with pytest.raises(sw.MismatchError, match="lora_alpha=8"):
        sw.load(peft.get_peft_model(tiny("llama"), config), tmp_path / "a")
    save_file(dict(list(weights_in(tmp_path / "a").items())[1:]), tmp_path / "part.safetensors")
    with pytest.raises(sw.MismatchError, match=r"(?s)1 missing.*lora_"):
        sw.load(model, tmp_path / "part.safetensors")
    empty = peft.get_peft_model(on_meta(tiny("llama")), ADAPTERS["lora"]())
    with pytest.raises(sw.MismatchError, match="left without data"):
        sw.load(empty, tmp_path / "a")

    tiny("llama").save_pretrained(tmp_path / "base")
    with pytest.raises(sw.Error, match=r"model\.safetensors"):
        sw.save(model, tmp_path / "base", "hf", overwrite=True)
    assert (tmp_path / "base/model.safetensors").exists()
    model.add_adapter("second", ADAPTERS["lora"]())
    with pytest.raises(sw.UsageError, match="one adapter"):
        sw.save(model, tmp_path / "out", "hf")


def test_an_adapter_that_means_something_else_is_refused(tmp_path):
    def lora(**options):
        return peft.get_peft_model(
            tiny("llama"), peft.LoraConfig(target_modules=["q_proj"], **options)
        )

    lora().save_pretrained(tmp_path / "plain")
    sw.load(lora(init_lora_weights="gaussian"), tmp_path / "plain")
    with pytest.raises(sw.MismatchError, match="init_lora_weights"):
        sw.load(lora(init_lora_weights="pissa"), tmp_path / "plain")
    lora(trainable_token_indices=[3, 4]).save_pretrained(tmp_path / "tokens")
    sw.load(lora(trainable_token_indices=[3, 4]), tmp_path / "tokens")
    with pytest.raises(sw.MismatchError, match="trainable_token_indices"):
        sw.load(lora(trainable_token_indices=[7, 8]), tmp_path / "tokens")
    (merged := lora()).merge_adapter()
    with pytest.raises(sw.MismatchError, match="unmerge_adapter"):
        sw.load(merged, tmp_path / "plain")
    (unfrozen := lora()).base_model.model.model.norm.requires_grad_()
    assert "norm.weight" in sw.load(unfrozen, tmp_path / "plain").warnings[0]


def test_an_adapter_on_a_quantised_base(tmp_path):
    quantization = pytest.importorskip("torchao.quantization")

    def quantised(seed):
        model = adapted("lora", seed)
        config = quantization.Int8WeightOnlyConfig()
        quantization.quantize_(model, config, lambda _, name: name.endswith("up_proj"))
        return model

    sw.save(model := quantised(1), tmp_path, "hf")
    sw.load(target := quantised(2), tmp_path)
    assert torch.equal(outputs_of(target), outputs_of(model))


def test_the_folders_generation_config_is_kept(tmp_path):
    (model := tiny("llama")).generation_config.eos_token_id = [2, 5, 7]
    model.save_pretrained(base := tmp_path / "base")

    def stop_tokens(exported, **how):
        sw.save(exported, tmp_path / "out", "hf", overwrite=True, **how)
        return transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id

    assert stop_tokens(tiny("llama"), assets=base) == [2, 5, 7]
    sw.load(target := on_meta(tiny("llama")), base)
    assert target.generation_config.eos_token_id == stop_tokens(target) == [2, 5, 7]
    target.generation_config.eos_token_id = 9
    sw.load(target, base)
    assert stop_tokens(target, assets=base) == 9


def test_buffers_that_to_empty_left_without_data_are_made(mixtral):
    model, folder = mixtral
    target = on_meta(model).to_empty(device="cpu")
    target.model.rotary_emb.inv_freq.numpy()[:] = 7  # As garbage, which PyTorch has not written.
    assert "inv_freq" in sw.load(target, folder).warnings[0]
    assert_same_model(target, model)
    # What the user has put there stays.
    for own in copy.deepcopy(model), on_meta(model).to_empty(device="cpu"):
        own.model.rotary_emb.inv_freq.fill_(3)
        sw.load(own, folder)
        assert set(own.model.rotary_emb.inv_freq.tolist()) == {3}


def test_a_new_head_on_meta_is_initialised_if_the_policy_allows_it(mixtral):
    model, folder = mixtral
    with torch.device("meta"):
        target = transformers.AutoModelForSequenceClassification.from_config(model.config)
    with pytest.raises(sw.MismatchError, match=r"score\.weight"):
        sw.load(target, folder)
    assert sw.load(target, folder, {"missing": ["score.*"]}).missing == ["score.weight"]
    assert 0 < target.score.weight.abs().max() < 10 * model.config.initializer_range
    assert_same_tensors(target.model.state_dict(), model.model.state_dict())


def test_a_head_that_only_the_file_unties_gets_advice_that_works(tmp_path):
    def untie(model):
        head = model.get_output_embeddings()
        head.weight = nn.Parameter(torch.randn_like(head.weight))
        return model

    (model := untie(tiny("t5", "AutoModelForSeq2SeqLM"))).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"tie_word_embeddings": False}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(sw.MismatchError, match="Give the head a weight of its own"):
        sw.load(on_meta(model), tmp_path)
    sw.load(target := untie(on_meta(model)), tmp_path)
    assert_same_model(target, model)


def test_an_export_that_contradicts_its_configuration_is_refused(tmp_path, mixtral):
    (target := copy.deepcopy(mixtral[0])).resize_token_embeddings(300, mean_resizing=False)
    sw.save(target, tmp_path / "resized", "hf")
    sw.load(target, mixtral[1], {"resize": ["*embed_tokens.weight", "lm_head.weight"]})
    with pytest.raises(sw.UsageError, match="was built with 300"):
        sw.save(target, tmp_path / "shrunk", "hf")


def test_a_cast_on_the_way_is_stated_in_the_configuration(tmp_path, mixtral):
    halved = {"rules": [{"cast": {"match": "*", "to": "bfloat16"}}]}
    sw.save(mixtral[0], tmp_path, "hf", policy=halved)
    expected = {name: tensor.bfloat16() for name, tensor in weights_in(mixtral[1]).items()}
    assert_same_tensors(weights_in(tmp_path), expected)
    assert transformers.AutoConfig.from_pretrained(tmp_path).dtype == torch.bfloat16


def test_float8_training_is_exported_plainly_and_quantised_weights_are_not(tmp_path):
    float8 = pytest.importorskip("torchao.float8")
    quantization = pytest.importorskip("torchao.quantization")
    (model := tiny("gpt_neox")).save_pretrained(theirs := tmp_path / "theirs")
    config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    sw.load(target := float8.convert_to_float8_training(on_meta(model), config=config), theirs)
    sw.save(target, tmp_path / "ours", "hf")
    assert_same_tensors(weights_in(tmp_path / "ours"), weights_in(theirs))

    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    with pytest.raises(sw.UsageError, match=r"weight.* subclass"):
        sw.save(model, tmp_path / "never", "hf")
    sw.save(model, tmp_path / "a.pt")
    assert sw.load(model, tmp_path / "a.pt").through_rules == []


def test_a_save_takes_a_policy(tmp_path):
    state = {"model": nn.Linear(2, 3), "step": 4}
    rules = [{"transpose": "weight"}, {"cast": {"match": "bias", "to": "float16"}}]
    report = sw.save(state, tmp_path / "a.pt", policy={"select": "model", "rules": rules})
    expected = {"weight": state["model"].weight.T, "bias": state["model"].bias.half()}
    assert_same_tensors(
        torch.load(tmp_path / "a.pt", weights_only=True),
        {k: v.detach() for k, v in expected.items()},
    )
    assert report.tensors == 2
    # A save that reuses the plan of the one before must not reuse its names.
    for number, policy in enumerate([None, {"rules": [{"add_prefix": "x"}]}, None]):
        sw.async_save(state, tmp_path / str(number), policy=policy).result()
        assert sw.diff(state, tmp_path / str(number), policy and {"select": "x"}) == []
    with pytest.raises(sw.PolicyError, match="matches no name"):
        sw.async_save(state, tmp_path / "b", policy={"rules": [{"drop": "nothing"}]})
    assert not (tmp_path / "b").exists()
