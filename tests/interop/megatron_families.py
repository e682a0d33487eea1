"""Megatron Core's own GPTModel on 2 CPU ranks. Usage: megatron_families.py FOLDER...

In each folder, the model is built from `arguments.json`, and Megatron's loader fills it from
`written`. Its outputs must be those in `expected.pt`. Then Megatron saves it again, as rank files
and with each kind of optimizer state. All that is done with tensor parallelism, into `tensor`, and
for a model with experts also with expert parallelism, into `expert`.
"""

import argparse
import dataclasses
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.nn import functional

from megatron_on_cpu import CpuAsGpu

# isort: split
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    FullyShardedDataParallel,
)
from megatron.core.distributed.fsdp.src.megatron_fsdp import uneven_dtensor
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer import fsdp_dtensor_checkpoint as fsdp_names
from megatron.core.transformer.module import Float16Module

TRACKER = "latest_checkpointed_iteration.txt"


class PlainAttention(torch.nn.Module):
    """For latent attention, Megatron has only Transformer Engine's softmax(Q K) V, on a GPU."""

    def __init__(self, softmax_scale, **_):
        super().__init__()
        self.scale = softmax_scale

    def forward(self, query, key, value, *_, **__):
        by_head = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        mixed = functional.scaled_dot_product_attention(*by_head, is_causal=True, scale=self.scale)
        return mixed.permute(2, 0, 1, 3).flatten(2)


def build(args):
    """As Megatron-LM's pretrain_gpt.py does with --transformer-impl local."""
    kind = MLATransformerConfig if args.multi_latent_attention else TransformerConfig
    known = {field.name for field in dataclasses.fields(kind)}
    config = kind(
        **{name: value for name, value in vars(args).items() if name in known},
        num_moe_experts=args.num_experts,
        gated_linear_unit=True,
        activation_func=functional.silu,
        use_cpu_initialization=True,
        transformer_impl="local",
    )
    layers = gpt_layer_specs.get_gpt_decoder_block_spec(config, False, normalization="RMSNorm")
    # Without Apex, the block's own last norm would be a LayerNorm.
    layers.layer_norm = layers.layer_specs[0].submodules.input_layernorm
    for layer in layers.layer_specs if args.multi_latent_attention else ():
        layer.submodules.self_attention.submodules.core_attention = PlainAttention
    mtp = (
        gpt_layer_specs.get_gpt_mtp_block_spec(config, layers, False)
        if config.mtp_num_layers
        else None
    )
    return GPTModel(
        config,
        layers,
        args.padded_vocab_size,
        args.max_position_embeddings,
        parallel_output=False,
        position_embedding_type="rope",
        rotary_base=args.rotary_base,
        rope_scaling=args.use_rope_scaling,
        rope_scaling_factor=args.rope_scaling_factor,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        mtp_block_spec=mtp,
    ).eval()


def load(model, run):
    step = str(run / (run / TRACKER).read_text())
    assert dist_checkpointing.check_is_distributed_checkpoint(step)
    with torch.no_grad():
        for tensor in model.state_dict(keep_vars=True).values():
            if tensor is not None:
                tensor.fill_(torch.nan)
    metadata = dist_checkpointing.load_content_metadata(step)
    wanted = {"model": model.sharded_state_dict(metadata=metadata)}
    state = dist_checkpointing.load(wanted, step)
    assert (state["checkpoint_version"], state["iteration"]) == (3.0, 0)
    model.load_state_dict(state["model"], strict=True)


def compare_outputs(model, expected):
    tokens = expected["tokens"]
    count = tokens.shape[1]
    mask = torch.ones(1, 1, count, count).triu(1).bool()
    found = {"tokens": tokens}
    if model.config.mtp_num_layers:
        # The last token has none after it.
        model.mtp.layers[0].final_layernorm.register_forward_hook(
            lambda _, __, output: found.update(predicted=output[:-1].transpose(0, 1))
        )
    # A model that predicts more tokens must have labels, and returns only its loss.
    model.compute_language_model_loss = lambda labels, _: torch.zeros(labels.shape)
    size = expected["logits"].shape[-1]
    model.output_layer.register_forward_hook(
        lambda _, __, output: found.update(logits=output[0][..., :size].transpose(0, 1))
    )
    with torch.no_grad():
        model(tokens, torch.arange(count)[None], mask, labels=tokens)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def step_in(run):
    (run / "iter_0000005").mkdir(parents=True, exist_ok=True)
    if dist.get_rank() == 0:
        (run / TRACKER).write_text("5")
    dist.barrier()
    return run / "iter_0000005"


def save_rank_files(model, common, run):
    name = f"mp_rank_{parallel_state.get_tensor_model_parallel_rank():02}"
    if parallel_state.get_expert_model_parallel_world_size() > 1:
        name += f"_{parallel_state.get_expert_model_parallel_rank():03}"
    (own := step_in(run) / name).mkdir()
    torch.save(common | {"model": model.state_dict()}, own / "model_optim_rng.pt")


def stepped_optimizer(wrapped):
    """After one step that leaves the weights as they are, with `exp_avg` twice the weights."""
    settings = OptimizerConfig(lr=0.0, adam_beta1=0.5, use_distributed_optimizer=True)
    optimizer = get_megatron_optimizer(settings, [wrapped])
    for one in getattr(optimizer, "chained_optimizers", [optimizer]):
        for shard in one.get_parameters():
            shard.grad = 4 * shard.detach()
        one.optimizer.step()
    return optimizer


def save_torch_dist(model, optimizer, common, run, kind, avoids_prefix=True):
    metadata = {"distrib_optim_sharding_type": kind, "chained_optim_avoid_prefix": avoids_prefix}
    state = common | {"model": model.sharded_state_dict(metadata=dict(metadata))}
    state["optimizer"] = optimizer.sharded_state_dict(state, metadata=dict(metadata))
    dist_checkpointing.save(state, str(step_in(run)), content_metadata=metadata)


def save_fsdp_dtensor(model, common, run):
    """In the steps of Megatron-LM's save_checkpoint()."""
    settings = DistributedDataParallelConfig(
        use_distributed_optimizer=True,
        use_megatron_fsdp=True,
        data_parallel_sharding_strategy="optim_grads_params",
    )
    # The names need this wrapper. The weights stay float32, so that they can be compared.
    inner = Float16Module(dataclasses.replace(model.config, bf16=True), torch.nn.Identity())
    inner.module = model
    wrapped = FullyShardedDataParallel(model.config, settings, inner, device=torch.device("cpu"))
    optimizer = stepped_optimizer(wrapped)
    common["args"].ckpt_format = "fsdp_dtensor"
    weights = wrapped.module.state_dict_for_save_checkpoint()
    moments = optimizer.sharded_state_dict(metadata={"distrib_optim_sharding_type": "fsdp_dtensor"})
    fsdp_names.handle_fp8_extra_state_case(weights)
    weights, moments = fsdp_names.handle_swiglu_in_state_dict(wrapped.module, weights, moments)
    weights = fsdp_names.handle_experts_in_state_dict(weights, model.config.num_moe_experts)
    state = common | {"model": weights, "optimizer": moments}
    uneven_dtensor.preprocess_state_dict_for_uneven_dtensor(state)
    dcp.save(state, checkpoint_id=step_in(run))


def check(args, folder, out):
    model = build(args)
    load(model, folder / "written")
    compare_outputs(model, torch.load(folder / "expected.pt"))
    common = {"args": args, "checkpoint_version": 3.0, "iteration": 5}
    save_rank_files(model, common, out / "ranks")
    settings = DistributedDataParallelConfig(use_distributed_optimizer=True)
    optimizer = stepped_optimizer(DistributedDataParallel(model.config, settings, model))
    save_torch_dist(model, optimizer, common, out / "reshardable", "fully_reshardable")
    if args.expert_model_parallel_size > 1:
        save_torch_dist(model, optimizer, common, out / "chained", "fully_reshardable", False)
        save_torch_dist(model, optimizer, common, out / "buckets", "dp_reshardable")
        load(model := build(args), folder / "written")
        save_fsdp_dtensor(model, common, out / "fsdp")


dist.init_process_group("gloo")
for split in ("tensor", "expert"):
    sizes = {f"{one}_model_parallel_size": 2 if one == split else 1 for one in ("tensor", "expert")}
    parallel_state.initialize_model_parallel(**sizes)
    for folder in map(Path, sys.argv[1:]):
        args = argparse.Namespace(**json.loads((folder / "arguments.json").read_text()), **sizes)
        if split == "tensor" or args.num_experts:
            with CpuAsGpu():
                check(args, folder, folder / split)
    parallel_state.destroy_model_parallel()
