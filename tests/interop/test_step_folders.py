"""Runs that training frameworks have saved by their own code on 2 ranks, taken up on 3."""

import os
import shutil

import pytest
import safetensors.torch
import torch

import shardwright as sw
from harness import assert_same_tensors, refusal, shardwright, shardwright_json
from plugin_launcher import assert_same_run, launcher, on_demand, outcome, samples_by_step

SHARDED, WHOLE = {"fsdp": "SHARDED_STATE_DICT"}, {"fsdp": "FULL_STATE_DICT"}
# By name: the job that saves, its options, the run folder, the step in it, and the plain loop.
TRAINER = "run", "checkpoint-8", "llama", ["scheduler", "step", "rng"]
ACCELERATE = "run/checkpoints", "checkpoint_1", "llama", ["scheduler", "rng"]
LIGHTNING = "run", "step=8.ckpt", "lightning_module", ["scheduler", "step"]
CASES = {
    "trainer": ("by_trainer", {}, *TRAINER),
    "trainer-fsdp": ("by_trainer", SHARDED, *TRAINER),
    "trainer-fsdp-whole": ("by_trainer", WHOLE, *TRAINER),
    "trainer-lora": ("by_trainer", {"lora": True}, *TRAINER),
    "accelerate": ("by_accelerate", {}, *ACCELERATE),
    "accelerate-fsdp": ("by_accelerate", SHARDED, *ACCELERATE),
    "accelerate-fsdp-whole": ("by_accelerate", WHOLE, *ACCELERATE),
    "lightning": ("by_lightning", {"strategy": "ddp"}, *LIGHTNING),
    "lightning-sharded": ("by_lightning", {"strategy": "fsdp2"}, *LIGHTNING),
    "torchtitan": ("by_torchtitan", {}, "run", "step-8", "titan_model", ["scheduler", "step"]),
    "verl": ("by_verl", {}, "run", "global_step_8", "llama", ["scheduler", "rng"]),
    "olmo": ("by_olmo", {}, "run", "step8", "llama", ["step", "rng"]),
}
QUICK = "trainer trainer-lora accelerate-fsdp lightning-sharded torchtitan verl olmo".split()
ALL = [pytest.param(name, marks=[] if name in QUICK else [on_demand]) for name in CASES]


@pytest.fixture(scope="module")
def launch():
    with launcher("step_folder_jobs") as started:
        yield started


@pytest.fixture(scope="module")
def saved(launch, tmp_path_factory):
    """Gives the folder in which a case has run for 8 steps."""
    folders = {}

    def folder_of(name):
        if name not in folders:
            job, options, *_ = CASES[name]
            launch(job, 2, folder := tmp_path_factory.mktemp(name), steps=8, **options)
            folders[name] = folder
        return folders[name]

    return folder_of


def step_of(saved, name):
    return saved(name).joinpath(*CASES[name][2:4])


@pytest.mark.parametrize("name", ALL)
def test_one_call_resumes_on_other_ranks(launch, saved, tmp_path, name):
    job, options, run, _, loop, keys = CASES[name]
    launch(job, 2, whole := tmp_path / "whole", steps=12, **options)
    how = {"loop": loop, "samples": samples_by_step(whole), "keys": keys}
    how |= {"lora": True} if "lora" in options else {}
    run = shutil.copytree(saved(name) / run, tmp_path / "run")
    before = set(os.listdir(run))
    for way, path in ("load", step_of(saved, name)), ("resume", run):
        launch("go_on", 3, tmp_path / way, path=str(path), run=way == "resume", **how)
        assert_same_run(tmp_path / way / "loaded", saved(name))
        assert_same_run(tmp_path / way, whole, to_rounding=True)
    if "rng" in keys:
        assert outcome(tmp_path / "load/loaded")["draws"] == (
            outcome(tmp_path / "resume/loaded")["draws"]
        )
    assert set(os.listdir(run)) - before == {os.path.basename(newest_own_step(run))}


def test_torchtitans_own_classes_are_targets(launch, saved, tmp_path):
    launch("by_torchtitan", 2, whole := tmp_path / "whole", steps=12)
    for steps, expected in (8, saved("torchtitan")), (12, whole):
        launch("by_torchtitan", 3, tmp_path, steps=steps, load=str(step_of(saved, "torchtitan")))
        assert_same_run(tmp_path, expected, to_rounding=steps > 8)
    torch.testing.assert_close(outcome(tmp_path)["ema"], outcome(whole)["ema"])


def newest_own_step(run):
    (own,) = (path for path in run.iterdir() if (path / "index.h5").exists())
    assert sw.Checkpointer(run).steps() == [12]
    return own


@pytest.mark.parametrize("name", ALL)
def test_every_command_sees_the_whole_step(saved, tmp_path, name):
    step = step_of(saved, name)
    names = [tensor["name"] for tensor in shardwright_json("inspect", step)["tensors"]]
    assert any("exp_avg" in one for one in names)
    assert shardwright("verify", step).stderr == ""
    shardwright("convert", step, tmp_path / "native", ranks=2)
    assert sw.diff(step, tmp_path / "native") == []
    assert names == [one["name"] for one in shardwright_json("inspect", tmp_path / "native")["tensors"]]
    shardwright("plan", step, "--ranks", "3")
    assert shardwright_json("load", step, ranks=2)["tensors"] == len(names)

    shardwright("convert", step, tmp_path / "model.safetensors", "--select", "model")
    weights = safetensors.torch.load_file(tmp_path / "model.safetensors")
    if "lora" not in name:
        expected = outcome(saved(name))["tensors"]
        assert_same_tensors(weights, {key: expected[key] for key in weights})


@pytest.mark.parametrize("name", ALL)
def test_a_model_alone_loads_from_the_folder(saved, name):
    import step_folder_jobs

    _, options, _, _, loop, _ = CASES[name]
    expected = outcome(saved(name))["tensors"]
    for target_of in lambda model: model, lambda model: {"model": model}:
        model = getattr(step_folder_jobs, loop)(*["lora"] * ("lora" in options)).model
        sw.load(target_of(model), step_of(saved, name))
        assert_same_tensors(model.state_dict(), {key: expected[key] for key in model.state_dict()})


def test_a_damaged_part_stops_only_what_needs_it(saved, tmp_path):
    import step_folder_jobs

    step = shutil.copytree(step_of(saved, "trainer"), tmp_path / "checkpoint-8")
    os.truncate(step / "optimizer.pt", 1000)
    model = step_folder_jobs.llama().model
    sw.load(model, step)
    sw.load({"model": model}, step)
    with pytest.raises(sw.FormatError, match=r"optimizer\.pt"):
        sw.load({"model": model, "step": 0}, step)
    assert "optimizer.pt" in shardwright("verify", step, status=1).stdout
    os.remove(step / "optimizer.pt")
    with pytest.raises(sw.MismatchError, match="optimizer"):
        sw.load({"model": model, "optimizer": torch.optim.AdamW(model.parameters())}, step)
    os.remove(step / "rng_state_0.pth")
    assert "rank 0" in refusal("inspect", step)


def test_a_step_beside_other_checkpoints(saved, tmp_path):
    step = shutil.copytree(step_of(saved, "trainer"), tmp_path / "checkpoint-8")
    earlier = saved("trainer") / "run/checkpoint-4"
    differing = {one.name.split(".")[0] for one in sw.diff(step, earlier)}
    assert {"model", "optimizer", "scheduler", "step", "trainer_state"} <= differing
    # Against the weights alone, only the other parts differ.
    weights = step / "model.safetensors"
    assert "optimizer" in (parts := {one.name.split(".")[0] for one in sw.diff(step, weights)})
    assert parts <= {"optimizer", "scheduler", "rng", "step", "trainer_state"}
    assert sw.diff(step, weights, {"select": "model"}) == []
    assert sw.diff(step, step, {"select": "model"}) == []
    assert_same_tensors(sw.read(step, {"select": "."}), safetensors.torch.load_file(weights))
    torch.save({"w": torch.ones(2)}, step / "ema.pt")
    assert "ema.pt" in refusal("convert", step, tmp_path / "out")
