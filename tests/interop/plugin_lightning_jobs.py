"""What the ranks of test_plugin_lightning.py run."""

import os

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import MPIEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities import rank_zero_only
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from plugin_launcher import fill_the_disk, keep_outcome, kill_once_there, note_samples
from shardwright.integrations.lightning import Trainer

SAMPLES = 72
# Lightning would start MPI to look for mpirun, and later tests would inherit that.
MPIEnvironment.detect = staticmethod(lambda: False)


class Model(L.LightningModule):
    def __init__(self, dropout=0.0, plateau=False, zero=False):
        super().__init__()
        self.save_hyperparameters()
        layers = torch.nn.Linear(6, 48), torch.nn.Tanh(), torch.nn.Linear(48, 48)
        self.net = torch.nn.Sequential(torch.nn.Dropout(dropout), *layers)

    def configure_model(self):
        if (mesh := self.device_mesh) is not None and not hasattr(self.net, "reshard"):
            if mesh["tensor_parallel"].size() > 1:
                plan = {"1": ColwiseParallel(), "3": RowwiseParallel()}
                parallelize_module(self.net, mesh["tensor_parallel"], plan)
            fully_shard(self.net, mesh=mesh["data_parallel"])

    def loss(self, batch):
        return (self.net(batch[1]) - batch[1].repeat(1, 8).cos()).square().mean()

    def training_step(self, batch):
        if self.device_mesh is None or self.device_mesh["tensor_parallel"].get_local_rank() == 0:
            note_samples(self.global_step + 1, batch[0].tolist())
        return self.loss(batch)

    def validation_step(self, batch):
        self.loss(batch)
        self.log("score", float(abs(self.global_step - 12)), sync_dist=True)

    def configure_optimizers(self):
        if self.hparams.zero:
            optimizer = ZeroRedundancyOptimizer(self.parameters(), torch.optim.AdamW, lr=0.01)
        else:
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        if self.hparams.plateau:
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
            return [optimizer], [{"scheduler": scheduler, "monitor": "score"}]
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Trouble(L.Callback):
    """It also has a state, which differs between ranks as a timer's does."""

    def __init__(self, kill, full):
        self.kill, self.full, self.batches = kill, full, 0

    def state_dict(self):
        return {"batches": self.batches, "process": os.getpid()}

    def load_state_dict(self, state):
        self.batches = state["batches"]

    def on_train_batch_start(self, trainer, *_):
        self.batches += 1
        if self.kill and trainer.global_step == self.kill[0]:
            kill_once_there(self.kill[1])
        if trainer.global_step == self.full:
            trainer._saves.wait()
            fill_the_disk()


class Stream(IterableDataset):
    def __init__(self, data):
        self.data, self.start, self.taken = data, 0, 0

    def __iter__(self):
        self.taken, self.start = self.start, 0
        return map(self.take, range(self.taken, len(self.data)))

    def take(self, index):
        self.taken = index + 1
        return self.data[index]

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.start = state["taken"]


def loader(batch_size, kind="plain", **options):
    inputs = torch.randn(SAMPLES, 6, generator=torch.Generator().manual_seed(1))
    if kind == "generator":
        options["generator"] = torch.Generator().manual_seed(2)
    data = TensorDataset(torch.arange(SAMPLES), inputs)
    made = StatefulDataLoader if kind.startswith("stateful") else DataLoader
    if kind.endswith("stream"):
        return made(Stream(data), batch_size=batch_size)
    return made(data, batch_size=batch_size, shuffle=True, **options)


def fit(
    strategy="ddp",
    *,
    own=False,
    step_size=12,
    model=None,
    data=None,
    saving=None,
    kill=None,
    full=None,
    resume="last",
    then_test=False,
    then_save=None,
    **options,
):
    """Trains, by default for 20 steps of which 6 are an epoch, and saves every 4."""
    ranks = places = int(os.environ["WORLD_SIZE"])
    rank_zero_only.rank = int(os.environ["RANK"])  # Lightning was imported before the fork.
    L.seed_everything(0)
    if strategy in ("fsdp2", "tensor"):
        places = ranks // 2 if strategy == "tensor" else ranks
        strategy = ModelParallelStrategy(places, ranks // places)
    saving = {"dirpath": "run", "save_last": True, "every_n_train_steps": 4} | (saving or {})
    trouble, checkpoints = Trouble(kill, full), ModelCheckpoint(**saving)
    trainer = (L.Trainer if own else Trainer)(
        accelerator="cpu",
        devices=ranks,
        strategy=strategy,
        callbacks=[trouble, checkpoints],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"max_steps": 20, "limit_val_batches": 1} | options,
    )
    module = Model(**model or {})
    batch_size = step_size // places // trainer.accumulate_grad_batches
    validation = DataLoader(loader(1).dataset, batch_size=6)
    trainer.fit(module, loader(batch_size, **data or {}), validation, ckpt_path=resume)
    optimizers = [getattr(optimizer, "optim", optimizer) for optimizer in trainer.optimizers]
    more = {"batches": trouble.batches, "epoch": trainer.current_epoch}
    if then_save:
        trainer.save_checkpoint(then_save)
    if then_test:
        trainer.validate(module, validation, ckpt_path="best", verbose=False)
        optimizers = []
    keep_outcome(module, optimizers, best=checkpoints.best_model_path, **more)
