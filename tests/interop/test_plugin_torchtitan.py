"""shardwright.integrations.torchtitan, with torchtitan's own components under torchrun."""

import dataclasses
import os

import pytest
import safetensors.torch
import torch
from torchtitan.components import checkpointer

import bucket_servers
import shardwright as sw
from plugin_launcher import (
    assert_same_run,
    assert_went_on,
    launcher,
    on_demand,
    outcome,
    samples_by_step,
)
from shardwright.integrations.torchtitan import CheckpointManager

WHOLE = {"last_save_model_only": False}


@pytest.fixture(scope="module")
def launch():
    with launcher("plugin_titan_jobs") as started:
        yield started


@pytest.fixture(scope="module")
def unbroken(launch, tmp_path_factory):
    """A run with torchtitan's own manager, without dropout, and the samples of its steps."""
    folder = tmp_path_factory.mktemp("unbroken")
    launch("train", 2, folder, own=True)
    return folder, samples_by_step(folder)


def weights_of(folder):
    return {k: v for k, v in outcome(folder)["tensors"].items() if k.endswith(("weight", "bias"))}


def test_a_killed_run_goes_on_bit_equal(launch, tmp_path):
    whole, run = tmp_path / "whole", tmp_path / "broken"
    options = {"dropout": 0.3, "keep_latest_k": 2, "exempt": [4], "export_dtype": "bfloat16"}
    launch("train", 2, whole, own=True, **options)
    launch("train", 2, run, kill=[9, "run/step-8/.metadata"], ends="killed", **options)
    samples_by_step(run)
    launch("train", 2, run, **options)
    assert_went_on(run, samples_by_step(whole), after=8)
    assert_same_run(run, whole)
    assert outcome(whole)["ema"]
    torch.testing.assert_close(outcome(run)["ema"], outcome(whole)["ema"], rtol=0, atol=0)
    assert sorted(os.listdir(run / "run")) == sorted(os.listdir(whole / "run"))
    assert sorted(os.listdir(run / "run")) == ["step-16", "step-20", "step-4"]
    assert sw.diff(run / "run/step-20", whole / "run/step-20") == []
    launch("train", 1, run, ends="is an export of the model alone")


def test_a_run_in_a_bucket_goes_on_with_other_ranks(launch, unbroken, tmp_path):
    with bucket_servers.start(bucket_servers.KINDS[0]) as server:
        bucket = server.new_bucket()
        how = {"env": server.env, "folder": f"s3://{bucket}/run", "keep_latest_k": 2}
        launch("train", 2, tmp_path, steps=8, by_rank=False, **WHOLE, **how)
        samples_by_step(tmp_path)
        launch("train", 3, tmp_path, by_rank=False, **how)
        assert {key.split("/")[1] for key in server.keys(bucket)} == {"step-16", "step-20"}
    assert_went_on(tmp_path, unbroken[1], after=8)
    assert_same_run(tmp_path, unbroken[0], to_rounding=True)


def test_the_two_managers_go_on_from_each_others_steps(launch, unbroken, tmp_path):
    launch("train", 2, tmp_path, own=True, steps=6, **WHOLE)
    (tmp_path / "run/step-8").mkdir()
    (tmp_path / "run/step-8/__0_0.distcp").write_bytes(b"cut short")
    assert "step-8 is passed over" in launch("train", 2, tmp_path, steps=13, **WHOLE)
    launch("train", 2, tmp_path, own=True)
    assert_went_on(tmp_path, unbroken[1], after=0)
    assert_same_run(tmp_path, unbroken[0])


@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=on_demand)])
def test_the_data_starts_again_only_when_told_to(launch, unbroken, tmp_path, ranks):
    launch("train", 2, tmp_path, steps=4, **WHOLE)
    samples_by_step(tmp_path)
    launch("train", ranks, tmp_path, ends='state exclude_from_loading=["dataloader"]')
    launch("train", ranks, tmp_path, steps=5, exclude_from_loading=["dataloader"])
    assert samples_by_step(tmp_path) == {5: unbroken[1][1]}


def test_a_save_that_fails_ends_the_run_and_removes_nothing(launch, tmp_path):
    launch("train", 2, tmp_path, full=10, keep_latest_k=2, ends="File too large")
    whole = sorted(path.parent.name for path in tmp_path.glob("run/*/.metadata"))
    assert whole == ["step-4", "step-8"]


@on_demand
def test_an_export_for_the_hub_starts_another_run_but_not_its_own(launch, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    launch("train", 2, first, steps=3, last_save_in_hf=True)
    exported = safetensors.torch.load_file(first / "run/step-3/model.safetensors")
    expected = {f"model.{name}": value for name, value in weights_of(first).items()}
    torch.testing.assert_close(exported, expected, rtol=0, atol=0)
    launch("train", 2, first, ends="is an export")
    start = {"initial_load_path": str(first / "run/step-3"), "initial_load_in_hf": True}
    launch("train", 3, second, steps=0, **start)
    torch.testing.assert_close(weights_of(second), weights_of(first), rtol=0, atol=0)


@on_demand
def test_the_options_for_where_to_start(launch, unbroken, tmp_path):
    start = {"initial_load_path": str(unbroken[0] / "run/step-8"), "load_only": True}
    launch("train", 2, tmp_path, initial_load_model_only=False, **start)
    assert_went_on(tmp_path, unbroken[1], after=8)
    assert_same_run(tmp_path, unbroken[0])
    launch("train", 3, tmp_path, steps=0, **start)
    saved = sw.read(unbroken[0] / "run/step-8/.metadata")
    weights = weights_of(tmp_path)
    torch.testing.assert_close(weights, {name: saved[name] for name in weights}, rtol=0, atol=0)
    assert not (tmp_path / "run").exists()

    launch("train", 2, tmp_path, steps=5, enable_first_step_checkpoint=True, async_mode="disabled")
    assert sorted(os.listdir(tmp_path / "run")) == ["step-1", "step-4", "step-5"]
    samples_by_step(tmp_path)
    launch("train", 2, tmp_path, load_step=1, async_mode="async_with_pinned_mem")
    assert_went_on(tmp_path, unbroken[1], after=1)
    assert_same_run(tmp_path, unbroken[0])


def test_every_option_is_known_and_what_is_not_supported_is_refused():
    """A new option of torchtitan's would be inherited, and then have no effect."""
    assert {field.name for field in dataclasses.fields(checkpointer.CheckpointManager.Config)} == {
        *("folder", "interval", "async_mode", "enable_first_step_checkpoint", "load_only"),
        *("initial_load_path", "initial_load_model_only", "load_step", "exclude_from_loading"),
        *("initial_load_in_hf", "initial_load_in_hf_quantized", "keep_latest_k", "purge_exempt"),
        *("last_save_model_only", "last_save_in_hf", "export_dtype"),
    }
    parts = dict.fromkeys(("model_parts", "optimizers", "lr_schedulers", "ema", "sd_adapter"))
    quantized = {"initial_load_in_hf": True, "initial_load_in_hf_quantized": True}
    with pytest.raises(sw.UsageError, match="initial_load_in_hf_quantized is not supported"):
        CheckpointManager.Config(initial_load_path="/x", **quantized).build(
            extra_states={}, **parts
        )
    with pytest.raises(sw.UsageError, match="a local path or to an s3:// URL"):
        CheckpointManager.Config(folder="gs://bucket/run").build(extra_states={}, **parts)
