"""One rank of the sharded Transformers test. Usage: transformers_ranks.py FOLDER"""

import sys
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import shardwright as sw
from harness import assert_same_tensors
from shardwright._torch_internals import dtensor_module
from tiny_models import TOKENS, on_meta, outputs_of, tiny, weights_in

try:
    from torch.distributed.fsdp import fully_shard
except ImportError:
    from torch.distributed._composable.fsdp import fully_shard

FOLDER = Path(sys.argv[1])
dist.init_process_group("gloo")
RANK, SIZE = dist.get_rank(), dist.get_world_size()
MESH = init_device_mesh("cpu", (SIZE,))
# The oldest versions that are tested have neither FSDP2 on the CPU, nor ties that are declared.
IS_RECENT = torch.__version__ >= "2.6" and not transformers.__version__.startswith("4.")


def saved(model, name):
    # Transformers writes on rank 0 alone.
    model.save_pretrained(FOLDER / name, is_main_process=RANK == 0)
    dist.barrier()
    return FOLDER / name


def sharded(model, layers):
    for module in (*layers, model):
        fully_shard(module, mesh=MESH)
    return model


def check_fsdp(model_type, auto="AutoModelForCausalLM"):
    model = tiny(model_type, auto)
    theirs = saved(model, model_type)
    target = on_meta(model)
    sharded(target, [m for m in target.modules() if type(m).__name__.endswith("DecoderLayer")])
    report = sw.load(target, theirs, read="direct")
    if not report.missing:
        assert report.own.bytes_needed == sum(p.to_local().nbytes for p in target.parameters())
        assert sw.diff(target, theirs) == []
    whole = {
        k: v.full_tensor() if hasattr(v, "placements") else v
        for k, v in target.state_dict().items()
    }
    assert_same_tensors(whole, model.state_dict())
    sw.save(target, now := FOLDER / f"{model_type}-now", "hf")
    sw.async_save(
        target, later := FOLDER / f"{model_type}-later", "hf", max_shard_size=9999
    ).result()
    for ours in (now, later):
        assert_same_tensors(weights_in(ours), weights_in(theirs))
    assert torch.equal(outputs_of(target), outputs_of(model))


def check_fsdp1(model_type, auto, use_orig_params):
    """Its flat parameters hide the shapes and ties by which Transformers' conversions go."""
    model = tiny(model_type, auto)
    theirs, ours = FOLDER / model_type, FOLDER / f"{model_type}-flat"
    layers = {type(m) for m in model.modules() if type(m).__name__.endswith("DecoderLayer")}
    target = FullyShardedDataParallel(
        type(model)(model.config),
        auto_wrap_policy=ModuleWrapPolicy(layers),
        device_id=torch.device("cpu"),
        use_orig_params=use_orig_params,
    )
    sw.load(target, theirs)
    sw.save(target, ours, "hf")
    assert_same_tensors(weights_in(ours), weights_in(theirs))
    target.eval()
    with torch.no_grad():
        assert torch.equal(target(input_ids=TOKENS)[0], outputs_of(model))


def check_pipeline():
    """Each rank has its share of the layers, and the tied ends lie on different ranks."""
    model = tiny("mixtral")
    model.config.tie_word_embeddings = True
    theirs = saved(model := type(model)(model.config), "tied")
    stage = on_meta(model)
    for number in range(len(stage.model.layers)):
        if number % SIZE != RANK:
            stage.model.layers[number] = None
    if RANK != 0:
        stage.model.embed_tokens = None
    if RANK != SIZE - 1:
        stage.model.norm = stage.lm_head = None
    assert sw.load(stage, theirs).unexpected == []
    own = stage.state_dict()
    assert_same_tensors(own, {name: model.state_dict()[name] for name in own})
    sw.save(stage, FOLDER / "stages", "hf")
    expected = weights_in(theirs) | {"lm_head.weight": model.lm_head.weight.detach()}
    assert_same_tensors(weights_in(FOLDER / "stages"), expected)


def check_adapter():
    def adapted(seed):
        model = tiny("llama")
        torch.manual_seed(seed)
        config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    theirs = saved(model := adapted(1), "adapter")
    target = adapted(2)
    sharded(target, target.get_base_model().model.layers)
    sw.load(target, theirs)
    sw.save(target, FOLDER / "adapter-again", "hf")
    assert_same_tensors(weights_in(FOLDER / "adapter-again"), weights_in(theirs))
    assert torch.equal(outputs_of(target), outputs_of(model))

    base = saved(plain := tiny("llama"), "adapter-base")
    for rank in (0, SIZE - 1):
        with pytest.raises(sw.UsageError, match="rank 0 gives the adapter"):
            sw.load(plain, base, adapter=theirs if rank == RANK else None)
    with pytest.raises(sw.UsageError, match="adapter= is empty"):
        sw.load(plain, base, adapter="" if RANK == 1 else theirs)


def check_policies():
    """The first keeps every rank's boxes. The others need the exchange, or may."""
    tensors = dtensor_module()
    whole = {name: torch.arange(96.0).view(8, 12) + 100 * i for i, name in enumerate("abc")}
    placements = {"a": tensors.Shard(0), "b": tensors.Shard(1), "c": tensors.Replicate()}
    state = {k: tensors.distribute_tensor(v, MESH, [placements[k]]) for k, v in whole.items()}
    a, b, c = whole.values()
    cases = [
        (
            [{"concat": {"from": ["a", "b"], "to": "ab"}}, {"transpose": "ab"}],
            {"ab": torch.cat([a, b]).T, "c": c},
        ),
        (
            [{"cast": {"match": "a", "to": "float16"}}, {"pad": {"match": "b", "to": 9}}],
            {"a": a.half(), "b": torch.cat([b, torch.zeros(1, 12)]), "c": c},
        ),
        (
            [{"rotary": {"match": "*", "heads": 1, "to": "halves"}}],
            {k: v.view(4, 2, 12).transpose(0, 1).reshape(8, 12) for k, v in whole.items()},
        ),
        (
            [{"reshape": {"match": "*", "to": [16, 6]}}],
            {k: v.view(16, 6) for k, v in whole.items()},
        ),
    ]
    for number, (rules, expected) in enumerate(cases):
        for format in ("hdf5", "dcp", "torch", "torch-sharded", "safetensors"):
            now, later = (FOLDER / f"{number}-{format}-{when}" for when in ("now", "later"))
            how = {"policy": {"rules": rules}, "sync": False}
            sw.save(state, now, format, **how)
            pending = sw.async_save(state, later, format, **how)
            state["a"].to_local().neg_()
            pending.result()
            state["a"].to_local().neg_()
            for path in (now, later):
                assert_same_tensors(sw.read(path), expected)
    with pytest.raises(sw.UsageError, match="same policy on every rank"):
        sw.save(state, FOLDER / "never", policy={"rules": [{"drop": "ab"[RANK > 0]}]})
    with pytest.raises(sw.MismatchError, match="cannot be one tensor"):
        sw.save(state, FOLDER / "never", policy={"rules": [{"tie": {"from": "a", "to": "b"}}]})
    assert not (FOLDER / "never").exists()


check_policies()
if IS_RECENT:
    check_pipeline()
    check_fsdp("marian", "AutoModelForSeq2SeqLM")  # Its positions are sharded, and in no file.
    check_fsdp("mixtral")
    check_fsdp("qwen2_moe")
    check_fsdp("qwen3_vl_moe", "AutoModelForImageTextToText")
    check_fsdp1("mixtral", "AutoModelForCausalLM", use_orig_params=False)
    check_fsdp1("qwen3_vl_moe", "AutoModelForImageTextToText", use_orig_params=True)
    check_adapter()
dist.destroy_process_group()
