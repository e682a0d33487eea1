"""Lightning's `Trainer`, saving by Shardwright. docs/guides/lightning.md shows its use.

A checkpoint is one `.ckpt` file in PyTorch's format under every strategy, of which each rank writes
its part. So whatever reads Lightning's own files reads these, `load_from_checkpoint` included.

This is a Trainer and no `CheckpointIO`: only rank 0 calls one of those, if the strategy calls it at
all, and it is told nothing of the loops. _lightning_loops.py has the position in the data.
"""

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch import loggers, strategies
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.utilities.migration.utils import _pl_migrate_checkpoint
from lightning.pytorch.utilities.rank_zero import rank_zero_info
from torch.distributed.checkpoint.state_dict import get_model_state_dict, get_optimizer_state_dict

from .._api import async_save, load, read
from .._errors import UsageError
from .._types import Foreign, Path
from . import _folders
from ._lightning_loops import KEY, EpochLoop, FitLoop
from ._positions import ResumeData, checked
from ._saves import Saves, group, is_distributed, on_root

__all__ = ["Trainer"]

_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")


class Trainer(pl.Trainer):  # type: ignore[misc]
    """Takes the place of `lightning.Trainer`, and has its arguments.

    Args:
        resume_data: What to do where a resumed run cannot keep its exact position in the data.
            `"exact"` fails. `"approximate"` skips as many samples as the epoch had taken. `"off"`
            never skips any.
        allow: Classes that may be built from a checkpoint, as for `load`.
    """

    def __init__(
        self, *, resume_data: ResumeData = "exact", allow: Iterable[Any] = (), **named: Any
    ) -> None:
        super().__init__(**named)
        _refuse_unsupported(self.strategy)
        self._saves = Saves()
        self._saves_in_background = False
        self._step_in_flight = -1
        self._second_group: Any = None
        self._checkpoint_connector = _Connector(self, list(allow))
        old: Any = self.fit_loop  # type: ignore[has-type]
        self.fit_loop = FitLoop(self, old.min_epochs, old.max_epochs, checked(resume_data))
        self.fit_loop.epoch_loop = EpochLoop(self, old.min_steps, old.max_steps)

    def save_checkpoint(
        self, filepath: Path, weights_only: bool | None = None, storage_options: Any = None
    ) -> None:
        """Collective. Returns once the file is there, unless `ModelCheckpoint` is calling."""
        if storage_options is not None:
            raise UsageError("storage_options is not supported")
        if self.model is None:
            raise UsageError("the Trainer has no model yet: call fit(), validate() or test() first")
        # A name may hold a metric that differs between ranks.
        path = self.strategy.broadcast(os.fsdecode(filepath))
        with self.profiler.profile("save_checkpoint"):
            state = self._checkpoint_connector.state_to_save(weights_only)
            self._start(state, path)
            if not self._saves_in_background:
                self._saves.wait()

    def _start(self, state: dict[str, Any], path: str) -> None:
        saves, ranks = self._saves, group()
        is_second = len(saves.pending) == 1 and self._step_in_flight == self.global_step
        if not is_second or path in saves.pending:
            saves.wait()
        elif is_distributed():
            # `last.ckpt` follows a step's other file at once, and a group has one save at a time.
            self._second_group = self._second_group or torch.distributed.new_group(backend="gloo")
            ranks = self._second_group
        self._step_in_flight = self.global_step
        if on_root(lambda: _is_sharded_folder(path)):
            # A file cannot take a folder's place in one step. Meanwhile "last" finds it beside.
            beside = "-new".join(os.path.splitext(path))
            async_save(state, beside, "torch", overwrite=True, group=ranks).result()
            on_root(partial(_replace, beside, path))
        else:
            saves.pending[path] = async_save(state, path, "torch", overwrite=True, group=ranks)

    def _run_stage(self) -> Any:
        with _adapted(self.checkpoint_callbacks), self._saves.awaited():
            return super()._run_stage()


def _refuse_unsupported(strategy: Any) -> None:
    known = (
        strategies.SingleDeviceStrategy,
        strategies.DDPStrategy,
        strategies.ModelParallelStrategy,
    )
    unknown = strategies.DeepSpeedStrategy, strategies.SingleDeviceXLAStrategy
    if not isinstance(strategy, known) or isinstance(strategy, unknown):
        raise UsageError(
            f"Shardwright's Trainer does not support {type(strategy).__name__}. It takes one "
            "device, DDPStrategy and ModelParallelStrategy"
        )
    if type(strategy.checkpoint_io) is not TorchCheckpointIO:
        raise UsageError(
            f"{type(strategy.checkpoint_io).__name__} would never be called, since Shardwright's "
            "Trainer saves by itself; remove it from plugins="
        )


def _takes_checkpoints(logger: Any) -> bool:
    """Whether it may upload the file that it is told of."""
    idle = loggers.Logger.after_save_checkpoint, loggers.TensorBoardLogger.after_save_checkpoint
    is_told = getattr(type(logger), "after_save_checkpoint", idle[0]) not in idle
    return is_told and bool(getattr(logger, "_log_model", True))


def _is_sharded_folder(path: str) -> bool:
    """Whether it is one of ModelParallelStrategy's own checkpoints."""
    return "meta.pt" in _folders.names_in(path)


def _replace(new: str, path: str) -> None:
    """Puts a file or a link in the place of a checkpoint, which may be a folder."""
    if os.path.isdir(path) and not os.path.islink(path):
        os.rename(path, old := f"{path}.replaced-{os.urandom(4).hex()}")
        os.replace(new, path)
        _folders.remove(old)
    else:
        os.replace(new, path)


def _link(target: str, path: str) -> None:
    if os.path.abspath(target) != os.path.abspath(path):
        _folders.remove(new := "-new".join(os.path.splitext(path)))
        try:
            os.symlink(os.path.relpath(target, os.path.dirname(path)), new)
        except OSError:  # The file system has no links.
            shutil.copy(target, f"{new}.part")
            os.replace(f"{new}.part", new)
        _replace(new, path)


def _complete_step(checkpoint: dict[str, Any], path: str) -> None:
    """A kill may leave `last.ckpt` without the step's other file, which it names as the best."""
    folder = os.path.dirname(path if _folders.is_url(path) else os.path.realpath(path))
    for other in checkpoint.get(KEY, {}).get("saved_beside", ()):
        if os.path.dirname(other) == folder and not _folders.file_system(path).exists(other):
            _folders.file_system(path).cp_file(path, f"{other}.part")
            _folders.file_system(path).mv(f"{other}.part", other)


class _CheckpointFiles:
    """The methods of a `ModelCheckpoint` that take a checkpoint to be there once it is saved."""

    def __init__(self, callback: Any) -> None:
        self._callback = callback

    def _save_checkpoint(self, trainer: Any, filepath: str) -> None:
        own = type(self._callback)._save_checkpoint
        # A subclass's own version may go on to use the file, and so may a logger.
        is_used_at_once = own is not ModelCheckpoint._save_checkpoint
        is_used_at_once |= any(map(_takes_checkpoints, trainer.loggers))
        trainer._saves_in_background = not is_used_at_once
        try:
            own(self._callback, trainer, filepath)
        finally:
            trainer._saves_in_background = False

    def _remove_checkpoint(self, trainer: Any, filepath: str) -> None:
        trainer._saves.then(partial(_folders.remove, filepath))

    def _link_checkpoint(self, trainer: Any, filepath: str, linkpath: str) -> None:
        # The old link leads to a file that may be about to go.
        trainer._saves.then(partial(_link, filepath, linkpath), is_first=True)

    def file_exists(self, filepath: str, trainer: Any) -> bool:
        saves = trainer._saves
        if not saves.pending or trainer._step_in_flight != trainer.global_step:
            saves.wait()
        files = _folders.file_system(filepath)
        return on_root(lambda: filepath in saves.pending or bool(files.exists(filepath)))

    def _find_last_checkpoints(self, trainer: Any) -> set[str]:
        """Lightning's own drops the scheme of a URL, and so finds nothing in a bucket."""
        callback = self._callback
        folder = os.fsdecode(callback._ModelCheckpoint__resolve_ckpt_dir(trainer))
        callback._fs.invalidate_cache()
        names = [n for n in _folders.names_in(folder) if n.endswith(callback.FILE_EXTENSION)]
        paths = {name: _folders.inside(folder, name) for name in names}
        trainer._checkpoint_connector.seen += paths.values()
        return {p for name, p in paths.items() if name.startswith(callback.CHECKPOINT_NAME_LAST)}


@contextmanager
def _adapted(callbacks: list[Any]) -> Iterator[None]:
    """Lends those methods to the user's callbacks. A subclass would have another state key."""
    methods = [name for name in vars(_CheckpointFiles) if not name.startswith("__")]
    # The Tuner runs one loop inside another, and the outer one has then done this.
    plain = [c for c in callbacks if isinstance(c, ModelCheckpoint) and methods[0] not in vars(c)]
    for callback in plain:
        _folders.require_writable(os.fsdecode(callback.dirpath or ""))
    for callback in plain:
        vars(callback).update({name: getattr(_CheckpointFiles(callback), name) for name in methods})
    try:
        yield
    finally:
        for callback in plain:
            for name in methods:
                delattr(callback, name)


class _Connector(_CheckpointConnector):  # type: ignore[misc]
    """Makes the state that is saved, and reads it back. Lightning's own code hands it out."""

    def __init__(self, trainer: Trainer, allow: list[Any]) -> None:
        super().__init__(trainer)
        self._allow = allow
        self.seen: list[str] = []
        # The checkpoint whose tensors go straight into the model and the optimizers, if any.
        self._in_place: str | None = None

    @property
    def _is_sharded(self) -> bool:
        return isinstance(self.trainer.strategy, strategies.ModelParallelStrategy)

    def state_to_save(self, weights_only: bool | None) -> dict[str, Any]:
        trainer, strategy = self.trainer, self.trainer.strategy
        # The strategy's own methods gather the shards, or copy them to the host.
        shards = {
            "lightning_module_state_dict": partial(get_model_state_dict, strategy.model),
            "optimizer_state": partial(get_optimizer_state_dict, strategy.model),
        }
        vars(strategy).update(shards if self._is_sharded else {})
        try:
            checkpoint: dict[str, Any] = self.dump_checkpoint(weights_only)
        finally:
            for name in shards if self._is_sharded else ():
                delattr(strategy, name)
        for key in _HYPERPARAMETERS:
            for name, value in _leaves(checkpoint.get(key), key):
                if hasattr(value, "load_state_dict") and not isinstance(value, type):
                    raise UsageError(
                        f"{name} is a {type(value).__name__}, of which only the state would be "
                        "saved. Leave it out with save_hyperparameters(ignore=...)"
                    )
        if "optimizer_states" in checkpoint and (added := trainer.fit_loop.position(checkpoint)):
            checkpoint[KEY] = added
            if trainer.is_global_zero and trainer._step_in_flight == trainer.global_step:
                added["saved_beside"] = list(trainer._saves.pending)
        if trainer.is_global_zero:
            return checkpoint
        # As in Lightning, rank 0 speaks for the callbacks, whose timers and metrics may differ. It
        # also has all of a ZeroRedundancyOptimizer's state.
        shared = {"state_dict", KEY}
        if all(checkpoint.get("optimizer_states", ())):
            shared.add("optimizer_states")
        return {key: value for key, value in checkpoint.items() if key in shared}

    def _parse_ckpt_path(self, state_fn: Any, ckpt_path: Any, *more: Any, **named: Any) -> Any:
        self.seen = []
        with _adapted(self.trainer.checkpoint_callbacks):
            path = super()._parse_ckpt_path(state_fn, ckpt_path, *more, **named)
        saves_last = any(
            getattr(one, "save_last", None) for one in self.trainer.checkpoint_callbacks
        )
        if path is None and ckpt_path == "last" and saves_last and len(set(self.seen)) == 1:
            return self.seen[0]  # A kill came between the run's first file and its `last.ckpt`.
        if path is None and ckpt_path == "last" and self.seen:
            raise UsageError(
                f'ckpt_path="last" finds no last checkpoint, but there is {max(self.seen)}. To go '
                "on from a checkpoint, give its path. To start afresh, use a new folder"
            )
        return path

    def resume_start(self, checkpoint_path: Any = None, weights_only: bool | None = None) -> None:
        self._ckpt_path, self._in_place = checkpoint_path, None
        self.trainer._saves.wait()
        # Ranks may differ on which checkpoint is the best, or the last.
        path = self.trainer.strategy.broadcast(checkpoint_path and os.fsdecode(checkpoint_path))
        if not path:
            return
        self._ckpt_path = checkpoint_path or path
        rank_zero_info(f"Restoring states from the checkpoint path at {path}")
        source, policy = path, None
        if not path.startswith(("http", "hf:")) and on_root(lambda: _is_sharded_folder(path)):
            source, self._in_place = (_folders.inside(path, n) for n in ("meta.pt", ".metadata"))
        elif self._is_sharded:
            self._in_place = path
            policy = {"rules": [{"drop": ["state_dict.*", "optimizer_states.*"]}]}
        checkpoint = read(source, policy, allow=self._allow, group=group())
        for name, value in _leaves(checkpoint, ""):
            if isinstance(value, Foreign) and not name.startswith((*_HYPERPARAMETERS, "hparams_")):
                kind = f"{value.module}.{value.name}"
                raise UsageError(
                    f"{path}: {name} is a {kind}, which is built only if the Trainer has "
                    f"allow=[{kind!r}]"
                )
        self._loaded_checkpoint = _pl_migrate_checkpoint(checkpoint)
        if self.trainer.state.fn == "fit":
            self.trainer.fit_loop.take_own_part(self._loaded_checkpoint, path)
            on_root(partial(_complete_step, checkpoint, path))

    def restore_model(self) -> None:
        if self._in_place is None:
            super().restore_model()
            return
        self.trainer.lightning_module.on_load_checkpoint(self._loaded_checkpoint)
        self._load_in_place(with_optimizers=self._is_sharded and self.trainer.state.fn == "fit")

    def restore_optimizers_and_schedulers(self) -> None:
        if self._in_place is None or "lr_schedulers" not in self._loaded_checkpoint:
            super().restore_optimizers_and_schedulers()
            return
        if not self._is_sharded:  # Other strategies make their optimizers after the model's load.
            self._load_in_place(with_optimizers=True)
        self.restore_lr_schedulers()

    def _load_in_place(self, with_optimizers: bool) -> None:
        assert self._in_place is not None
        model = self.trainer.lightning_module
        target: dict[str, Any] = {"state_dict": model}
        lax = [] if model.strict_loading else ["state_dict.*"]
        policy: dict[str, Any] = {"missing": lax, "unexpected": lax}
        if with_optimizers:
            # A sharded folder has these names, and a file has a list.
            target |= {f"optimizer_{i}": one for i, one in enumerate(self.trainer.optimizers)}
            rename = {"from": "optimizer_states.{n}.*", "to": "optimizer_{n}.*"}
            policy["rules"] = [{"rename": rename, "optional": True}]
        load(target, self._in_place, policy, allow=self._allow, group=group())


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, f"{name}.{key}" if name else str(key))
    else:
        yield name, value
