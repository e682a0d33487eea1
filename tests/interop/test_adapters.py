"""Merging LoRA adapters, against PEFT's merge_and_unload() and the model with its adapter."""

import copy
import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import shardwright as sw
from harness import assert_same_tensors, refusal, shardwright, shardwright_json
from quantized_files import write_blocks

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

AUTO = transformers.AutoModelForCausalLM
TOKENS = torch.arange(5, 13).view(1, 8)
SIZES = {"hidden_size": 32, "intermediate_size": 50, "vocab_size": 70, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}


def make_base(folder, kind="llama", dtype=torch.float32, **settings):
    torch.manual_seed(0)
    sizes = SIZES if kind != "gpt2" else {"n_embd": 32, "n_layer": 2, "n_head": 4, "vocab_size": 70}
    config = transformers.AutoConfig.for_model(kind, **sizes, **settings)
    model = AUTO.from_config(config, dtype=dtype).eval()
    model.save_pretrained(folder)
    return model


def train(model, folder, **settings):
    """The model with an adapter whose parameters have all been changed. It is saved in `folder`."""
    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**{"r": 4} | settings))
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter += torch.randn_like(parameter) / 10
    adapted.save_pretrained(folder)
    return adapted.eval()


def assert_one_rounding_apart(found, expected):
    """Sums in float32 may also differ by their order."""
    assert sorted(found) == sorted(expected)
    for name, tensor in expected.items():
        step = torch.finfo(tensor.dtype).eps
        torch.testing.assert_close(found[name], tensor, rtol=step, atol=2e-7, msg=name)


def merge(tmp_path, *more, **how):
    paths = tmp_path / "base", tmp_path / "out", "--adapter", tmp_path / "lora"
    return shardwright_json("convert", *paths, "--to", "hf", *more, **how)


def refused(tmp_path, *more):
    message = refusal(
        "convert", tmp_path / "base", tmp_path / "out", "--adapter", tmp_path / "lora", *more
    )
    assert not (tmp_path / "out").exists()
    return message


PATTERNS = {
    "rank_pattern": {"v_proj": 2, r"^model\.layers\.1\.mlp\.up_proj": 7},
    "alpha_pattern": {r"layers\.0\..*_proj": 3.5, "down_proj": 40},
}
CASES = {
    "plain": ({}, {"target_modules": "all-linear", "lora_alpha": 16}),
    "bfloat16": ({"dtype": torch.bfloat16}, {"target_modules": "all-linear", "r": 16}),
    "float16": ({"dtype": torch.float16}, {"target_modules": "all-linear"}),
    "patterns": ({}, {"target_modules": "all-linear", **PATTERNS}),
    "rslora": ({}, {"target_modules": "all-linear", "use_rslora": True, **PATTERNS}),
    "embeddings": ({}, {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
    "modules_to_save": ({}, {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "biases": ({"attention_bias": True}, {"bias": "all", "lora_bias": True}),
    "conv1d": ({"kind": "gpt2"}, {"target_modules": ["c_attn", "c_proj", "c_fc"]}),
    # The head comes last, so PEFT's flag says that the square weights are not transposed.
    "conv1d-and-linear": (
        {"kind": "gpt2", "tie_word_embeddings": False},
        {"target_modules": ["attn.c_proj", "lm_head"]},
    ),
    "tie-kept": (
        {"tie_word_embeddings": True},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_conversion_and_a_load_agree_with_peft(tmp_path, case):
    model = make_base(tmp_path / "base", **CASES[case][0])
    expected = train(model, tmp_path / "lora", **CASES[case][1]).merge_and_unload().state_dict()
    assert merge(tmp_path)["merged"]
    merged = AUTO.from_pretrained(tmp_path / "out").state_dict()
    assert_one_rounding_apart(merged, expected)
    assert sw.load(model, tmp_path / "base", adapter=tmp_path / "lora").merged
    assert_same_tensors(model.state_dict(), merged)


TIES = {
    "head": {"target_modules": ["lm_head"]},
    "both": {"target_modules": ["embed_tokens", "lm_head"]},
    "saved-head": {"modules_to_save": ["lm_head"]},
    "saved-both": {"modules_to_save": ["embed_tokens", "lm_head"]},
}


@pytest.mark.parametrize("case", TIES)
def test_a_tie_that_the_adapter_ends_is_ended_aloud(tmp_path, case):
    model = make_base(tmp_path / "base", tie_word_embeddings=True)
    adapted = train(model, tmp_path / "lora", **TIES[case])
    assert "were tied" in merge(tmp_path)["warnings"][0]
    merged = AUTO.from_pretrained(tmp_path / "out")
    assert merged.config.tie_word_embeddings is False
    torch.testing.assert_close(merged(TOKENS).logits, adapted(TOKENS).logits)
    with pytest.raises(sw.MismatchError, match="one tensor in the target"):
        sw.load(model, tmp_path / "base", adapter=tmp_path / "lora")
    untied = make_base(tmp_path / "unused", tie_word_embeddings=False)
    sw.load(untied, tmp_path / "base", adapter=tmp_path / "lora")
    torch.testing.assert_close(untied(TOKENS).logits, adapted(TOKENS).logits)


def make_other(folder, kind):
    torch.manual_seed(0)
    sizes = {"vocab_size": 70, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
    sizes |= {"num_layers": 1, "d_ff": 8, "hidden_size": 32, "num_attention_heads": 4}
    auto = "AutoModelForMaskedLM" if kind == "bert" else "AutoModelForSeq2SeqLM"
    config = transformers.AutoConfig.for_model(kind, **sizes, num_hidden_layers=1)
    model = getattr(transformers, auto).from_config(config)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("t5", {"modules_to_save": ["lm_head"]}),
        ("t5", {"target_modules": ["shared"]}),
        ("bart", {"target_modules": ["lm_head"]}),
        ("bert", {"target_modules": ["word_embeddings"]}),
    ],
    ids=str,
)
def test_a_tie_is_not_ended_where_the_setting_means_more(tmp_path, kind, settings):
    train(make_other(tmp_path / "base", kind), tmp_path / "lora", **settings)
    assert "cannot end one tie alone" in refused(tmp_path)


def test_a_larger_vocabulary_must_reach_the_heads_bias(tmp_path):
    model = make_other(tmp_path / "base", "bart")
    model.resize_token_embeddings(75)
    train(model, tmp_path / "lora").save_pretrained(tmp_path / "lora", save_embedding_layers=True)
    assert 'leaves "final_logits_bias" at 70' in refused(tmp_path)


@pytest.mark.parametrize("targets", [["embed_tokens"], ["lm_head"], ["embed_tokens", "lm_head"]])
def test_an_adapter_that_keeps_the_tie_is_merged_once(tmp_path, targets):
    model = make_base(tmp_path / "base", tie_word_embeddings=True)
    adapted = train(model, tmp_path / "lora", target_modules=targets, ensure_weight_tying=True)
    merge(tmp_path)
    sw.load(model, tmp_path / "base", adapter=tmp_path / "lora")
    for merged in model, AUTO.from_pretrained(tmp_path / "out"):
        assert merged.lm_head.weight is merged.model.embed_tokens.weight
        torch.testing.assert_close(merged(TOKENS).logits, adapted(TOKENS).logits)


def test_a_head_that_the_file_lacks_must_be_named(tmp_path):
    model = make_base(tmp_path / "base", tie_word_embeddings=True)
    adapted = train(model, tmp_path / "lora", target_modules=["embed_tokens"])
    rule = refused(tmp_path).split("`")[1].replace("HEAD", "lm_head.weight")
    (tmp_path / "tie.yaml").write_text(f"rules: [{rule}]")
    merge(tmp_path, "--policy", tmp_path / "tie.yaml")
    merged = AUTO.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(merged(TOKENS).logits, adapted(TOKENS).logits)


@pytest.mark.parametrize(
    ("is_tied", "copied"), [(False, None), (True, None), (False, ["embed_tokens", "lm_head"])]
)
def test_a_larger_vocabulary_reaches_the_configuration(tmp_path, is_tied, copied):
    model = make_base(tmp_path / "base", tie_word_embeddings=is_tied)
    model.resize_token_embeddings(75)
    adapted = train(model, tmp_path / "lora", modules_to_save=copied)
    adapted.save_pretrained(tmp_path / "lora", save_embedding_layers=True)
    assert "75 tokens" in merge(tmp_path)["warnings"][0]
    merged = AUTO.from_pretrained(tmp_path / "out")
    assert merged.config.tie_word_embeddings is is_tied
    torch.testing.assert_close(merged(TOKENS).logits, adapted(TOKENS).logits)


def test_a_file_may_leave_out_the_base_models_name_or_add_a_key(tmp_path):
    model = make_base(tmp_path / "whole", "gpt2")
    expected = train(model, tmp_path / "lora").merge_and_unload().transformer.state_dict()
    model.transformer.save_pretrained(tmp_path / "base")
    merge(tmp_path)
    assert_one_rounding_apart(load_file(tmp_path / "out/model.safetensors"), expected)
    wrapped = torch.nn.DataParallel(model).state_dict()
    torch.save({"net": wrapped}, tmp_path / "one.pt")
    sw.load({"net": model}, tmp_path / "one.pt", adapter=tmp_path / "lora")
    assert_one_rounding_apart(model.transformer.state_dict(), expected)
    torch.save({"net": wrapped, "ema": wrapped}, tmp_path / "two.pt")
    with pytest.raises(sw.MismatchError, match='"ema" and with "net"'):
        sw.load({"net": model}, tmp_path / "two.pt", adapter=tmp_path / "lora")


def test_the_adapter_is_merged_on_the_side_of_the_policy_where_its_names_are(tmp_path):
    model = make_base(tmp_path / "base")
    train(model, tmp_path / "lora", target_modules="all-linear")
    merge(tmp_path)
    base, out, lora = tmp_path / "base", tmp_path / "out", ("--adapter", tmp_path / "lora")
    numbers = "--set", "hidden=32", "--set", "heads=4", "--set", "kv_heads=2"
    to_meta = "--policy", "meta-llama", "--reverse", *numbers
    shardwright("convert", base, tmp_path / "first.pt", *to_meta, *lora, ranks=3)
    shardwright("diff", out, tmp_path / "first.pt", *to_meta)
    shardwright("convert", base, tmp_path / "meta.pt", *to_meta)
    back = tmp_path / "meta.pt", tmp_path / "last.pt", "--policy", "meta-llama", *numbers
    shardwright("convert", *back, *lora, "--read", "shared", ranks=2)
    shardwright("diff", out, tmp_path / "last.pt")
    planned = shardwright("plan", base, *lora).stdout
    assert "q_proj.lora_A.weight" in planned
    assert "lora (merge)" in planned
    assert len(shardwright_json("load", base, *lora, ranks=2)["merged"]) == 14


def test_a_module_that_only_the_adapter_has_needs_a_place_in_the_target(tmp_path):
    make_base(tmp_path / "base")
    classifier = transformers.AutoModelForSequenceClassification
    model = classifier.from_pretrained(tmp_path / "base")
    expected = train(model, tmp_path / "lora", task_type="SEQ_CLS").merge_and_unload().state_dict()
    assert "no weight for base_model.model.score.weight" in refused(tmp_path)
    sw.load(model, tmp_path / "base", adapter=tmp_path / "lora")
    assert_one_rounding_apart(model.state_dict(), expected)


def test_convolutions_and_a_pickled_adapter(tmp_path):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 5, 3), torch.nn.Conv1d(5, 6, 2))
    torch.save(model.state_dict(), tmp_path / "base")
    adapted = train(model, tmp_path / "unused", target_modules=["0", "1"])
    adapted.save_pretrained(tmp_path / "lora", safe_serialization=False)
    sw.load(model, tmp_path / "base", adapter=tmp_path / "lora")
    assert_one_rounding_apart(model.state_dict(), adapted.merge_and_unload().state_dict())


def test_a_large_rank_is_not_read_again_for_each_row(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3000, 500, bias=False))
    save_file(model.state_dict(), tmp_path / "base")
    adapted = train(model, tmp_path / "lora", target_modules=["0"], r=200)
    cost = sw.load(model, tmp_path / "base", adapter=tmp_path / "lora", threads=2).total
    assert cost.bytes_read == cost.bytes_needed
    assert_one_rounding_apart(model.state_dict(), adapted.merge_and_unload().state_dict())
    assert merge(tmp_path)["bytes_read"] < 1.1 * cost.bytes_needed
    # The adapter no longer fits, so the tiles get fewer columns.
    merge(tmp_path, "--overwrite", "--memory", "4MiB")
    assert_same_tensors(load_file(tmp_path / "out/model.safetensors"), model.state_dict())


def test_a_quantised_base_is_dequantised_first(tmp_path):
    values = write_blocks(tmp_path / "base", {"0.weight": (1300, 1100)})
    model = torch.nn.Sequential(torch.nn.Linear(1100, 1300, bias=False))
    model.load_state_dict(values)
    expected = train(model, tmp_path / "lora", target_modules=["0"]).merge_and_unload().state_dict()
    assert "Dequantise it first" in refused(tmp_path)
    (tmp_path / "p.yaml").write_text("rules: [dequantize: {match: '*', to: float32}]")
    merge(tmp_path, "--policy", tmp_path / "p.yaml", "--memory", "1MiB", ranks=3)
    merged = load_file(tmp_path / "out/model.safetensors")
    assert_one_rounding_apart(merged, expected)
    sw.load(model, tmp_path / "base", adapter=tmp_path / "lora", threads=2)
    assert_same_tensors(model.state_dict(), merged)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"init_lora_weights": "pissa"}, 'init_lora_weights="pissa"'),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
def test_other_kinds_are_refused_by_name(tmp_path, settings, cause):
    train(make_base(tmp_path / "base"), tmp_path / "lora", **settings)
    assert cause in refused(tmp_path)


def test_an_adapter_that_does_not_fit_or_is_damaged(tmp_path):
    train(make_base(tmp_path / "base"), tmp_path / "lora")
    file, settings = (
        tmp_path / f"lora/adapter_{end}" for end in ("model.safetensors", "config.json")
    )
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    first = next(iter(tensors))
    for changed, cause in [
        ({name.replace(".1.", ".7."): t for name, t in tensors.items()}, "no weight for"),
        ({name: t for name, t in tensors.items() if name != first}, "lacks the other half"),
        (tensors | {first: torch.zeros(4, 31)}, "Is this the adapter's base?"),
        (tensors | {first: torch.zeros(0)}, "has the rank 4"),
        ({}, "no LoRA tensors"),
    ]:
        save_file(changed, file)
        assert cause in refused(tmp_path)
    save_file(tensors, file)
    config = json.loads(settings.read_text())
    for more, cause in ({"peft_type": "IA3"}, "IA3"), ({"use_later": 1}, "use_later=1"):
        settings.write_text(json.dumps(config | more))
        assert cause in refused(tmp_path)
    settings.unlink()
    assert "is no PEFT adapter" in refused(tmp_path)
