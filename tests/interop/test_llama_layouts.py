"""The shipped policies. The middle of each trip is checked by a model that runs in that layout."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint
import transformers
from safetensors.torch import load_file
from torch.nn import functional

import shardwright as sw
from harness import assert_bit_equal, assert_same_tensors, refusal, run_on_gloo, shardwright

TOKENS = torch.arange(3, 13)[None]
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 8, "vocab_size": 50}


def published(model, folder):
    with torch.no_grad():
        for parameter in model.eval().parameters():
            parameter.normal_(std=0.3)
        torch.save((TOKENS, model(TOKENS).logits), folder.with_suffix(".logits.pt"))
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    config = transformers.LlamaConfig(**SIZES, num_key_value_heads=2, intermediate_size=48)
    return published(transformers.LlamaForCausalLM(config), tmp_path_factory.mktemp("llama"))


def test_through_megatrons_own_model_on_two_ranks_and_back(llama, tmp_path):
    settings = {"n_inner": 48, "n_positions": 16, "activation_function": "gelu"}
    config = transformers.GPT2Config(
        **SIZES | {"num_attention_heads": 4}, **settings, tie_word_embeddings=False
    )
    gpt2 = published(transformers.GPT2LMHeadModel(config), tmp_path / "gpt2")
    # This test puts more checkpoints into the folder, which the other tests convert as a whole.
    shutil.copy(llama.with_suffix(".logits.pt"), tmp_path / "llama.logits.pt")
    llama = shutil.copytree(llama, tmp_path / "llama")
    policies = {llama: "megatron-llama", gpt2: "megatron-gpt2"}
    for folder, policy in policies.items():
        backwards = "--policy", policy, "--reverse", "--set", "tp=2", "--shards", 2
        shardwright(
            "convert", folder, folder / "fused", "--to", "torch-sharded", *backwards, ranks=2
        )
    run_on_gloo(Path(__file__).with_name("megatron_ranks.py"), *policies, ranks=2, forked=True)

    for folder, policy in policies.items():
        original = load_file(folder / "model.safetensors")
        # Megatron's own files have its arguments, and so need no config.json.
        shardwright(
            "convert",
            folder / "legacy",
            tmp_path / "a.pt",
            "--select",
            "model",
            "--policy",
            policy,
            "--overwrite",
            ranks=3,
        )
        assert_same_tensors(torch.load(tmp_path / "a.pt"), original)
        assert "--set" in refusal("inspect", folder / "fused", "--policy", policy)
        (folder / "fused/config.json").write_bytes((folder / "config.json").read_bytes())
        assert_same_tensors(sw.read(folder / "fused", policy), original)


def metas_logits(weights, heads=8, kv_heads=2):
    """Rotary pairs are adjacent rows, taken as complex numbers."""

    def norm(x, name):
        return functional.rms_norm(x, x.shape[-1:], weights[name + "norm.weight"], 1e-6)

    def rotated(x):
        angles = torch.arange(len(x))[:, None, None] / 10000 ** torch.arange(0, 1, 2 / x.shape[-1])
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * torch.exp(1j * angles)).flatten(-2)

    x = weights["tok_embeddings.weight"][TOKENS[0]]
    for layer in ("layers.0.", "layers.1."):
        w = {
            name.split(".")[-2]: t.T
            for name, t in weights.items()
            if layer in name and t.dim() == 2
        }
        y = norm(x, layer + "attention_")
        q, k, v = (
            (y @ w[name]).unflatten(-1, (n, -1))
            for name, n in (("wq", heads), ("wk", kv_heads), ("wv", kv_heads))
        )
        by_head = (t.transpose(0, 1)[None] for t in (rotated(q), rotated(k), v))
        mixed = functional.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)
        x = x + mixed[0].transpose(0, 1).flatten(1) @ w["wo"]
        y = norm(x, layer + "ffn_")
        x = x + (functional.silu(y @ w["w1"]) * (y @ w["w3"])) @ w["w2"]
    return norm(x, "") @ weights["output.weight"].T


@pytest.mark.parametrize(("policy", "embedding_dim"), [("meta-llama", 0), ("meta-llama-2", 1)])
def test_through_metas_layout_and_back(llama, tmp_path, policy, embedding_dim):
    shardwright("convert", llama, tmp_path.with_suffix(".pt"), "--policy", policy, "--reverse")
    weights = torch.load(tmp_path.with_suffix(".pt"))
    expected = torch.load(llama.with_suffix(".logits.pt"))[1][0]
    torch.testing.assert_close(metas_logits(weights), expected, atol=1e-4, rtol=1e-4)

    def part(name, tensor, rank):
        dim = embedding_dim if "tok_" in name else int(".wo." in name or ".w2." in name)
        return tensor if tensor.dim() == 1 else tensor.chunk(2, dim)[rank].clone()

    ranks = [{name: part(name, t, rank) for name, t in weights.items()} for rank in range(2)]
    for rank, own in enumerate(ranks):
        torch.save(own | {"rope.freqs": torch.ones(2)}, tmp_path / f"consolidated.{rank:02}.pth")
    (tmp_path / "params.json").write_text(json.dumps({"dim": 32, "n_heads": 8, "n_kv_heads": 2}))
    shardwright("diff", tmp_path, llama, "--policy", policy, ranks=3)

    assert "`join` rule" in refusal("load", tmp_path)
    assert "wk.weight" in refusal("load", tmp_path, "--policy", policy, "--set", "n_kv_heads=4")
    other = {"meta-llama": "meta-llama-2", "meta-llama-2": "meta-llama"}[policy]
    assert "(expect)" in refusal("load", tmp_path, "--policy", other)
    torch.save(
        ranks[1] | {"rope.freqs": torch.ones(2), "norm.weight": torch.ones(32)},
        tmp_path / "consolidated.01.pth",
    )
    assert 'differ in "norm.weight"' in refusal("load", tmp_path, "--policy", policy, ranks=2)


def test_tensor_parallel_ranks_get_their_part_of_each_fused_tensor(llama, tmp_path):
    (tmp_path / "fuse.yaml").write_text("""
rules:
  - concat: {from: ["*.q_proj.*", "*.k_proj.*", "*.v_proj.*"], to: "*.qkv_proj.*"}
  - concat: {from: ["*.gate_proj.*", "*.up_proj.*"], to: "*.gate_up_proj.*"}
  - include: llama-tensor-parallel
""")
    how = "--policy", tmp_path / "fuse.yaml"
    shardwright("convert", llama, tmp_path / "dcp", "--to", "dcp", "--shards", 4, *how)
    stored = torch.distributed.checkpoint.FileSystemReader(tmp_path / "dcp").read_metadata()
    places = {
        (index.offset[0], place.relative_path)
        for index, place in stored.storage_data.items()
        if index.fqn == "model.layers.0.self_attn.qkv_proj.weight"
    }
    # Ranks 1 and 3 hold copies of their neighbours' key/value head, which are stored once.
    starts = {0: 0, 8: 1, 16: 2, 24: 3, 32: 0, 36: 2, 40: 0, 44: 2}
    assert places == {(row, f"__{rank}_0.distcp") for row, rank in starts.items()}
    for format in ("hdf5", "torch-sharded"):
        shardwright("convert", llama, tmp_path / format, "--to", format, "--shards", 4, *how)
        shardwright("diff", tmp_path / format, tmp_path / "dcp")
    shardwright("load", llama, *how, "--read", "shared", ranks=4)


def test_experts_are_stacked_as_transformers_holds_them(tmp_path):
    sizes = {"num_experts": 11, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**SIZES, **sizes))
    published(model, tmp_path)
    by_expert = load_file(tmp_path / "model.safetensors")
    assert "model.layers.0.mlp.experts.10.up_proj.weight" in by_expert
    assert_same_tensors(sw.read(tmp_path, "stack-experts"), model.state_dict())
    sw.save(model, tmp_path / "stacked")
    backwards = {"rules": [{"include": "stack-experts", "reverse": True}]}
    assert_same_tensors(sw.read(tmp_path / "stacked", backwards), by_expert)


def test_the_corpus_torch_dist_gives_a_tensor_for_each_layer(corpus):
    path = corpus / "NVIDIA+Megatron-LM/tp2_ckpt"
    stacked, layers = sw.read(path), sw.read(path, "megatron-layers")
    name = "mlp.linear_fc2.weight"
    for n in range(2):
        assert_bit_equal(layers[f"decoder.layers.{n}.{name}"], stacked[f"decoder.layers.{name}"][n])
    sizes = {"n_embd": 12, "n_head": 4, "n_layer": 2, "n_positions": 64, "vocab_size": 100}
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, tie_word_embeddings=False)
    )
    assert (
        sw.load(model, path, {"let": sizes, "rules": [{"include": "megatron-gpt2"}]}).tensors == 29
    )


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.float64])
def test_large_transposes_with_ragged_tiles(tmp_path, dtype):
    weight = (torch.rand(1031, 523) * 255).to(dtype)
    torch.save({"h.c_fc.weight": weight}, tmp_path / "a.pt")
    for wanted in (dtype, torch.float32):
        target = {"h.c_fc.weight": torch.zeros(523, 1031, dtype=wanted)}
        sw.load(target, tmp_path / "a.pt", {"rules": [{"transpose": "*"}]})
        assert_bit_equal(target["h.c_fc.weight"], weight.T.to(wanted))
