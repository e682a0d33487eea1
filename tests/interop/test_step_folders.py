"""Runs that training frameworks have saved by their own code on 2 ranks, taken up on 3."""

import os
import shutil

import pytest
import safetensors.torch
import torch
from torch.optim.lr_scheduler import LambdaLR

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
    "trainer-deepspeed": ("with_deepspeed", {"by": "trainer"}, *TRAINER),
    "accelerate-deepspeed": ("with_deepspeed", {"by": "accelerate"}, *ACCELERATE),
    "accelerate": ("by_accelerate", {}, *ACCELERATE),
    "accelerate-fsdp": ("by_accelerate", SHARDED, *ACCELERATE),
    "accelerate-fsdp-whole": ("by_accelerate", WHOLE, *ACCELERATE),
    "lightning": ("by_lightning", {"strategy": "ddp"}, *LIGHTNING),
    "lightning-sharded": ("by_lightning", {"strategy": "fsdp2"}, *LIGHTNING),
    "torchtitan": ("by_torchtitan", {}, "run", "step-8", "titan_model", ["scheduler", "step"]),
    "verl": ("by_verl", {}, "run", "global_step_8", "llama", ["scheduler", "rng"]),
    "olmo": ("by_olmo", {}, "run", "step8", "llama", ["step", "rng"]),
}
QUICK = "trainer", "accelerate-fsdp", "lightning-sharded", "torchtitan", "verl", "olmo"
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
        assert (
            outcome(tmp_path / "load/loaded")["draws"]
            == (outcome(tmp_path / "resume/loaded")["draws"])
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
    assert names == [
        one["name"] for one in shardwright_json("inspect", tmp_path / "native")["tensors"]
    ]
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


def trainers_state(*, groups=None, schedule=None, **options):
    import step_folder_jobs

    loop = step_folder_jobs.llama(**options)
    optimizer = torch.optim.AdamW(groups(loop.model) if groups else loop.model.parameters())
    scheduler = (schedule or loop.schedule)(optimizer)
    return {"model": loop.model, "optimizer": optimizer, "scheduler": scheduler}


def by_dimensions(*dimensions, order=1):
    return lambda model: [
        {"params": [p for p in model.parameters() if p.dim() == n][::order]} for n in dimensions
    ]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"groups": lambda model: [*model.parameters()][::-1]},
        {"groups": lambda model: model.named_parameters()},
        {"groups": by_dimensions(2, 1)},
        {"groups": by_dimensions(1, 2, order=-1)},
        {"schedule": lambda optimizer: LambdaLR(optimizer, lambda step: 1 - step / 20)},
    ],
    ids=["one", "backwards", "named", "trainers", "swapped", "plain-function"],
)
def test_trainers_positions_find_their_parameters_in_any_groups(saved, options):
    state = trainers_state(**options)
    sw.load(state, step_of(saved, "trainer"))
    model, optimizer, scheduler = state.values()
    expected = outcome(saved("trainer"))["tensors"]
    for name, parameter in model.named_parameters():
        assert torch.equal(optimizer.state[parameter]["exp_avg"], expected[f"{name}.exp_avg"])
    scheduler.step()
    for group in optimizer.param_groups:
        assert {p.dim() for p in group["params"]} == {2 if group["weight_decay"] else 1}
        assert group["lr"] == pytest.approx(0.01 * 11 / 20)


def test_trainers_groups_are_not_guessed(saved, tmp_path):
    step = step_of(saved, "trainer")
    # A scheduler that is not loaded would go on to set the rate of one group only.
    state = trainers_state()
    del state["scheduler"]
    with pytest.raises(sw.MismatchError, match=r'"model.embed_tokens.weight" and .* share a group'):
        sw.load(state, step)
    with pytest.raises(sw.MismatchError, match="share a group in the target"):
        sw.load(trainers_state(), step, {"keep": ["*.param_groups.*.lr"]})
    assert len(state["optimizer"].param_groups) == 1
    # This could be an optimizer that the user gave Trainer, or one to take Trainer's own state.
    with pytest.raises(sw.MismatchError, match="in another order than its model"):
        sw.load(trainers_state(groups=by_dimensions(2, 1, order=-1)), step)
    # What is known of the positions outlasts a conversion.
    shardwright("convert", step, tmp_path / "native")
    assert "now has the 2 parameter groups" in "".join(
        sw.load(trainers_state(), tmp_path / "native").warnings
    )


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
    assert "no optimizer" in shardwright("verify", step, status=1).stdout
    with pytest.raises(sw.MismatchError, match="optimizer"):
        sw.load({"model": model, "optimizer": torch.optim.AdamW(model.parameters())}, step)
    # Other weights in the folder do not pass for the model.
    os.rename(step / "model.safetensors", step / "ema.safetensors")
    with pytest.raises(sw.MismatchError, match="missing"):
        sw.load({"model": model, "step": 0}, step)
    os.remove(step / "ema.safetensors")
    assert "no model" in shardwright("verify", step, status=1).stdout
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


def test_a_run_folder_that_does_not_show_its_newest_step(saved, tmp_path):
    run = shutil.copytree(saved("trainer") / "run", tmp_path / "run")
    assert "such as" in refusal("inspect", run)
    shutil.copytree(run / "checkpoint-8", run / "best")
    assert (checkpoints := sw.Checkpointer(run)).resume({"step": 0}) == 8
    assert '"best" does not say' in "".join(checkpoints.report.warnings)
    os.rename(run / "checkpoint-4", run / "checkpoint-900")
    with pytest.raises(sw.FormatError, match="is of step 4"):
        sw.Checkpointer(run).resume({"step": 0})


def test_accelerates_saves_are_found_by_the_optimizers_steps(saved):
    checkpoints = sw.Checkpointer(saved("accelerate-fsdp") / "run/checkpoints")
    state = trainers_state()
    assert checkpoints.resume(state, step=4) == state["scheduler"].last_epoch == 4
    with pytest.raises(sw.UsageError, match="has no step 1"):
        checkpoints.resume(state, step=1)


def fit_lightning(folder, seed, steps, *callbacks):
    import lightning as L

    from plugin_lightning_jobs import Model, loader

    L.seed_everything(seed, verbose=False)
    saving = L.pytorch.callbacks.ModelCheckpoint(folder, save_last=True, every_n_train_steps=2)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(accelerator="cpu", max_steps=steps, callbacks=[saving, *callbacks], **quiet)
    trainer.fit(model := Model(), loader(12))
    return model


@pytest.mark.filterwarnings("ignore")
def test_lightnings_files_of_several_runs_and_averaged_weights(tmp_path, monkeypatch):
    from lightning.pytorch.callbacks import WeightAveraging

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RANK", "0")
    target = fit_lightning("run", 0, 4)
    second = fit_lightning("run", 1, 4)
    assert sw.Checkpointer("run", group="alone").resume({"model": target}) == 4
    assert_same_tensors(target.state_dict(), second.state_dict())
    fit_lightning("run", 2, 2)
    with pytest.raises(sw.FormatError, match=r"last-v2\.ckpt: is of a later run"):
        sw.Checkpointer("run", group="alone").resume({"model": target})
    os.truncate("run/last-v2.ckpt", 100)
    with pytest.raises(sw.FormatError, match=r"last-v2\.ckpt: is damaged"):
        sw.Checkpointer("run", group="alone").resume({"model": target})

    fit_lightning("averaged", 0, 4, WeightAveraging())
    stored = torch.load("averaged/last.ckpt")
    assert not torch.equal(
        *(stored[k]["net.1.bias"] for k in ("state_dict", "current_model_state"))
    )
    sw.load(target, "averaged/last.ckpt", group="alone")
    assert_same_tensors(target.state_dict(), stored["state_dict"])
    # Several optimizers go by Lightning's own name, in a list.
    for key, wrap in ("optimizer", lambda one: one), ("optimizer_states", lambda one: [one]):
        optimizer = torch.optim.AdamW(target.parameters())
        sw.load({"model": target, key: wrap(optimizer)}, "averaged/last.ckpt", group="alone")
        assert_same_tensors(target.state_dict(), stored["current_model_state"])
        assert_same_tensors(
            optimizer.state[target.net[1].bias], stored["optimizer_states"][0]["state"][1]
        )


def train_here(folder, model, **named):
    import transformers

    from plugin_trainer_jobs import arguments, samples

    args = arguments(output_dir=str(folder), max_steps=2, save_steps=2)
    transformers.Trainer(model, args, train_dataset=samples(), **named).train()
    return folder / "checkpoint-2"


def test_an_optimizer_that_trainer_was_given_goes_by_position(tmp_path):
    def state():
        made = trainers_state(groups=by_dimensions(2, 1, order=-1))
        made["optimizer"].param_groups[1]["weight_decay"] = 0.0
        return made

    model, optimizer, scheduler = state().values()
    step = train_here(tmp_path, model, optimizers=(optimizer, scheduler))
    sw.load(target := state(), step)
    for own, loaded in zip(model.parameters(), target["model"].parameters(), strict=True):
        assert_same_tensors(target["optimizer"].state[loaded], optimizer.state[own])
    with pytest.raises(sw.MismatchError, match="only be matched by position"):
        sw.load(trainers_state(), step)


@pytest.mark.parametrize("names", [("default",), ("sft",), ("default", "dpo")])
def test_each_adapter_of_a_step_goes_to_the_one_of_its_name(tmp_path, names):
    import peft

    from plugin_trainer_jobs import new_model

    def adapted(seed):
        model = new_model()
        torch.manual_seed(seed)
        config = {"r": 2, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
        model = peft.get_peft_model(model, peft.LoraConfig(**config), names[0])
        for name in names[1:]:
            model.add_adapter(name, peft.LoraConfig(**config))
        model.set_adapter(names[-1])
        return model

    step = train_here(tmp_path, model := adapted(1))
    optimizer = torch.optim.AdamW((target := adapted(2)).parameters())
    sw.load({"model": target, "optimizer": optimizer}, step)
    assert_same_tensors(target.state_dict(), model.state_dict())
    assert set(optimizer.state) == {p for p in target.parameters() if p.requires_grad}
    shardwright("convert", step, tmp_path / "native")
    if len(names) > 1:
        with pytest.raises(sw.MismatchError, match="'dpo' is in a folder of its own"):
            sw.load(target, step)


def test_a_loader_that_lacks_its_position_says_so(tmp_path):
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = StatefulDataLoader(range(12), batch_size=2)
    sw.save({"data": loader.state_dict() | {"_sampler_iter_state": None}}, tmp_path / "a")
    assert sw.load({"data": loader}, tmp_path / "a").missing == ["data._sampler_iter_state"]
