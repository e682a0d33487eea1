"""An hf folder loads as the model that was written, whatever lay in it or came with the assets."""

import json
import os
import shutil

import peft
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

import shardwright as sw
from harness import assert_same_tensors, refusal, shardwright
from test_exports import llama, pretrained

SMALL = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2}


@pytest.fixture
def base(tmp_path):
    llama().half().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_a_merged_model_is_not_written_beside_its_adapter(tmp_path, base):
    adapted = peft.get_peft_model(pretrained(base), peft.LoraConfig(target_modules=["v_proj"]))
    adapted.save_pretrained(out := tmp_path / "out")
    before = contents(out)
    with pytest.raises(sw.UsageError, match=r"adapter_config\.json"):
        sw.save(adapted.merge_and_unload(), out, "hf", overwrite=True)
    assert contents(out) == before


@pytest.mark.parametrize("name", ["adapter_model", "diffusion_pytorch_model", "open_clip_model"])
def test_a_conversion_in_place_does_not_leave_the_old_weights_to_their_owner(tmp_path, name):
    save_file({"w": torch.ones(2)}, tmp_path / f"{name}.safetensors")
    how = ("--to", "hf", "--dtype", "float16", "--overwrite")
    assert name in refusal("convert", tmp_path, tmp_path, *how)
    assert os.listdir(tmp_path) == [f"{name}.safetensors"]


@pytest.mark.parametrize("size", ["1GB", "1KB"])
def test_another_models_variant_is_not_left_beside_the_new_weights(base, size):
    llama().save_pretrained(base, variant="fp16", max_shard_size=size)
    before = contents(base)
    with pytest.raises(sw.UsageError, match="fp16"):
        sw.save(llama(), base, "hf", overwrite=True)
    assert contents(base) == before


@pytest.mark.parametrize("has_head", [True, False])
@pytest.mark.parametrize("prefix", ["net", "learner.policy"])
def test_names_that_the_assets_prove_wrong_are_refused(tmp_path, prefix, has_head):
    model, base, out = llama(), tmp_path / "base", tmp_path / "out"
    (model if has_head else model.model).save_pretrained(base)
    torch.save(model.state_dict(prefix=f"{prefix}."), tmp_path / "a.pt")
    command = ("convert", tmp_path / "a.pt", out, "--to", "hf", "--assets", base)
    assert f"`strip_prefix: {prefix}`" in refusal(*command)
    (policy := tmp_path / "p.yaml").write_text(f"rules: [strip_prefix: {prefix}]")
    shardwright(*command, "--policy", policy)
    assert_same_tensors(dict(pretrained(out).state_dict()), dict(model.state_dict()))


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta", "deberta-v2", "mpnet", "vit", "qwen2"])
def test_only_the_base_models_own_prefix_is_written_beside_headless_assets(tmp_path, kind):
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **SMALL))
    model.save_pretrained(base := tmp_path / "base")
    weights = sw.read(base)
    for prefix in {"model", "transformer", "encoder", "backbone", model.base_model_prefix}:
        state = {f"{prefix}.{name}": tensor for name, tensor in weights.items()}
        if prefix != model.base_model_prefix:
            with pytest.raises(sw.UsageError, match=f"strip_prefix: {prefix}"):
                sw.save(state, tmp_path / prefix, "hf", assets=base)
            continue
        sw.save(state, tmp_path / prefix, "hf", assets=base)
        loaded = transformers.AutoModel.from_pretrained(tmp_path / prefix)
        assert_same_tensors(dict(loaded.state_dict()), dict(model.state_dict()))


def test_a_prefix_is_found_before_names_that_are_others_on_disk(tmp_path):
    config = transformers.ViTConfig(**SMALL | {"num_hidden_layers": 4})
    (model := transformers.ViTForImageClassification(config)).save_pretrained(tmp_path / "base")
    with pytest.raises(sw.UsageError, match="strip_prefix: net`"):
        sw.save(model.state_dict(prefix="net."), tmp_path / "out", "hf", assets=tmp_path / "base")
    sw.save(model.state_dict(), tmp_path / "out", "hf", assets=tmp_path / "base")
    loaded = type(model).from_pretrained(tmp_path / "out")
    assert_same_tensors(dict(loaded.state_dict()), dict(model.state_dict()))


def test_names_of_another_scheme_are_refused(tmp_path, base):
    shardwright("convert", base, meta := tmp_path / "a.pth", "--policy", "meta-llama", "--reverse")
    command = ("convert", meta, tmp_path / "out", "--to", "hf", "--assets", base)
    assert "would not find them" in refusal(*command)
    assert not (tmp_path / "out").exists()
    shardwright(*command, "--whole-snapshot")


def test_an_averaged_model_is_selected(tmp_path, base):
    averaged = torch.optim.swa_utils.AveragedModel(llama())
    torch.save(averaged.state_dict(), tmp_path / "a.pt")
    (base / "model.safetensors").unlink()
    command = ("convert", tmp_path / "a.pt", tmp_path / "out", "--to", "hf", "--assets", base)
    assert "--select module" in refusal(*command)
    shardwright(*command, "--select", "module")
    loaded = pretrained(tmp_path / "out")
    assert_same_tensors(dict(loaded.state_dict()), dict(averaged.module.state_dict()))


def test_other_heads_and_other_names_are_written(tmp_path, base):
    model = llama()
    model.model.save_pretrained(headless := tmp_path / "headless")
    # Transformers has other names for these on disk than in memory.
    experts = transformers.MixtralForCausalLM(transformers.MixtralConfig(**SMALL))
    experts.save_pretrained(tmp_path / "experts")
    cases = [
        (model.model.state_dict(), base),
        (model.state_dict(), headless),
        (transformers.LlamaForSequenceClassification(model.config).state_dict(), base),
        ({"score.weight": torch.ones(2, 2)}, base),
        (experts.state_dict(), tmp_path / "experts"),
    ]
    for i, (state, assets) in enumerate(cases):
        sw.save(state, tmp_path / str(i), "hf", assets=assets)
        assert list(sw.read(tmp_path / str(i))) == list(state)


def test_the_configuration_states_the_dtype_of_the_weights(tmp_path, base):
    def stated(state):
        sw.save(state, tmp_path / "out", "hf", assets=base, overwrite=True)
        return json.loads((tmp_path / "out/config.json").read_text())["dtype"]

    state = dict(llama().state_dict())
    state["lm_head.weight"][0, 0] = 1e5
    assert stated(state) == "float32"
    assert pretrained(tmp_path / "out").lm_head.weight[0, 0] == 1e5
    assert stated({k: v if "norm" in k else v.bfloat16() for k, v in state.items()}) == "bfloat16"
    assert stated({k: v.char() if "proj" in k else v for k, v in state.items()}) == "float16"

    (policy := tmp_path / "p.yaml").write_text('rules: [cast: {match: "*", to: bfloat16}]')
    shardwright("convert", base, tmp_path / "cast", "--to", "hf", "--policy", policy)
    assert pretrained(tmp_path / "cast").dtype == torch.bfloat16

    save_file(state, base / "model.safetensors")
    shardwright("convert", base, tmp_path / "again", "--to", "hf")
    assert (tmp_path / "again/config.json").read_bytes() == (base / "config.json").read_bytes()


def test_every_file_of_a_tokenizer_or_quantiser_comes_along(tmp_path, base):
    names = ["normalizer.json", "prophetnet.tokenizer", "entity_vocab.json", "target_vocab.json"]
    names += ["qwen.tiktoken", "dict.txt", "quantize_config.json", "hf_quant_config.json"]
    for name in names:
        (base / name).write_text("{}")
    shardwright("convert", base, tmp_path / "out", "--to", "hf")
    assert contents(tmp_path / "out").keys() == contents(base).keys()


def test_named_chat_templates_are_copied_and_replaced(tmp_path, base):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    out = tmp_path / "out"
    for text in ("first", "first", "second"):
        tokenizer.chat_template = {"default": "plain", "tool_use": text}
        tokenizer.save_pretrained(base)
        shardwright("convert", base, out, "--to", "hf", "--overwrite")
        loaded = transformers.AutoTokenizer.from_pretrained(out)
        assert loaded.chat_template == tokenizer.chat_template
        assert sorted(os.listdir(out)) == sorted(os.listdir(base))

    (base / "additional_chat_templates/tool_use.jinja").write_text("third")
    for name, said in (("notes.txt", "additional_chat_templates"), ("rag.jinja", "rag.jinja")):
        (out / "additional_chat_templates" / name).write_text("precious")
        before = contents(out)
        assert said in refusal("convert", base, out, "--to", "hf", "--overwrite")
        assert contents(out) == before


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("tokenizer.json", None, "link"),
        ("config.json", '{"a": "}", "b":', "truncated"),
        ("tokenizer_config.json", "", "empty"),
        ("tokenizer.model", "version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
)
def test_a_damaged_asset_is_refused(tmp_path, base, name, text, cause):
    if text is None:
        (base / name).symlink_to("gone")
    else:
        (base / name).write_text(text)
    with pytest.raises(sw.Error, match=f"{name}: .*{cause}"):
        sw.save(llama().state_dict(), tmp_path / "out", "hf", assets=base)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["x.pth.tar", "x.gguf", "x.pkl", "x.ONNX"])
def test_a_name_that_promises_another_format_needs_a_format(tmp_path, name):
    path, state = tmp_path / name, {"w": torch.ones(2)}
    with pytest.raises(sw.UsageError, match='format="torch"'):
        sw.save(state, path)
    assert os.listdir(tmp_path) == []
    sw.save(state, path, "hdf5")
    sw.save({"w": torch.zeros(2)}, path, overwrite=True)
    assert sw.read(path)["w"].tolist() == [0, 0]
    shutil.move(path, source := tmp_path / "source")
    assert "--to torch" in refusal("convert", source, path)
    shardwright("convert", source, path, "--to", "torch")
    assert torch.load(path)["w"].tolist() == [0, 0]
