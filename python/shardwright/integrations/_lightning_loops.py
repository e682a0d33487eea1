"""Lightning's training loops, made to go on from the very batch at which a checkpoint was saved.

Lightning's own save no generators, start an ordinary loader's epoch again, and give every rank the
state of rank 0's loader. These add a position to each checkpoint. A resumed run enters the saved
epoch, shuffles it as before, skips what was done, and finishes the step that the save interrupted.
"""

import math
from functools import partial
from typing import Any

import torch
from lightning.fabric.utilities.data import _set_sampler_epoch, sized_len
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch import callbacks
from lightning.pytorch.loops import _FitLoop, _Loop, _TrainingEpochLoop
from lightning.pytorch.loops.fetchers import _DataFetcher, _DataLoaderIterDataFetcher
from lightning.pytorch.loops.fit_loop import RestartStage
from torch.utils.data import BatchSampler, DistributedSampler, SequentialSampler

from .._errors import MismatchError
from .._generators import GlobalGenerators
from .._types import PerRank
from ._positions import ResumeData, doubt, steps_after
from ._saves import generator_states, set_generators, warn

KEY = "shardwright"


class FitLoop(_FitLoop):  # type: ignore[misc]
    _combined_loader_states_to_load: list[Any]

    def __init__(self, trainer: Any, min_epochs: Any, max_epochs: Any, choice: ResumeData) -> None:
        super().__init__(trainer, min_epochs, max_epochs)
        self.choice = choice
        # The epoch that began last: its number, and the generators that shuffled it.
        self.epoch: dict[str, Any] = {}
        # From a load until the first batch: the saved position, and this rank's part of it.
        self.saved: dict[str, Any] = {}
        self.own: dict[str, Any] = {}
        self.to_skip = 0
        self._path = ""
        # The loaders' states when the last fit ended, since Lightning then resets the loaders.
        self._at_end: dict[str, Any] = {}

    @property
    def loaders(self) -> list[Any]:
        return list(self._combined_loader.flattened) if self._combined_loader is not None else []

    def _place(self) -> tuple[int, int]:
        """This rank's position among those that get different data, and their number."""
        place = getattr(self.trainer.strategy, "distributed_sampler_kwargs", None)
        return (place["rank"], place["num_replicas"]) if place else (0, 1)

    def generators(self) -> dict[str, Any]:
        own = [generator.get_state() for generator in _generators_of(self.loaders)]
        return {"process": generator_states(), "loaders": own}

    def set_generators(self, states: dict[str, Any]) -> None:
        set_generators(states["process"])
        for generator, state in zip(_generators_of(self.loaders), states["loaders"], strict=False):
            generator.set_state(state)

    # Saving

    def _loader_states(self) -> dict[str, Any]:
        """From a loader with no length, Lightning has fetched a batch that the state is past."""
        states = self._combined_loader._state_dicts() if self._combined_loader is not None else []
        early = list(getattr(self._data_fetcher, "batches", ())) if states else []
        return {"loaders": states, "early": early, "now": self.generators()}

    def position(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """What is added to a checkpoint. Before the first epoch there is no position."""
        if "number" not in self.epoch:
            return {}
        trainer, progress = self.trainer, self.epoch_loop.batch_progress
        batches = progress.current.processed
        is_last = progress.is_last_batch and progress.current.ready == batches
        own = {
            "place": self._place()[0],
            "epoch": self.epoch,
            **(self._at_end or self._loader_states()),
            "datamodule": checkpoint.get(type(trainer.datamodule).__qualname__),
            "metrics": dict(trainer.callback_metrics),
        }
        shared = {
            "epoch": self.epoch["number"],
            "batches": batches,
            "is_over": is_last or batches >= self.max_batches,
            "in_step": progress.current.completed < batches,
            "in_validation": trainer.validating,
            "in_epoch": self.epoch_progress.current.completed == self.epoch["number"],
            "places": self._place()[1],
            "layout": list(map(_layout_of, self.loaders)),
        }
        if any(isinstance(one, callbacks.BaseFinetuning) for one in trainer.callbacks):
            parameters = trainer.lightning_module.named_parameters()
            shared["trainable"] = [name for name, one in parameters if one.requires_grad]
        return (shared if trainer.is_global_zero else {}) | {"ranks": PerRank(own)}

    # Resuming

    def take_own_part(self, checkpoint: dict[str, Any], path: str) -> None:
        """Notes the position, and puts this rank's data module in the place of rank 0's."""
        self._path, self.own, self.epoch = path, {}, {}
        self.saved = checkpoint[KEY] if KEY in checkpoint else _position_from_counters(checkpoint)
        ranks = list(self.saved.get("ranks", {}).values())
        if not ranks:
            return
        trainer, (place, places) = self.trainer, self._place()
        by_place = list({one["place"]: one for one in reversed(ranks)}.values())[::-1]
        if places == self.saved["places"]:
            is_same = len(ranks) == trainer.world_size
            self.own = ranks[trainer.global_rank] if is_same else by_place[place]
            if self.own["datamodule"] is not None:
                checkpoint[type(trainer.datamodule).__qualname__] = self.own["datamodule"]
            return
        states = [one["now"]["process"] for one in by_place]
        process = GlobalGenerators().redistribute(states, place, places)  # type: ignore[misc]
        now = {"process": process, "loaders": ranks[0]["now"]["loaders"]}
        self.own = {"now": now, "metrics": ranks[0]["metrics"]}
        if not all(_are_equal(one["datamodule"], ranks[0]["datamodule"]) for one in ranks):
            problem = "the data module's state differs between ranks, whose number has changed"
            doubt(self.choice, path, problem)

    def load_state_dict(self, state_dict: dict[str, Any], prefix: str = "") -> None:
        super().load_state_dict(state_dict, prefix)
        if not self.saved:
            return
        # Lightning infers from its counters what to leave out after a restart. Here nothing is.
        _Loop.restarting.fset(self, False)
        for tracker in (self.epoch_progress.total, self.epoch_progress.current):
            tracker.ready = tracker.started = self.saved["epoch"] + 1
            tracker.processed = tracker.completed = self.saved["epoch"]

    def _load_combined_loader_states(self) -> None:
        """Lightning calls this just before it first iterates over new loaders."""
        if self.saved:
            self._find_position()
        else:
            super()._load_combined_loader_states()
        self._at_end = {}
        self.epoch = self.epoch | {"at_setup": self.generators()}

    def _find_position(self) -> None:
        saved, own, choice = self.saved, self.own, self.choice
        layout = list(map(_layout_of, self.loaders))
        is_same = "loaders" in own and saved["layout"] == layout
        is_ordered = all(one["order"] for one in layout) and all(
            old["order"] == new["order"]
            for old, new in zip(saved.get("layout", layout), layout, strict=False)
        )
        states: Any = self._combined_loader_states_to_load
        self._combined_loader_states_to_load = []
        complain = partial(doubt, choice, self._path)
        self.to_skip = 0 if saved["is_over"] or choice == "off" else saved["batches"]
        if is_same or not own:
            # A loader's state misses a sampler that Lightning has wrapped, so that is replayed.
            is_wrapped = any(_inner_sampler_of(loader) is not None for loader in self.loaders)
            states = [] if is_wrapped else own.get("loaders", states)
            self._combined_loader._load_state_dicts(states)
            if self.to_skip and not own:
                complain(
                    "Lightning's own Trainer saved it in mid-epoch, without ranks or generators"
                )
            if 0 < len(states) < len(layout) and self.to_skip:
                complain("only some of the loaders have a state_dict()")
            self.to_skip = 0 if states else self.to_skip
        else:
            own.pop("epoch", None)
            own.pop("early", None)
            if (states or not saved["is_over"]) and not is_ordered:
                complain("the ranks or the loaders have changed, and the samples' order with them")
            if not saved["is_over"] and choice != "off":
                self.to_skip = saved["batches"] = self._rescaled_batches(layout)
        module = self.trainer.datamodule
        if self.to_skip and module is not None and module.state_dict():
            complain("the data module has a state, and may or may not skip batches by itself")
        for loader in self.loaders:
            _set_sampler_epoch(loader, saved["epoch"])
        if "epoch" in own and "at_start" not in own["epoch"]:
            self.set_generators(own["epoch"]["at_setup"])

    def _rescaled_batches(self, layout: list[dict[str, Any]]) -> int:
        """How many of the new batches have as many samples as the saved run had taken."""
        saved, accumulation = self.saved, self.trainer.accumulate_grad_batches
        counts = {
            steps_after(
                self.choice,
                self._path,
                saved["batches"] * saved["places"] * (old["batch_size"] or 1),
                accumulation * self._place()[1] * (new["batch_size"] or 1),
            )
            for old, new in zip(saved["layout"], layout, strict=False)
        }
        if len(counts) > 1 or len(saved["layout"]) != len(layout):
            doubt(self.choice, self._path, "the loaders have not all changed alike")
        return int(min(counts) * accumulation)

    def redo_start_of_epoch(self, is_over: bool) -> None:
        """Restores what Lightning's callbacks did as the saved epoch began.

        Their hooks are not simply called again, since most would then act twice.
        """
        trainer, saved = self.trainer, self.saved
        for callback in trainer.callbacks:
            if isinstance(callback, callbacks.GradientAccumulationScheduler):
                callback.on_train_epoch_start(trainer)
            is_averaging = isinstance(callback, callbacks.StochasticWeightAveraging)
            if is_averaging and not is_over and saved["epoch"] >= callback.swa_start:
                problem = "StochasticWeightAveraging takes up its rates only as an epoch begins"
                doubt(self.choice, self._path, problem)
        trainable = set(saved.get("trainable", ()))
        for path, module in trainer.lightning_module.named_modules() if trainable else ():
            own = module.named_parameters(path, recurse=False)
            if any(name in trainable and not one.requires_grad for name, one in own):
                callbacks.BaseFinetuning.make_trainable(module)
        if not is_over and (lost := saved["batches"] % trainer.accumulate_grad_batches):
            warn(f"{self._path} is from within a step, and lacks the gradients of {lost} batches")

    def reset(self) -> None:
        super().reset()
        if self.saved:
            self._restart_stage = RestartStage.RESTARTED_MID_EPOCH

    def on_advance_end(self) -> None:
        saved, self.saved = self.saved, {}
        if not saved:
            super().on_advance_end()
            return
        # The epoch had no batch left. As in Lightning, the hooks for its end are not called then:
        # they may have run already, and they expect the outputs of some batch. But the choice of
        # the best checkpoint, and early stopping, must not miss an epoch.
        loop, metrics = self.epoch_loop, self.trainer.callback_metrics
        self.epoch_progress.increment_processed()
        for callback in (
            self.trainer.callbacks if saved["in_step"] or saved["in_validation"] else ()
        ):
            is_monitor = isinstance(callback, callbacks.Checkpoint | callbacks.EarlyStopping)
            if is_monitor and getattr(callback, "monitor", None) in (None, *metrics):
                callback.on_train_epoch_end(self.trainer, self.trainer.lightning_module)
        plateaus = [one for one in self.trainer.lr_scheduler_configs if one.reduce_on_plateau]
        if saved["in_epoch"] and all(one.monitor in metrics for one in plateaus):
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        self.epoch_progress.increment_completed()

    def on_run_end(self) -> None:
        self.trainer._saves.wait()  # The hooks may load the best checkpoint.
        self._at_end = self._loader_states()
        super().on_run_end()

    def teardown(self) -> None:
        self.saved = {}
        super().teardown()


class EpochLoop(_TrainingEpochLoop):  # type: ignore[misc]
    def reset(self) -> None:
        fit = self.trainer.fit_loop
        if not (saved := fit.saved):
            super().reset()
            return
        progress = self.batch_progress
        progress.is_last_batch = saved["is_over"] or saved["batches"] >= fit.max_batches
        batches = saved["batches"]
        if progress.is_last_batch and fit.max_batches != math.inf:
            batches = fit.max_batches
        for tracker, count in (
            (progress.total, progress.total.processed),
            (progress.current, batches),
        ):
            tracker.ready = tracker.started = tracker.processed = tracker.completed = count

    def on_run_start(self, data_fetcher: Any) -> None:
        fit = self.trainer.fit_loop
        if fit.saved:
            self._go_on(fit, data_fetcher)
            return
        fit.epoch = {"number": self.trainer.current_epoch, "at_setup": fit.epoch.get("at_setup")}
        # In a run's first epoch, Lightning uses the iterator that it made when it set up the data.
        if self.trainer.current_epoch > 0 and not fit.is_resuming and not self.restarting:
            fit.epoch["at_start"] = fit.generators()
        super().on_run_start(data_fetcher)
        fit.epoch["at_first_batch"] = fit.generators()

    def _go_on(self, fit: FitLoop, fetcher: Any) -> None:
        trainer, saved, own = self.trainer, fit.saved, fit.own
        is_over = self.batch_progress.is_last_batch
        fit.redo_start_of_epoch(is_over)
        fit.epoch = own.get("epoch") or {
            "number": saved["epoch"],
            "at_setup": fit.epoch["at_setup"],
        }
        fit.epoch.setdefault("at_first_batch", fit.generators())
        if fit.to_skip and not is_over:
            if isinstance(fetcher, _DataLoaderIterDataFetcher):
                raise MismatchError(
                    "training_step takes dataloader_iter, so the batches that it had taken are not "
                    'known. Give the loader a state_dict(), or the Trainer resume_data="off"'
                )
            if "at_start" in fit.epoch:
                fit.set_generators(fit.epoch["at_start"])
                iter(fetcher)
            fit.set_generators(fit.epoch["at_first_batch"])
            for _ in range(fit.to_skip):
                if next(fetcher, None) is None:
                    raise MismatchError(f"the data ends before the {fit.to_skip} batches to skip")
            fetcher.fetched -= fit.to_skip
        elif own.get("early") and not is_over:
            # The saved batch takes the place of the one that was fetched early just now.
            fit._combined_loader._load_state_dicts(own["loaders"])
            _DataFetcher.__iter__(fetcher)
            fetcher.batches, fetcher.done = list(own["early"]), False
        super().on_run_start(fetcher)
        if own:
            fit.set_generators(own["now"])
            metrics = {k: v.to(trainer.strategy.root_device) for k, v in own["metrics"].items()}
            trainer.callback_metrics.update(metrics)
        for callback in trainer.checkpoint_callbacks:
            # It would save this step again, and with accumulation in the middle of the next.
            if getattr(callback, "_every_n_train_steps", 0):
                callback._last_global_step_saved = trainer.global_step
        if saved["in_step"] or saved["in_validation"]:
            self._skip_next_val = saved["in_validation"]
            self.on_advance_end(fetcher)
        if not is_over:
            fit.saved = {}

    def advance(self, data_fetcher: Any) -> None:
        self.trainer._saves.poll()
        super().advance(data_fetcher)


def _position_from_counters(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """As much of a position as Lightning's own checkpoints have."""
    counters = checkpoint.get("loops", {}).get("fit_loop", {})
    progress = counters.get("epoch_loop.batch_progress")
    if not progress or not progress["current"]["processed"]:
        return {}
    epochs, batches = counters["epoch_progress"]["current"], progress["current"]
    is_after_fit = (
        epochs["completed"] == epochs["ready"] and batches["completed"] == batches["ready"]
    )
    return {
        "epoch": epochs["completed"] - is_after_fit,
        "batches": batches["processed"],
        "is_over": progress["is_last_batch"],
        "in_step": False,
        "in_validation": False,
        "in_epoch": False,
    }


def _sampler_of(loader: Any) -> Any:
    batches = getattr(loader, "batch_sampler", None)
    if batches is None:
        return getattr(loader, "sampler", None)
    return batches.sampler if isinstance(batches, BatchSampler) else batches


def _inner_sampler_of(loader: Any) -> Any:
    sampler = _sampler_of(loader)
    return sampler.dataset._sampler if isinstance(sampler, DistributedSamplerWrapper) else None


def _generators_of(loaders: list[Any]) -> list[Any]:
    holders = [*loaders, *map(_sampler_of, loaders), *map(_inner_sampler_of, loaders)]
    found = [getattr(holder, "generator", None) for holder in holders]
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def _layout_of(loader: Any) -> dict[str, Any]:
    """`order` names the order of an epoch's samples, if it is the same for any number of ranks."""
    sampler, order = _sampler_of(loader), None
    samples = sized_len(getattr(loader, "dataset", loader))
    is_dealt_out = type(sampler) is DistributedSampler
    is_alone = not torch.distributed.is_initialized() or torch.distributed.get_world_size() == 1
    if is_dealt_out and sampler.shuffle:
        order = f"{samples} shuffled by seed {sampler.seed}"
    elif is_dealt_out or (type(sampler) is SequentialSampler and is_alone):
        order = f"{samples} in sequence"
    batches = getattr(loader, "batch_sampler", None)
    size = getattr(loader if batches is None else batches, "batch_size", None)
    return {"order": order, "samples": samples, "batch_size": size}


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_are_equal(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_are_equal, first, second))
    if hasattr(first, "tolist") and hasattr(second, "tolist"):
        return bool(first.tolist() == second.tolist())
    return bool(first == second)
