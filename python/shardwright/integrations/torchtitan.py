"""torchtitan's checkpoint manager. docs/guides/torchtitan.md shows its use.

Steps are `step-N` folders in DCP's format and with torchtitan's names, so torchtitan's own manager
and scripts read what this one writes, and the other way round.
"""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist
from torchtitan.components import checkpointer as titan
from torchtitan.components.checkpointer.base import (
    DATALOADER,
    EMA,
    LR_SCHEDULER,
    MODEL,
    OPTIMIZER,
    TRAIN_STATE,
    ModelWrapper,
)

from .._api import async_save, load, read, save
from .._errors import MismatchError, PolicyError, UsageError
from .._generators import GlobalGenerators
from . import _folders
from ._saves import Saves, generator_states, group, is_distributed, on_root, set_generators, warn

__all__ = ["CheckpointManager"]

_RNG = "rng"
_PREFIX = "step-"
_INDEX = ".metadata"
_EXPORTS = ("model.safetensors.index.json", "model.safetensors")
_RANK_KEY = re.compile(r"dp_rank_\d+")


class CheckpointManager(titan.BaseCheckpointManager):  # type: ignore[misc]
    """Takes the place of torchtitan's `CheckpointManager`, with the same `Config`."""

    @dataclass(kw_only=True, slots=True)
    class Config(titan.CheckpointManager.Config):  # type: ignore[misc]
        async_mode: Literal["disabled", "async", "async_with_pinned_mem"] = "async"
        """With "disabled", a save waits for its commit. The other two are the same."""

        def __post_init__(self) -> None:
            titan.CheckpointManager.Config.__post_init__(self)

    def __init__(
        self,
        config: Config,
        *,
        model_parts: list[Any],
        optimizers: Any,
        lr_schedulers: Any,
        ema: Any,
        extra_states: dict[str, Any],
        sd_adapter: Any,
        base_folder: str = "",
    ) -> None:
        self._validate_extra_state_keys(extra_states)
        if config.initial_load_in_hf_quantized:
            raise UsageError(
                "initial_load_in_hf_quantized is not supported: let torchtitan's own manager load "
                "the model and save a step, and go on from that"
            )
        if sd_adapter is None and (config.last_save_in_hf or config.initial_load_in_hf):
            raise UsageError("last_save_in_hf and initial_load_in_hf need the model's sd_adapter")
        self.config = config
        self.sd_adapter = sd_adapter
        is_absolute = not base_folder or config.folder[0] == "/" or _folders.is_url(config.folder)
        self.folder = config.folder if is_absolute else _folders.inside(base_folder, config.folder)
        if not config.load_only:
            _folders.require_writable(self.folder)
        self.states = {
            _RNG: GlobalGenerators(),
            **extra_states,
            MODEL: ModelWrapper(model_parts),
            OPTIMIZER: optimizers,
            LR_SCHEDULER: lr_schedulers,
            **({} if ema is None else {EMA: ema}),
        }
        # What the base class goes by.
        self.interval = config.interval
        self.load_only = config.load_only
        self.enable_first_step_checkpoint = config.enable_first_step_checkpoint
        self.exclude_from_loading = config.exclude_from_loading
        self.initial_load_path = config.initial_load_path
        self.initial_load_model_only = config.initial_load_model_only
        self.initial_load_in_hf = config.initial_load_in_hf
        self.initial_load_in_hf_quantized = False
        self.keep_latest_k = config.keep_latest_k
        self.purge_exempt = config.purge_exempt and config.purge_exempt.build()
        self._storage = _Storage()
        self._saves = Saves()

    # Saving

    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        if not self._should_save(curr_step, last_step):
            self._saves.poll()
            return False
        self._saves.wait()
        path = self._create_checkpoint_id(curr_step)
        is_export = last_step and self.config.last_save_model_only
        state = self._exported() if is_export else _flat(self.states)
        format = "hf" if is_export and self.config.last_save_in_hf else "dcp"
        if last_step or self.config.async_mode == "disabled":
            save(state, path, format, overwrite=True, group=group())
        else:
            self._saves.pending[path] = async_save(
                state, path, format, overwrite=True, group=group()
            )
        if self.keep_latest_k:
            keep = self.keep_latest_k  # It is at least 2, so an export is never all that is left.
            prune = partial(_folders.prune, self.folder, _PREFIX, (_INDEX, *_EXPORTS))
            self._saves.then(
                partial(prune, step=curr_step, keep=keep, is_spared=self._is_purge_exempt)
            )
        if not self._saves.pending:
            self._saves.wait()
        return True

    def _exported(self) -> dict[str, Any]:
        dtype = getattr(torch, self.config.export_dtype)
        state = {
            name: value.to(dtype) if torch.is_tensor(value) and value.is_floating_point() else value
            for name, value in self.states[MODEL].state_dict().items()
        }
        return dict(self.sd_adapter.to_hf(state)) if self.config.last_save_in_hf else state

    def maybe_wait_for_saving(self) -> None:
        self._saves.wait()

    _wait_for_saving = _close = maybe_wait_for_saving

    def _maybe_wait_for_staging(self) -> None:
        """A save has copied the state by the time it returns."""

    # Finding the step

    def _is_resumable_checkpoint(self, checkpoint_dir: str) -> bool:
        return _INDEX in _folders.names_in(checkpoint_dir)

    def _is_valid_checkpoint(self, checkpoint_dir: str) -> bool:
        return not {_INDEX, *_EXPORTS}.isdisjoint(_folders.names_in(checkpoint_dir))

    def _find_load_step(self, folder: str = "", max_step: int | None = None) -> int:
        self._saves.wait()
        return on_root(lambda: _newest_step(folder or self.folder, max_step))

    # Loading

    def _load_checkpoint(
        self, states: dict[str, Any], checkpoint_id: str, *, from_hf: bool, from_quantized: bool
    ) -> None:
        self._saves.wait()
        if from_hf:
            weights = self.sd_adapter.to_hf(dict(states[MODEL].state_dict()))
            # Models on the hub carry tensors that an adapter has no use for, such as a tied head.
            load(weights, checkpoint_id, {"unexpected": "warn"}, group=group())
            states[MODEL].load_state_dict(self.sd_adapter.from_hf(weights))
            return
        has_index = on_root(lambda: self._is_resumable_checkpoint(checkpoint_id))
        path = _folders.inside(checkpoint_id, _INDEX) if has_index else checkpoint_id
        known = {*self.states, EMA, DATALOADER, TRAIN_STATE} - {MODEL}
        policy: dict[str, Any] = {"unexpected": [f"{key}.*" for key in known - states.keys()]}
        if DATALOADER in states:
            _require_same_loaders(states[DATALOADER], path)
        if _RNG in states and not _saved_under(_RNG, path):
            states = {key: value for key, value in states.items() if key != _RNG}
        target = _flat(states)
        seeds, generators = _gathered(torch.initial_seed()), generator_states()
        load(target, path, policy, group=group())
        states[MODEL].load_state_dict(target)
        # torchtitan seeds the ranks of a pipeline stage alike, and DTensors rely on that. Where the
        # stages are cut differently now, the saved generators would put such ranks out of step.
        if len(set(zip(seeds, _gathered(torch.initial_seed()), strict=True))) > len(set(seeds)):
            set_generators(generators)


class _Storage:
    """What the base class asks of its storage when it loads."""

    def isdir(self, path: str) -> bool:
        return on_root(lambda: bool(_folders.names_in(path)))


class _Stateful:
    """Shows only an object's state. The optimizers' container has no optimizer's state dict."""

    def __init__(self, holder: Any) -> None:
        self._holder = holder

    def state_dict(self) -> Any:
        return self._holder.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._holder.load_state_dict(state)


def _flat(states: dict[str, Any]) -> dict[str, Any]:
    """torchtitan's layout, in which the model's names lie at the top."""
    others = {
        key: _Stateful(value) if key in (OPTIMIZER, EMA) else value
        for key, value in states.items()
        if key != MODEL
    }
    return others | dict(states[MODEL].state_dict())


def _gathered(own: Any) -> list[Any]:
    if not is_distributed():
        return [own]
    everyone = [own] * dist.get_world_size()
    dist.all_gather_object(everyone, own)
    return everyone


def _newest_step(folder: str, max_step: int | None) -> int:
    exports = []
    for number, path in _folders.steps_in(folder, _PREFIX).items():
        if max_step is not None and number > max_step:
            continue
        names = _folders.names_in(path)
        if _INDEX in names:
            return number
        if not set(_EXPORTS).isdisjoint(names):
            exports.append(path)
        elif all(name[0] == "." or name.endswith(".distcp") for name in names):
            warn(f"{path} is passed over, since its save was never finished")
        else:
            raise UsageError(
                f"{path}: is no DCP checkpoint. Move it away, or name another step as load_step"
            )
    if exports:
        raise UsageError(
            f"{exports[0]}: is an export, and the folder has no step to go on from. To start "
            "afresh, use a new folder"
        )
    return -1


def _saved_under(key: str, path: str) -> Any:
    """What the checkpoint has under one key, or None."""
    try:
        return read(path, {"select": key}, group=group(), progress="none")
    except PolicyError:
        return None


def _require_same_loaders(loader: Any, path: str) -> None:
    """A loader keeps its position under its data-parallel rank's key, and cannot take another's."""

    def rank_keys(state: Any) -> set[str]:
        return {key for key in state or () if _RANK_KEY.fullmatch(str(key))}

    saved = _saved_under(DATALOADER, path)
    own = loader.state_dict() if hasattr(loader, "state_dict") else None
    wanted = set().union(*_gathered(rank_keys(own)))
    if saved is None and any(_gathered(bool(own))):
        if _saved_under(LR_SCHEDULER, path) is None:
            raise MismatchError(
                f"{path}: is an export of the model alone. To go on, name an earlier step as "
                "load_step. To start from it, give it as initial_load_path, with a new folder"
            )
        problem = "has no data loader's state"
    elif wanted and wanted != rank_keys(saved):
        count = len(rank_keys(saved))
        problem = f"has the loaders of {count} data-parallel ranks, and this run has {len(wanted)}"
    else:
        return
    raise MismatchError(
        f"{path}: {problem}, so the position in the data cannot be kept. To have the data begin "
        f'again, state exclude_from_loading=["{DATALOADER}"] for this one start'
    )
