"""What the ranks of test_step_folders.py run: each framework's own loop, and then a plain one."""

import importlib.abc
import importlib.machinery
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import accelerate
import torch
import torch.distributed as dist
import transformers
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.fsdp import fully_shard

import plugin_lightning_jobs as lightning_jobs
import plugin_titan_jobs as titan_jobs
import plugin_trainer_jobs as trainer_jobs
import shardwright as sw
from plugin_launcher import keep_outcome, note_samples

STEPS = 12


def by_trainer(steps, **options):
    trainer_jobs.train(own=True, stop=steps, weight_decay=0.1, **options)


def by_lightning(steps, **options):
    lightning_jobs.fit(own=True, max_steps=steps, saving={"filename": "{step}"}, **options)


def by_torchtitan(steps, load=None):
    titan_jobs.train(own=True, steps=steps, last_save_model_only=False, by_rank=False, load=load)


def by_accelerate(steps, fsdp=None):
    plugin = None
    if fsdp:
        trainer_jobs.allow_fsdp_on_the_cpu()
        plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=fsdp)
    accelerator = accelerate.Accelerator(
        cpu=True,
        fsdp_plugin=plugin,
        project_config=numbered_saves(),
        step_scheduler_with_optimizer=False,
    )
    loop = llama()
    model, optimizer, scheduler = accelerator.prepare(
        loop.model, *loop.optimizer_and_scheduler(loop.model)
    )
    assert bool(fsdp) == any(hasattr(p, "placements") for p in model.parameters())
    loop.train(model, optimizer, scheduler, steps, lambda _: accelerator.save_state())
    keep_outcome(accelerator.unwrap_model(model), [optimizer])


def with_deepspeed(steps, by):
    """ZeRO stage 2, through Trainer or through Accelerate alone."""
    os.environ |= {"DS_ACCELERATOR": "cpu", "ACCELERATE_USE_DEEPSPEED": "true"}
    import deepspeed

    # An optional speed-up, which would take a minute to compile.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    # Accelerate would otherwise take each rank for the only one.
    on_cpus = "gloo", accelerate.DistributedType.MULTI_CPU
    accelerate.PartialState._prepare_backend = lambda *_, **__: on_cpus
    dist.init_process_group("gloo")
    config = {"zero_optimization": {"stage": 2}, "gradient_clipping": 1.0}
    config["train_micro_batch_size_per_gpu"] = 6

    def keep(engine):
        engine.optimizer._relink_hp_params_optimizer_state()
        whole = deepspeed.utils.safe_get_full_optimizer_state
        state = {
            p: {key: whole(p, key) for key in ("exp_avg", "exp_avg_sq")}
            | {"step": torch.tensor(float(steps))}
            for p in engine.module.parameters()
        }
        keep_outcome(engine.module, [SimpleNamespace(state=state)])

    class Stop(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            if state.global_step == steps:
                keep(trainer.deepspeed)
                control.should_training_stop = True

    if by == "trainer":
        options = {"deepspeed": config, "use_cpu": False, "per_device_train_batch_size": 6}
        trainer = type("Noting", (trainer_jobs.Noting, transformers.Trainer), {})(
            trainer_jobs.new_model(),
            trainer_jobs.arguments(weight_decay=0.1, **options),
            train_dataset=trainer_jobs.samples(),
            callbacks=[Stop()],
        )
        trainer.train()
    else:
        accelerator = accelerate.Accelerator(
            deepspeed_plugin=accelerate.DeepSpeedPlugin(hf_ds_config=config),
            project_config=numbered_saves(),
            step_scheduler_with_optimizer=False,
        )
        loop = llama()
        loop.backward, loop.clips = accelerator.backward, False
        engine, *others = accelerator.prepare(loop.model, *loop.optimizer_and_scheduler(loop.model))
        loop.train(engine, *others, steps, lambda _: accelerator.save_state())
        keep(engine)


def numbered_saves():
    return accelerate.utils.ProjectConfiguration("run", automatic_checkpoint_naming=True)


class Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Stands in for packages that verl and OLMo import, and do not use to save on a disk."""

    NAMES = "ray tensordict omegaconf codetiming hydra datasets orjson cached_path bettermap"

    def find_spec(self, name, *_):
        is_absent = name.split(".")[0] in (*self.NAMES.split(), "importlib_resources")
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_absent else None

    def create_module(self, _):
        return mock.MagicMock(__path__=[])

    def exec_module(self, _):
        pass


def sharded_llama():
    sys.meta_path.append(Absent())
    dist.init_process_group("gloo")
    loop = llama()
    return loop, fully_shard(loop.model), *loop.optimizer_and_scheduler(loop.model)


def by_verl(steps):
    loop, *parts = sharded_llama()
    torch.jit.script = lambda function: function  # PyTorch has dropped it.
    from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

    def save(step):
        FSDPCheckpointManager(*parts).save_checkpoint(f"run/global_step_{step}/actor")
        if dist.get_rank() == 0:  # verl's driver writes these two.
            torch.save({"_num_yielded": step}, f"run/global_step_{step}/data.pt")
            Path("run/latest_checkpointed_iteration.txt").write_text(str(step))

    loop.train(*parts, steps, save)
    keep_outcome(parts[0], [parts[1]])


def by_olmo(steps):
    loop, model, optimizer, scheduler = sharded_llama()
    from olmo_core.train.checkpoint import Checkpointer
    from olmo_core.train.utils import EnvRngStates

    def state_dict_to_save():
        flat = StateDictOptions(flatten_optimizer_state_dict=True)
        weights, moments = get_state_dict(model, optimizer, options=flat)
        return {"model": weights, "optim": moments}

    def save(step):
        module = SimpleNamespace(state_dict_to_save=state_dict_to_save)
        counters = {"global_step": step, "rng": EnvRngStates.current_state().as_dict()}
        Checkpointer(Path("work")).save(f"run/step{step}", module, counters)

    loop.train(model, optimizer, scheduler, steps, save)
    keep_outcome(model, [optimizer])


@dataclass
class Loop:
    """A framework's job as its user would write it in plain PyTorch."""

    model: Any
    loss: Any
    schedule: Any
    sharded: Any = None
    clips: bool = False
    backward: Any = torch.Tensor.backward

    def optimizer_and_scheduler(self, model):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        return optimizer, self.schedule(optimizer)

    def step(self, model, optimizer, scheduler, samples):
        optimizer.zero_grad()
        self.backward(self.loss(model, samples))
        if self.clips:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()

    def train(self, model, optimizer, scheduler, steps, save):
        for step in range(1, steps + 1):
            first = 12 * step % trainer_jobs.SAMPLES
            note_samples(step, own := list(range(first, first + 12))[dist.get_rank() :: 2])
            self.step(model, optimizer, scheduler, own)
            if step % 4 == 0:
                save(step)


def llama(lora=False):
    def loss(model, samples):
        tokens = torch.stack([trainer_jobs.samples()[i]["input_ids"] for i in samples])
        return model(input_ids=tokens, labels=tokens).loss

    def schedule(optimizer):
        return transformers.get_linear_schedule_with_warmup(optimizer, 0, 20)

    return Loop(trainer_jobs.new_model(lora=lora), loss, schedule, clips=True)


def lightning_module():
    def loss(model, samples):
        return model.loss(lightning_jobs.loader(1).dataset[samples])

    model = lightning_jobs.Model()
    return Loop(model, loss, lambda o: torch.optim.lr_scheduler.ExponentialLR(o, 0.9), model.net)


def titan_model():
    def loss(model, samples):
        inputs = titan_jobs.INPUTS[samples]
        return (model(inputs) - inputs.repeat(1, 16).cos()).square().mean()

    def schedule(optimizer):
        config = titan_jobs.LRSchedulersContainer.Config(warmup_steps=5)
        return config.build(optimizers=[optimizer], training_steps=20).schedulers[0]

    return Loop(titan_jobs.new_model(), loss, schedule)


def go_on(loop, path, samples, keys, *, run=False, **options):
    """Loads by one call into FSDP2, keeps what that gave, and trains on the unbroken run's data."""
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    loop = globals()[loop](**options)
    with torch.no_grad():
        for parameter in loop.model.parameters():
            parameter += parameter.requires_grad
    fully_shard(loop.sharded or loop.model)
    optimizer, scheduler = loop.optimizer_and_scheduler(loop.model)
    others = {"scheduler": scheduler, "step": 0, "rng": sw.GlobalGenerators()}
    state = {"model": loop.model, "optimizer": optimizer} | {key: others[key] for key in keys}

    if run:
        first = sw.Checkpointer(path).resume(state)
    else:
        sw.load(state, path)
        first = state["step"] if "step" in keys else scheduler.last_epoch

    if "scheduler" not in keys:  # OLMo computes its rates from the step.
        scheduler.last_epoch = first
    assert first == scheduler.last_epoch == state.get("step", 8) == 8
    draws = [None] * ranks
    dist.all_gather_object(draws, torch.rand(()).item())
    keep_outcome(loop.model, [optimizer], draws=draws)
    if rank == 0:
        os.makedirs("loaded", exist_ok=True)
        os.replace("outcome.pt", "loaded/outcome.pt")
    for step in range(first + 1, STEPS + 1):
        loop.step(loop.model, optimizer, scheduler, samples[str(step)][rank::ranks])
    keep_outcome(loop.model, [optimizer])
    if run:
        sw.Checkpointer(path).save(STEPS, state)
    dist.destroy_process_group()
