"""What the ranks of test_plugin_torchtitan.py run: torchtitan's loop, with its own components."""

import os
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torchtitan.components import checkpointer
from torchtitan.components.optim import EMA, LRSchedulersContainer, OptimizersContainer
from torchtitan.components.optim.optimizer import AdamW
from torchtitan.config import Function
from torchtitan.models.base.state_dict_adapter import StateDictAdapter

import shardwright as sw
from plugin_launcher import fill_the_disk, keep_outcome, kill_once_there, note_samples
from shardwright.integrations.torchtitan import CheckpointManager

INPUTS = torch.randn(240, 6, generator=torch.Generator().manual_seed(1))
ORDER = torch.randperm(240, generator=torch.Generator().manual_seed(2))


class Loader:
    """With `by_rank`, its state has the form that torchtitan's loader gives its own."""

    def __init__(self, by_rank):
        self.key = f"dp_rank_{dist.get_rank()}" if by_rank else "all"
        self.taken = 0

    def __next__(self):
        self.taken += 12
        return ORDER[self.taken - 12 : self.taken][dist.get_rank() :: dist.get_world_size()]

    def state_dict(self):
        return {"version": 1, self.key: {"taken": self.taken}}

    def load_state_dict(self, state):
        self.taken = state[self.key]["taken"]


@dataclass
class Progress:
    step: int = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


class Adapter(StateDictAdapter):
    def to_hf(self, state, **_):
        return {f"model.{name}": value for name, value in state.items()}

    def from_hf(self, state, **_):
        return {name.removeprefix("model."): value for name, value in state.items()}


def new_model(dropout=0.0):
    layers = torch.nn.Linear(6, 96), torch.nn.Tanh(), torch.nn.Linear(96, 96)
    return torch.nn.Sequential(torch.nn.Dropout(dropout), *layers)


def train(
    *,
    own=False,
    steps=20,
    dropout=0.0,
    by_rank=True,
    kill=None,
    full=None,
    exempt=None,
    load=None,
    **options,
):
    """Saves every 4 steps."""
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = fully_shard(new_model(dropout))
    torch.manual_seed(dist.get_rank())
    adam = AdamW.Config(pattern=".*", lr=0.01, fused=False)
    optimizers = OptimizersContainer.Config(optimizers=[adam]).build(model_parts=[model])
    schedulers = LRSchedulersContainer.Config(warmup_steps=5).build(
        optimizers=optimizers, training_steps=20
    )
    ema = EMA.Config(decays=[0.9]).build(model_parts=[model])
    loader, progress = Loader(by_rank), Progress()
    if exempt:
        options["purge_exempt"] = Function.Config(fn=lambda step: step in exempt)
    kind = checkpointer.CheckpointManager if own else CheckpointManager
    config = kind.Config(**{"interval": 4, "folder": "run"} | options)
    manager = config.build(
        model_parts=[model],
        optimizers=optimizers,
        lr_schedulers=schedulers,
        ema=ema,
        extra_states={"train_state": progress, "dataloader": loader},
        sd_adapter=Adapter(None, None),
        base_folder=os.getcwd(),
    )
    if load:
        parts = {"optimizer": optimizers, "lr_scheduler": schedulers, "ema": ema}
        sw.load({"model": model, "train_state": progress, "dataloader": loader} | parts, load)
    else:
        manager.load(config.load_step)
    while progress.step < steps:
        if kill and progress.step == kill[0]:
            kill_once_there(kill[1])
        if progress.step == full:
            manager.maybe_wait_for_saving()
            fill_the_disk()
        progress.step += 1
        note_samples(progress.step, (taken := next(loader)).tolist())
        optimizers.zero_grad()
        (model(INPUTS[taken]) - INPUTS[taken].repeat(1, 16).cos()).square().mean().backward()
        manager.maybe_wait_for_staging()
        optimizers.step()
        schedulers.step()
        ema.step(progress.step)
        manager.save(progress.step, last_step=progress.step == steps)
    manager.close()
    keep_outcome(model, [*optimizers], ema=_whole(ema.state_dict()))
    dist.destroy_process_group()


def _whole(state):
    return {name: value.full_tensor() for name, value in state.items() if torch.is_tensor(value)}
