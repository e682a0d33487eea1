"""shardwright.integrations.transformers, with the real Trainer under torchrun."""

import contextlib
import json
import os

import peft
import pytest
import torch
import transformers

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
from plugin_trainer_jobs import arguments, new_model, samples
from shardwright.integrations import _folders
from shardwright.integrations.transformers import Seq2SeqTrainer, Trainer

FSDP = {"fsdp": "SHARDED_STATE_DICT"}
BEST = {
    "eval_strategy": "steps",
    "eval_steps": 4,
    "metric_for_best_model": "score",
    "greater_is_better": False,
    "load_best_model_at_end": True,
    "restore_callback_states_from_checkpoint": True,
    "max_steps": 40,
}


@pytest.fixture(scope="module")
def launch():
    with launcher("plugin_trainer_jobs") as started:
        yield started


@pytest.fixture(scope="module")
def unbroken(launch, tmp_path_factory):
    """A run of Transformers' own Trainer, without dropout, and the samples of its steps."""
    folder = tmp_path_factory.mktemp("unbroken")
    launch("train", 2, folder, own=True)
    return folder, samples_by_step(folder)


def steps_in(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.glob("run/checkpoint-*"))


def killed_after(step):
    return {"kill": [step + 1, f"run/checkpoint-{step}/index.h5"], "ends": "killed"}


def case(name, *values, slow=True, **options):
    return pytest.param(*values, options, id=name, marks=[on_demand] if slow else [])


@pytest.mark.parametrize(
    ("ranks", "saved_at", "options"),
    [
        case("ddp", 2, 8, slow=False),
        case("fsdp2-lora", 2, 8, lora=True, slow=False, **FSDP),
        case("plain", 1, 8),
        case("fsdp2", 2, 8, **FSDP),
        case("lora", 2, 8, lora=True),
        case("epoch-end", 2, 12, max_steps=-1, num_train_epochs=3, save_strategy="epoch"),
        case("accumulation", 2, 8, gradient_accumulation_steps=3, step_size=30),
        case("by-length", 1, 8, train_sampling_strategy="group_by_length"),
        case("stream", 2, 8, stream=True),
        case("stream-end", 2, 12, stream=True),
    ],
)
def test_a_killed_run_goes_on_bit_equal(launch, tmp_path, ranks, saved_at, options):
    options = options | {"dropout": 0.3, "save_total_limit": 1}
    whole, run = tmp_path / "whole", tmp_path / "broken"
    launch("train", ranks, whole, own=True, **options)
    launch("train", ranks, run, **options, **killed_after(saved_at))
    samples_by_step(run)
    launch("train", ranks, run, resume=True, **options)
    assert_went_on(run, samples_by_step(whole), after=saved_at)
    assert_same_run(run, whole)
    for counter in ("step", "epoch", "logs"):
        assert outcome(run)[counter] == outcome(whole)[counter]
    assert steps_in(run) == [outcome(whole)["step"]]
    if options.get("lora"):
        saved = sw.read(run / "run/checkpoint-20")["model"]
        assert saved and all(".default." in name for name in saved)


@pytest.mark.parametrize(
    ("first", "second"),
    [({}, FSDP), pytest.param(FSDP, {}, marks=on_demand)],
    ids=["ddp-fsdp2", "fsdp2-ddp"],
)
def test_a_run_in_a_bucket_goes_on_with_other_ranks(launch, unbroken, tmp_path, first, second):
    with bucket_servers.start(bucket_servers.KINDS[0]) as server:
        bucket = server.new_bucket()
        url = f"s3://{bucket}/run"
        how = {"env": server.env, "output_dir": url, "save_total_limit": 2}
        kill = [9, f"{url}/checkpoint-8/index.h5"]
        launch("train", 2, tmp_path, kill=kill, ends="killed", **first, **how)
        samples_by_step(tmp_path)
        launch("train", 1, tmp_path, resume="as in the examples", ends="train(False)", **how)
        launch("train", 3, tmp_path, export=True, **second, **how)
        server.download(bucket, "run", tmp_path / "run")
    assert_went_on(tmp_path, unbroken[1], after=8)
    assert_same_run(tmp_path, unbroken[0], to_rounding=True)
    assert steps_in(tmp_path) == [16, 20]
    assert not list(tmp_path.glob("s3*"))
    weights = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run").state_dict()
    expected = {name: outcome(tmp_path)["tensors"][name] for name in weights}
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    assert {"more", "train_loss"} < set(json.loads((tmp_path / "run/all_results.json").read_text()))
    assert json.loads((tmp_path / "run/trainer_state.json").read_text())["global_step"] == 20


@on_demand
def test_the_position_is_kept_in_steps_of_another_size(launch, unbroken, tmp_path):
    launch("train", 2, tmp_path, **killed_after(8))  # 24 samples into the second epoch.
    samples_by_step(tmp_path)
    launch("train", 3, tmp_path, step_size=18, ends="the epoch had taken 24 samples")
    launch("train", 3, tmp_path, step_size=24, max_steps=-1, ends="or state max_steps")
    launch("train", 2, tmp_path, data_seed=7, ends="what has changed (seed)")
    assert samples_by_step(tmp_path) == {}
    old = unbroken[1]
    launch("train", 3, tmp_path, step_size=24, max_steps=9)
    assert samples_by_step(tmp_path) == {9: sorted(old[9] + old[10])}
    launch("train", 1, tmp_path, step_size=6, max_steps=15)
    new = samples_by_step(tmp_path)
    assert [sorted(new[n] + new[n + 1]) for n in (10, 12, 14)] == [old[11], old[12], old[13]]
    approximate = {"plugin": {"resume_data": "approximate"}, "step_size": 8, "max_steps": 17}
    assert "is approximate" in launch("train", 1, tmp_path, **approximate)
    new = samples_by_step(tmp_path)
    assert set(old[14]) < set(new[16] + new[17])


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        case("ddp", 3, slow=False),
        case("fsdp2", 3, **FSDP),
        case("fsdp2-whole", 3, fsdp="FULL_STATE_DICT"),
        case("lora", 2, lora=True, dropout=0.3),
    ],
)
def test_it_goes_on_from_the_checkpoints_of_transformers_own(launch, tmp_path, ranks, options):
    whole, run = tmp_path / "whole", tmp_path / "switched"
    launch("train", 2, whole, own=True, **options)
    run.mkdir()
    (whole / "run").rename(run / "run")
    # As if it had been killed while it wrote step 12.
    for step in (16, 20):
        (run / f"run/checkpoint-{step}").rename(run / f"later-{step}")
    (run / "run/checkpoint-12/trainer_state.json").unlink()
    printed = launch(
        "train", ranks, run, resume="as in the examples", save_total_limit=4, **options
    )
    assert "checkpoint-12 is passed over" in printed
    assert_went_on(run, samples_by_step(whole), after=8)
    assert_same_run(run, whole, to_rounding=ranks != 2)
    names = sorted(name.partition(".aside")[0] for name in os.listdir(run / "run"))
    assert names == [f"checkpoint-{step}" for step in (12, 12, 16, 20, 8)]


@pytest.mark.parametrize(
    ("limit", "left", "options"),
    [
        case("two", 2, [8, 20], slow=False),
        case("one", 1, [8]),
        case("fsdp2", 3, [8, 16, 20], **FSDP),
    ],
)
def test_the_best_model_stays_and_is_loaded_at_the_end(launch, tmp_path, limit, left, options):
    """Step 8 is the best, and patience runs out at 20 only if the callback's count is restored."""
    options = options | BEST | {"save_total_limit": limit}
    launch("train", 2, tmp_path, **options, **killed_after(12))
    launch("train", 2, tmp_path, **options)
    assert steps_in(tmp_path) == left
    found = outcome(tmp_path)
    assert (found["best"], found["step"]) == ("run/checkpoint-8", 20)
    best = sw.read(tmp_path / "run/checkpoint-8")["model"]
    torch.testing.assert_close(found["tensors"], dict(best), rtol=0, atol=0)


def test_a_save_that_fails_ends_the_run_and_removes_nothing(launch, tmp_path):
    launch("train", 2, tmp_path, full=6, save_total_limit=1, ends="File too large")
    assert [path.parent.name for path in tmp_path.glob("run/*/index.h5")] == ["checkpoint-4"]
    assert sw.read(tmp_path / "run/checkpoint-4")["step"] == 4


@on_demand
def test_a_sharded_model_with_adapters_exports_those(launch, tmp_path):
    launch("train", 2, tmp_path, lora=True, export=True, max_steps=2, **FSDP)
    weights = peft.PeftModel.from_pretrained(new_model(), tmp_path / "run").state_dict()
    expected = {name: outcome(tmp_path)["tensors"][name] for name in weights}
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def test_the_scaler_is_kept_and_a_save_does_not_wait(tmp_path):
    class Watch(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            pending.extend(trainer._saves.pending)
            # Callbacks put files of their own into the step's folder.
            torch.save({"x": torch.ones(1)}, f"{tmp_path}/checkpoint-{state.global_step}/mine.pt")

    pending = []
    for steps, scale in ((2, 4.0), (3, 1024.0)):
        args = arguments(output_dir=str(tmp_path), max_steps=steps)
        trainer = Trainer(new_model(), args, train_dataset=samples(), callbacks=[Watch()])
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        trainer.train(trainer.last_checkpoint())
    assert trainer.accelerator.scaler.get_scale() == 4.0
    assert pending == [f"{tmp_path}/checkpoint-2", f"{tmp_path}/checkpoint-3"]


def test_a_checkpoint_without_an_optimizer_is_no_silent_fresh_start(tmp_path):
    def trainer(**options):
        args = arguments(output_dir=str(tmp_path), **options)
        return Trainer(new_model(), args, train_dataset=samples())

    trainer(max_steps=1, save_only_model=True).train()
    with pytest.raises(sw.MismatchError, match="optimizer"):
        trainer(max_steps=2).train(True)
    assert trainer(max_steps=2, save_only_model=True).train(True).global_step == 2


@pytest.mark.parametrize(
    ("name", "value"),
    [("deepspeed", "zero.json"), ("save_on_each_node", True), ("push_to_hub", True)],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, name, value):
    setattr(args := arguments(output_dir=str(tmp_path)), name, value)
    with pytest.raises(sw.UsageError, match=f"(?i)does not support {name}"):
        Seq2SeqTrainer(new_model(), args)


def trainer_in(folder, model=None, kind=Trainer, **options):
    args = arguments(output_dir=str(folder), **options)
    return kind(model or new_model(), args, train_dataset=samples())


def test_embeddings_that_were_resized_for_an_adapter_are_saved(tmp_path):
    def adapted(seed):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        torch.manual_seed(seed)
        model.resize_token_embeddings(80, mean_resizing=False)
        return peft.get_peft_model(model, peft.LoraConfig(r=2))

    new_model().save_pretrained(tmp_path / "base")
    trainer_in(tmp_path / "run", first := adapted(1), max_steps=2).train()
    trainer_in(tmp_path / "run", second := adapted(2), max_steps=2).train(True)
    sw.load({"model": (third := adapted(3))}, tmp_path / "run/checkpoint-2")
    for model in second, third:
        torch.testing.assert_close(model.state_dict(), first.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("place", ["disk", pytest.param("bucket", marks=on_demand)])
def test_a_restart_does_not_jump_to_the_run_that_was_replaced(tmp_path, monkeypatch, place):
    with contextlib.ExitStack() as stack:
        folder = tmp_path
        if place == "bucket":
            server = stack.enter_context(bucket_servers.start(bucket_servers.KINDS[0]))
            for name, value in server.env.items():
                monkeypatch.setenv(name, value)
            folder = f"s3://{server.new_bucket()}/run"
        trainer_in(folder, max_steps=4, save_steps=2).train()
        (second := trainer_in(folder, max_steps=1)).train(False)
        assert second.last_checkpoint() == f"{folder}/checkpoint-1"
        aside = [name for name in _folders.names_in(str(folder)) if ".aside-" in name]
        assert [sw.read(f"{folder}/{name}")["step"] for name in aside] == [2, 4]


def test_a_subclass_is_called_or_refused(tmp_path):
    class Library(transformers.Trainer):
        def _save_checkpoint(self, model, trial):
            (tmp_path / "card.md").touch()
            super()._save_checkpoint(model, trial)

    class Exporting(transformers.Trainer):
        def _save(self, *arguments, **named):
            pass

    trainer_in(tmp_path, kind=type("Mine", (Library, Trainer), {}), max_steps=1).train()
    assert (tmp_path / "card.md").exists() and (tmp_path / "checkpoint-1/index.h5").exists()
    with pytest.raises(sw.UsageError, match=r"class Mine\(Library, Trainer\)"):
        trainer_in(tmp_path, kind=type("Mine", (Trainer, Library), {}))
    with pytest.raises(sw.UsageError, match="Exporting overrides _save,"):
        trainer_in(tmp_path, kind=type("Mine", (Exporting, Trainer), {}))
