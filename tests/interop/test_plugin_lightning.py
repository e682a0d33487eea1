"""shardwright.integrations.lightning, with the real Lightning under torchrun."""

import argparse
import os

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO
from lightning.pytorch.strategies import FSDPStrategy
from lightning.pytorch.tuner import Tuner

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
from plugin_lightning_jobs import Model, loader
from shardwright.integrations.lightning import Trainer

DROPOUT = {"model": {"dropout": 0.3}}
BY_EPOCH = {"every_n_train_steps": None}
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


@pytest.fixture(scope="module")
def launch():
    with launcher("plugin_lightning_jobs") as started:
        yield started


@pytest.fixture(scope="module")
def unbroken(launch, tmp_path_factory):
    """A run of Lightning's own Trainer, without dropout, and the samples of its steps."""
    folder = tmp_path_factory.mktemp("unbroken")
    launch("fit", 2, folder, own=True)
    return folder, samples_by_step(folder)


def case(name, ranks, saved_at, *, slow=True, **options):
    return pytest.param(ranks, saved_at, options, id=name, marks=[on_demand] if slow else [])


@pytest.mark.parametrize(
    ("ranks", "saved_at", "options"),
    [
        case("one-device", 1, 8, strategy="auto", slow=False),
        case("ddp", 2, 8, slow=False),
        case("fsdp2", 2, 8, strategy="fsdp2", slow=False),
        case("first-epoch", 1, 4, strategy="auto"),
        case("last-batch", 1, 12, strategy="auto"),
        case("epoch-end", 1, 12, strategy="auto", saving=BY_EPOCH, max_steps=-1, max_epochs=4),
        case("plateau", 2, 12, saving=BY_EPOCH, model={"dropout": 0.3, "plateau": True}),
        case("validation-due", 1, 8, strategy="auto", val_check_interval=2),
        case("in-validation", 2, 9, saving=BY_EPOCH, val_check_interval=3),
        case("accumulation", 2, 8, accumulate_grad_batches=2),
        case("own-generator", 1, 8, strategy="auto", data={"kind": "generator"}),
        case("stateful", 2, 8, data={"kind": "stateful"}),
        case("stateful-last-batch", 1, 12, strategy="auto", data={"kind": "stateful"}),
        case("stream", 1, 8, strategy="auto", data={"kind": "stream"}),
        case("stateful-stream", 1, 8, strategy="auto", data={"kind": "stateful stream"}),
        case("stateful-stream-end", 1, 12, strategy="auto", data={"kind": "stateful stream"}),
        case("workers", 1, 8, strategy="auto", data={"num_workers": 1, "persistent_workers": True}),
        case("zero", 2, 8, model={"dropout": 0.3, "zero": True}),
        case("link", 2, 8, saving={"save_last": "link"}),
        case("tensor-parallel", 4, 8, strategy="tensor"),
    ],
)
def test_a_killed_run_goes_on_bit_equal(launch, tmp_path, ranks, saved_at, options):
    options = DROPOUT | options
    options["saving"] = options.get("saving", {}) | {"filename": "{step}", "save_top_k": -1}
    whole, run = tmp_path / "whole", tmp_path / "broken"
    launch("fit", ranks, whole, own=options.get("strategy") == "auto", **options)
    saved = f"run/step={saved_at}.ckpt"
    launch("fit", ranks, run, kill=[saved_at + 1, saved], ends="killed", **options)
    samples_by_step(run)
    launch("fit", ranks, run, resume=saved, **options)
    assert_went_on(run, samples_by_step(whole), after=saved_at)
    assert_same_run(run, whole)
    for counter in ("batches", "epoch"):
        assert outcome(run)[counter] == outcome(whole)[counter]


@on_demand
@pytest.mark.parametrize("kind", ["plain", "stateful", "stateful stream"])
def test_a_run_that_was_saved_after_its_last_step_is_extended(launch, tmp_path, kind):
    how = DROPOUT | {"strategy": "auto", "data": {"kind": kind}}
    whole, run = tmp_path / "whole", tmp_path / "extended"
    launch("fit", 1, whole, own=True, **how)
    for step, resume in (3, None), (11, "end.ckpt"), (12, "end.ckpt"), (20, "end.ckpt"):
        launch("fit", 1, run, max_steps=step, resume=resume, then_save="end.ckpt", **how)
    assert_went_on(run, samples_by_step(whole), after=0)
    assert_same_run(run, whole)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("fsdp2", "fsdp2"),
        pytest.param("ddp", "fsdp2", marks=on_demand),
        pytest.param("fsdp2", "ddp", marks=on_demand),
    ],
)
def test_a_run_in_a_bucket_goes_on_with_other_ranks(launch, unbroken, tmp_path, first, second):
    with bucket_servers.start(bucket_servers.KINDS[0]) as server:
        bucket = server.new_bucket()
        how = {"env": server.env, "saving": {"dirpath": f"s3://{bucket}/run"}}
        launch("fit", 2, tmp_path, strategy=first, max_steps=8, **how)
        samples_by_step(tmp_path)
        launch("fit", 3, tmp_path, strategy=second, **how)
        assert server.keys(bucket) == ["run/epoch=3-step=20.ckpt", "run/last.ckpt"]
        server.download(bucket, "run/last.ckpt", tmp_path / "last.ckpt")
    assert_went_on(tmp_path, unbroken[1], after=8)
    assert_same_run(tmp_path, unbroken[0], to_rounding=True)
    assert not list(tmp_path.glob("s3*"))
    weights = Model.load_from_checkpoint(tmp_path / "last.ckpt").state_dict()
    expected = {name: outcome(tmp_path)["tensors"][name] for name in weights}
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


@on_demand
def test_the_position_is_kept_in_batches_of_another_size(launch, unbroken, tmp_path):
    launch("fit", 2, tmp_path, max_steps=8)  # 24 samples into the second epoch.
    samples_by_step(tmp_path)
    launch("fit", 3, tmp_path, step_size=18, ends="the epoch had taken 24 samples")
    launch("fit", 1, tmp_path, strategy="auto", ends="and the samples' order with them")
    assert samples_by_step(tmp_path) == {}
    launch("fit", 3, tmp_path, step_size=24, max_steps=10)
    old = unbroken[1]
    assert samples_by_step(tmp_path) == {9: sorted(old[9] + old[10]), 10: sorted(old[11] + old[12])}


@pytest.mark.parametrize("strategy", ["fsdp2", pytest.param("ddp", marks=on_demand)])
def test_it_goes_on_from_lightnings_own_checkpoints(launch, unbroken, tmp_path, strategy):
    launch("fit", 2, tmp_path, strategy=strategy, own=True, max_steps=12)
    samples_by_step(tmp_path)
    launch("fit", 3, tmp_path, strategy=strategy)
    assert_went_on(tmp_path, unbroken[1], after=12)
    assert_same_run(tmp_path, unbroken[0], to_rounding=True)
    assert sorted(os.listdir(tmp_path / "run")) == ["epoch=3-step=20.ckpt", "last.ckpt"]
    assert sw.read(tmp_path / "run/last.ckpt")["global_step"] == 20


@on_demand
def test_lightnings_own_checkpoint_from_mid_epoch_needs_a_word(launch, unbroken, tmp_path):
    launch("fit", 2, tmp_path, strategy="fsdp2", own=True, max_steps=8)
    samples_by_step(tmp_path)
    launch("fit", 2, tmp_path, ends='resume_data="approximate"')
    launch("fit", 2, tmp_path, resume_data="approximate")
    assert_went_on(tmp_path, unbroken[1], after=8)
    assert_same_run(tmp_path, unbroken[0], to_rounding=True)


@on_demand
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_the_best_checkpoints_stay_and_load(launch, tmp_path, strategy):
    saving = BY_EPOCH | {"monitor": "score", "save_top_k": 2, "filename": "best"}
    launch("fit", 2, tmp_path, strategy=strategy, saving=saving, max_steps=30, then_test=True)
    files = {path.name: torch.load(path) for path in (tmp_path / "run").iterdir()}
    steps = {name: file["global_step"] for name, file in files.items()}
    assert steps.keys() == {"best.ckpt", "best-v1.ckpt", "last.ckpt"}
    assert (steps["best.ckpt"], steps["best-v1.ckpt"]) == (6, 12)
    best = files[os.path.basename(outcome(tmp_path)["best"])]
    assert best["global_step"] == 12
    torch.testing.assert_close(outcome(tmp_path)["tensors"], best["state_dict"], rtol=0, atol=0)


@pytest.mark.parametrize("save_last", ["link", pytest.param(True, marks=on_demand)])
def test_a_save_that_fails_ends_the_run_and_removes_nothing(launch, tmp_path, save_last):
    launch("fit", 2, tmp_path, saving={"save_last": save_last}, full=6, ends="File too large")
    names = [name for name in os.listdir(tmp_path / "run") if name[0] != "."]
    assert sorted(names) == ["epoch=0-step=4.ckpt", "last.ckpt"]
    assert torch.load(tmp_path / "run/last.ckpt")["global_step"] == 4


@pytest.fixture
def fit_here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RANK", "0")

    def fit(model=None, *, callbacks=(), resume=None, save_last=True, max_epochs=1, **options):
        callbacks = [ModelCheckpoint("run", save_last=save_last), *callbacks]
        trainer = Trainer(
            accelerator="cpu", max_epochs=max_epochs, callbacks=callbacks, **QUIET | options
        )
        trainer.fit(model or Model(), loader(12), ckpt_path=resume)
        return trainer

    return fit


def test_training_goes_on_while_both_files_are_written(fit_here):
    class Watch(L.Callback):
        def on_train_epoch_start(self, trainer, _):
            self.pending = sorted(map(os.path.basename, trainer._saves.pending))

        def on_train_end(self, trainer, _):
            self.step = torch.load(trainer.checkpoint_callback.best_model_path)["global_step"]

    trainer = fit_here(callbacks=[watch := Watch()], max_epochs=2)
    assert (watch.pending, watch.step) == (["epoch=0-step=6.ckpt", "last.ckpt"], 12)
    trainer.save_checkpoint("by-hand.ckpt", weights_only=True)
    assert "optimizer_states" not in torch.load("by-hand.ckpt")


def test_the_best_checkpoint_is_there_also_if_only_the_last_was_committed(fit_here):
    os.remove(best := fit_here().checkpoint_callback.best_model_path)
    assert fit_here(resume="last").checkpoint_callback.best_model_path == best
    assert torch.load(best)["global_step"] == 6


def test_last_never_starts_over_beside_checkpoints(fit_here):
    fit_here(save_last=False, resume="last")
    with pytest.raises(sw.UsageError, match=r"there is .*epoch=0-step=6\.ckpt"):
        fit_here(save_last=False, resume="last")


def test_an_object_in_a_callbacks_state_is_built_only_if_allowed(fit_here):
    class Keeper(L.Callback):
        def state_dict(self):
            return {"options": argparse.Namespace(size=3)}

        def load_state_dict(self, state):
            self.size = state["options"].size

    fit_here(callbacks=[Keeper()])
    with pytest.raises(sw.UsageError, match=r"allow=\['argparse.Namespace'\]"):
        fit_here(callbacks=[Keeper()], resume="last")
    again = fit_here(callbacks=[keeper := Keeper()], resume="last", allow=[argparse.Namespace])
    assert (keeper.size, again.global_step, again.current_epoch) == (3, 6, 1)


def test_the_tuner_leaves_the_run_at_its_start(fit_here):
    model = Model()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    trainer = Trainer(accelerator="cpu", max_epochs=1, **QUIET)
    Tuner(trainer).lr_find(model, loader(12), num_training=4, update_attr=False)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    samples_by_step(".")
    trainer.fit(model, loader(12))
    assert sorted(n for taken in samples_by_step(".").values() for n in taken) == list(range(72))


def test_what_is_not_supported_is_refused_by_name(fit_here):
    class OnCpu(FSDPStrategy):
        pass

    with pytest.raises(sw.UsageError, match="does not support OnCpu"):
        fit_here(strategy=OnCpu())
    with pytest.raises(sw.UsageError, match="AsyncCheckpointIO would never be called"):
        fit_here(plugins=[AsyncCheckpointIO()])
    model = Model()
    model.hparams["backbone"] = torch.nn.Linear(1, 1)
    with pytest.raises(sw.UsageError, match=r"hyper_parameters\.backbone is a Linear"):
        fit_here(model)


def test_a_logger_is_told_of_a_file_that_is_there(fit_here):
    class Uploading(L.pytorch.loggers.CSVLogger):
        def after_save_checkpoint(self, callback):
            found.append(os.path.exists(callback.best_model_path))

    found = []
    fit_here(logger=Uploading("logs"), max_epochs=2)
    assert found == [True] * 4


def test_a_kill_before_the_first_last_file_does_not_stop_the_run(fit_here):
    fit_here()
    os.remove("run/last.ckpt")
    samples_by_step(".")
    fit_here(resume="last", max_epochs=2)
    assert min(samples_by_step(".")) == 7


class Thawing(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[1])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.make_trainable(module.net[1])


@pytest.mark.parametrize(
    ("saved_at", "make"),
    [
        (1, lambda: callbacks.GradientAccumulationScheduler({0: 3})),
        (8, Thawing),
        (12, lambda: callbacks.EarlyStopping("score", mode="max", patience=2)),
        (12, lambda: ModelCheckpoint(monitor="score", filename="{step}")),
    ],
    ids=["accumulation", "finetuning", "early-stopping", "best"],
)
def test_lightnings_callbacks_go_on_as_if_unbroken(fit_here, saved_at, make):
    def fit(kind, folder, resume=None):
        L.seed_everything(0, verbose=False)
        each = ModelCheckpoint(f"{folder}/each", "{step}", save_top_k=-1, every_n_train_steps=1)
        how = {"callbacks": [each, own := make()], "default_root_dir": folder, "max_epochs": 4}
        (trainer := kind(accelerator="cpu", **QUIET, **how)).fit(
            model := Model(), loader(12), loader(72), ckpt_path=resume
        )
        best = os.path.basename(getattr(own, "best_model_path", ""))
        return model.state_dict(), trainer.global_step, best

    weights, *expected = fit(L.Trainer, "whole")
    fit(Trainer, "first")
    found_weights, *found = fit(Trainer, "second", f"first/each/step={saved_at}.ckpt")
    assert found == expected
    torch.testing.assert_close(found_weights, weights, rtol=0, atol=0)
