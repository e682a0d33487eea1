"""DeepSpeed's own checkpoints, and Megatron's layouts as its source describes them."""

import argparse
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardwright as sw
from harness import (
    assert_bit_equal,
    assert_same_tensors,
    load_slices,
    refusal,
    run_on_gloo,
    slice_of,
)

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def zero(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    with mock.patch.dict(os.environ, DS_ACCELERATOR="cpu"):
        run_on_gloo(HERE / "write_deepspeed.py", folder, ranks=3, forked=True)
    return folder


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_zero_gives_what_deepspeeds_own_script_does(zero, stage, precision):
    expected = torch.load(zero / f"{stage}-{precision}.pt")["weights"]
    model = sw.read(zero / f"{stage}-{precision}")["model"]
    assert model["head.weight"] is model["embed.weight"]
    # The script widens buffers, and leaves out stage 1's frozen weights.
    assert len(model) == 8
    assert_same_tensors({name: model[name].to(t.dtype) for name, t in expected.items()}, expected)
    columns = load_slices(zero / f"{stage}-{precision}", ranks=2, by="columns")[1]
    assert_bit_equal(
        columns.tensors["model.embed.weight"], slice_of(expected["embed.weight"], "columns", 2, 1)
    )


def test_zero_resumes_under_fsdp_with_its_moments(zero):
    assert run_on_gloo(HERE / "resume_deepspeed.py", zero, ranks=2).stdout.count("resumed") == 12


@pytest.mark.parametrize("stage", [2, 3])
def test_zero_with_a_lost_file_or_a_real_mismatch_is_refused(zero, tmp_path, stage):
    folder = shutil.copytree(zero / f"{stage}-fp32/global_step2", tmp_path / "a")
    first = min(folder.glob("*model_states.pt"))
    original = first.read_bytes()
    for size, cause in (
        (1, "holds more than"),
        (99, "needs more elements" if stage == 2 else "holds more than"),
    ):
        state = sw.read(first)
        state["param_shapes"][0]["inner.weight"] = torch.Size([size])
        sw.save(state, first, overwrite=True)
        assert cause in refusal("inspect", folder)
    first.write_bytes(original)
    max(folder.glob("*optim_states.pt")).unlink()
    assert "the file of rank 2 is missing" in refusal("inspect", folder)


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        ("mp_rank_01_model_states.pt", "tensor parallelism"),
        ("layer_01-model_00-model_states.pt", "pipeline parallelism"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "expert parallelism"),
        ("zero", "the universal format"),
    ],
)
def test_other_deepspeed_variants_are_refused_by_name(tmp_path, name, variant):
    for file in ("mp_rank_00_model_states.pt", name):
        (tmp_path / file).touch()
    assert variant in refusal("inspect", tmp_path)


def write_stages(folder, layers_by_stage, **more):
    """Two tensor-parallel ranks. Each element of layer n's weight on rank r is 10 n + r."""
    for rank in range(2):
        for stage, chunks in enumerate(layers_by_stage):
            saved = {"checkpoint_version": 3.0, "iteration": 9, "args": argparse.Namespace(**more)}
            weights, biases = [], []
            for number, layers in enumerate(chunks):
                own = saved[f"model{number}"] = {}
                for local, n in enumerate(layers):
                    weights.append(
                        own.setdefault(
                            f"decoder.layers.{local}.fc.weight", torch.full([2, 3], 10.0 * n + rank)
                        )
                    )
                    biases.append(
                        own.setdefault(f"decoder.layers.{local}.fc.bias", torch.full([2], 1.0 * n))
                    )
            groups = [{"params": weights, "wd_mult": 1.0}, {"params": biases, "wd_mult": 0.0}]
            adam = torch.optim.Adam(groups, lr=0, betas=(0.5, 0.5))
            for parameter in weights + biases:
                parameter.grad = 4 * parameter
            adam.step()
            saved["optimizer"] = {"optimizer": adam.state_dict()}
            (folder / f"mp_rank_{rank:02}_{stage:03}").mkdir()
            torch.save(saved, folder / f"mp_rank_{rank:02}_{stage:03}/model_optim_rng.pt")


JOIN = {
    "rules": [{"join": [{"match": "*.weight", "dim": 1}, {"match": "*.bias", "replicate": True}]}]
}


def test_uneven_virtual_stages_are_numbered_through_and_moments_follow(tmp_path):
    write_stages(tmp_path, [[[0], [3, 4]], [[1, 2], [5]]])
    state = sw.read(tmp_path, JOIN)
    assert (state["iteration"], len(state["model"])) == (9, 12)
    for n in range(6):
        name, expected = (
            f"decoder.layers.{n}.fc.weight",
            torch.tensor([[0.0] * 3 + [1] * 3] * 2) + 10 * n,
        )
        assert_bit_equal(state["model"][name], expected)
        assert_bit_equal(state["optimizer"]["state"][name]["exp_avg"], 2 * expected)
        assert name in state["optimizer"]["param_groups"][0]["params"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"expert_model_parallel_size": 2}, "rank 0 has 0 experts"),
        ({"pipeline_model_parallel_size": 4}, "there are folders for 2"),
    ],
)
def test_other_megatron_variants_are_refused_by_name(tmp_path, arguments, cause):
    write_stages(tmp_path, [[[0]], [[1]]], **arguments)
    assert cause in refusal("inspect", tmp_path)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torch_dist_moments_are_named_and_unstacked(tmp_path):
    weight, bias = torch.rand(2, 4, 6), torch.rand(2, 4)
    model = {"decoder.layers.fc.weight": weight, "decoder.layers.fc.bias": bias}
    moments = {f"optimizer.state.exp_avg.{name}": -tensor for name, tensor in model.items()}
    # As Core 0.12 has it: a grid of 2 x 1 x 2 shards, each flattened.
    flattened = "optimizer.state.exp_avg.decoder.layers.fc.weight"
    moments[flattened] = torch.stack([half.flatten(1) for half in (-weight).chunk(2, 2)], 1)[
        :, None
    ]

    class Planner(dcp.DefaultSavePlanner):
        def create_global_plan(self, plans):
            plans, metadata = super().create_global_plan(plans)
            metadata.mcore_data = {flattened: {"nd_reformulated_orig_global_shape": (2, 4, 6)}}
            return plans, metadata

    dcp.save(model | moments, checkpoint_id=tmp_path, planner=Planner(flatten_state_dict=False))
    groups = [{"wd_mult": 0.0, "step": 3}, {"wd_mult": 1.0, "step": 3}]
    torch.save({"optimizer": {"optimizer": {"param_groups": groups}}}, tmp_path / "common.pt")
    state = sw.read(tmp_path, "megatron-layers")
    assert_bit_equal(state["model"]["decoder.layers.1.fc.weight"], weight[1])
    held = state["optimizer"]["state"]["decoder.layers.1.fc.weight"]
    assert_bit_equal(held["exp_avg"], -weight[1])
    assert held["step"] == 3
    assert state["optimizer"]["param_groups"][0]["params"] == [
        f"decoder.layers.{n}.fc.bias" for n in (0, 1)
    ]


@pytest.mark.parametrize("ranks", [2, 4])
def test_zero_padding_that_spans_ranks(tmp_path, ranks):
    weights = {"a": torch.arange(7.0), "b": torch.ones(1)}
    shapes = [{name: tensor.shape} for name, tensor in weights.items()]
    torch.save({"module": weights, "param_shapes": shapes}, tmp_path / "mp_rank_00_model_states.pt")
    for rank in range(ranks):
        parts, state = [], {}
        for group, tensor in enumerate(weights.values()):
            each = 2 * -(-len(tensor) // (2 * ranks))
            parts.append(tensor[rank * each : (rank + 1) * each].clone())
            state[group] = {"exp_avg": torch.cat([-parts[-1], torch.zeros(each - len(parts[-1]))])}
        inner = {"state": state, "param_groups": [{"params": [0]}, {"params": [1]}]}
        saved = {"zero_stage": 2, "partition_count": [ranks] * 2, "base_optimizer_state": inner}
        saved["single_partition_of_fp32_groups"] = parts
        path = tmp_path / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        torch.save({"optimizer_state_dict": saved}, path)
    found = sw.read(tmp_path)
    assert_same_tensors(found["model"], weights)
    assert_bit_equal(found["optimizer"]["state"]["a"]["exp_avg"], -weights["a"])


def test_a_fused_bias_is_joined_as_its_weight_is(tmp_path):
    for rank in range(2):
        bias = torch.tensor([rank, 10 + rank])
        torch.save(
            {"fc.bias": bias, "fc.weight": bias[:, None]}, tmp_path / f"consolidated.0{rank}.pth"
        )
    found = sw.read(tmp_path, {"rules": [{"join": {"match": "fc.*", "dim": 0, "parts": [1, 1]}}]})
    assert found["fc.bias"].tolist() == found["fc.weight"][:, 0].tolist() == [0, 1, 10, 11]
