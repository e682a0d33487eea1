"""Transformers' `Trainer`, saving by Shardwright. docs/guides/trainer.md shows its use.

A step is a native checkpoint in `checkpoint-N`. It has the keys that the folders of Transformers'
own Trainer have when they are opened, so one load serves for both. _trainer_folder.py looks after
the run's folder, and _trainer_data.py finds the position in the data.
"""

import dataclasses
import json
import math
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_callback import ExportableState
from transformers.utils import is_sagemaker_mp_enabled, is_torch_xla_available

from .._api import async_save, load, save
from .._errors import MismatchError, UsageError
from .._generators import GlobalGenerators
from .._models.wrappers import BareNames
from .._transformers import adapters
from .._transformers.skeleton import Skeleton
from .._types import PerRank
from . import _folders
from . import _trainer_folder as run_folder
from ._positions import ResumeData, checked, doubt, steps_after
from ._saves import Saves, generator_states, group, on_root, set_generators, warn
from ._trainer_data import (
    Resumption,
    length_of,
    open_checkpoint,
    order_of,
    position_from_counters,
    source_of,
)

__all__ = ["Seq2SeqTrainer", "Trainer"]

if not hasattr(transformers.Trainer, "_run_epoch"):
    raise ImportError(f"Transformers {transformers.__version__} is too old for the plug-in")

# The methods by which Transformers' own Trainer writes and reads the parts of a checkpoint.
_REPLACED = {
    *("save_model", "_save", "_load_from_checkpoint"),
    *(
        f"_{verb}_{part}"
        for verb in ("save", "load")
        for part in ("optimizer_and_scheduler", "scaler", "rng_state")
    ),
}


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """Takes the place of `transformers.Trainer`, and has its arguments.

    For a subclass of that, list this class last: `class Mine(SFTTrainer, Trainer)`.

    Args:
        resume_data: What to do where a resumed run cannot keep its exact position in the data.
            `"exact"` fails. `"approximate"` skips as many samples as the epoch had taken. `"off"`
            never skips any. A subclass may set it as an attribute of the class.
    """

    resume_data: ResumeData = "exact"

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        *more: Any,
        resume_data: ResumeData | None = None,
        **named: Any,
    ) -> None:
        _refuse_skipped_overrides(type(self))
        self.resume_data = checked(resume_data or self.resume_data)
        self._saves = Saves()
        self._resumption: Resumption | None = None
        self._epoch: dict[str, Any] = {}
        if args is not None:
            _refuse_unsupported(args)
        with run_folder.small_files_of(args):
            super().__init__(model, args, *more, **named)
        _refuse_unsupported(self.args, self.accelerator)

    def last_checkpoint(self) -> str | None:
        """The newest whole checkpoint in `output_dir`, or None on a first start. Collective."""
        self._saves.wait()
        return on_root(lambda: run_folder.newest_in(self.args.output_dir))

    def train(self, resume_from_checkpoint: Any = None, *more: Any, **named: Any) -> Any:
        """As in Transformers. It returns once the last checkpoint is committed."""
        path = self._chosen_checkpoint(resume_from_checkpoint)
        self._epoch = {}
        with self._saves.awaited(), tempfile.TemporaryDirectory() as folder:
            if not path:
                return super().train(None, *more, **named)
            self._resumption = open_checkpoint(path)
            try:
                # Trainer reads its counters from a local file. The methods below load the rest.
                state = self._resumption.state | {"best_model_checkpoint": None}
                Path(folder, run_folder.STATE).write_text(json.dumps(state))
                return super().train(folder, *more, **named)
            finally:
                self._resumption = None

    def _chosen_checkpoint(self, given: Any) -> str | None:
        folder = self.args.output_dir
        if given is True:
            if newest := self.last_checkpoint():
                return newest
            raise ValueError(f"No valid checkpoint found in output directory ({folder})")
        if given:
            return on_root(lambda: run_folder.whole_one_for(os.fsdecode(given)))
        # Scripts look for checkpoints with os.path, which finds none in a bucket.
        is_unaware = given is None and _folders.is_url(folder) and not self.state.global_step
        if is_unaware and (newest := self.last_checkpoint()):
            raise UsageError(
                f"{newest} would be overwritten by a new run. To go on from it, call "
                "train(trainer.last_checkpoint()). To start afresh, call train(False)"
            )
        return None

    # Saving

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self._saves.wait()
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        folder, step = self._get_output_dir(trial), self.state.global_step
        path = _folders.inside(folder, f"{run_folder.PREFIX}{step}")
        on_root(lambda: run_folder.make_room(folder, step))
        if best := self.state.best_global_step:
            best_path = _folders.inside(folder, f"{run_folder.PREFIX}{best}")
            if best == step or on_root(lambda: run_folder.is_whole(best_path)):
                self.state.best_model_checkpoint = best_path

        state = {"model": self.model, "step": step, "data": self._data_position()}
        if base := self._weights_to_leave_out:
            state["model"] = {k: v for k, v in self.model.state_dict().items() if k not in base}
        if not self.args.save_only_model:
            state |= self._training_state()
        if self.is_world_process_zero():  # The logs have timings, which differ between ranks.
            state["trainer_state"] = self._trainer_state()
        self._saves.pending[path] = async_save(state, path, overwrite=True, group=group())
        if (self.args.save_total_limit or 0) > 0:
            self._saves.then(
                partial(run_folder.rotate, folder, step, self.args.save_total_limit, self._best)
            )
        if not self.is_in_train:
            self._saves.wait()

    @property
    def _weights_to_leave_out(self) -> set[str]:
        """PEFT saves frozen embeddings if they were resized, since each start draws new rows."""
        if not (base := _base_weights(self.model)):
            return base
        bare = BareNames([self.model])
        saved = adapters.keys_saved_by_peft(Skeleton(self.model).model, with_embeddings="auto")
        return {name for name in base if bare.of_key(name) not in saved}

    @property
    def _best(self) -> int | None:
        """The step of the best checkpoint, if there is one."""
        number = (self.state.best_model_checkpoint or "").rpartition(run_folder.PREFIX)[2]
        return int(number) if number.isdigit() else None

    def _training_state(self) -> dict[str, Any]:
        state = {"optimizer": self.optimizer, "scheduler": self.lr_scheduler}
        if self.accelerator.scaler is not None:
            state["scaler"] = self.accelerator.scaler
        return state | {"rng": GlobalGenerators()}

    def _trainer_state(self) -> Any:
        holders = [*self.callback_handler.callbacks, self.control]
        exported = [holder for holder in holders if isinstance(holder, ExportableState)]
        now = transformers.TrainerState(stateful_callbacks=exported).stateful_callbacks
        self.state.stateful_callbacks |= now
        return json.loads(json.dumps(dataclasses.asdict(self.state)))

    def _maybe_log_save_evaluate(self, *arguments: Any, **named: Any) -> None:
        self._saves.poll()
        super()._maybe_log_save_evaluate(*arguments, **named)

    def _finalize_training(self, trial: Any, *more: Any, **named: Any) -> Any:
        self._saves.wait()
        if self.args.save_total_limit == 1 and (best := self._best) is not None:
            # Trainer would remove the last one itself, but neither atomically nor from a bucket.
            on_root(
                partial(
                    run_folder.keep_only, self._get_output_dir(trial), best, self.state.global_step
                )
            )
        return super()._finalize_training(trial, *more, **named)

    # Loading

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """While training, the weights are loaded with the optimizer, in one call."""
        if self._resumption is None:
            self._load({}, source_of(resume_from_checkpoint))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or self._resumption is None:
            return
        if self.args.save_only_model:
            warn("with save_only_model, the optimizer and the scheduler start afresh")
            self._load({}, self._resumption.source)
            return
        before = generator_states()
        self._load(self._training_state(), self._resumption.source)
        self._resumption.generators = generator_states()
        set_generators(before)

    def _load_scaler(self, checkpoint: str | None) -> None:
        """It has been loaded with the optimizer."""

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._resumption and self._resumption.generators:
            set_generators(self._resumption.generators)

    def _load_best_model(self) -> None:
        self._load({}, source_of(self.state.best_model_checkpoint))

    def _load(self, others: dict[str, Any], source: str) -> None:
        for module in self.model.modules():
            if isinstance(module, torch.distributed.fsdp.FSDPModule):
                module.reshard()  # An evaluation leaves the outermost one with whole parameters.
        policy = {"missing": [f"model.{name}" for name in _base_weights(self.model)]}
        load({"model": self.model, **others}, source, policy, group=group())

    # The position in the data

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        epochs, per_epoch, *rest, max_steps = super().set_initial_training_values(args, dataloader)
        self._layout = {
            "step_size": self.get_total_train_batch_size(args),
            "batch_size": self._train_batch_size,
            "accumulation": args.gradient_accumulation_steps,
            "ranks": args.world_size,
            "order": order_of(dataloader),
            "seed": args.seed if args.data_seed is None else args.data_seed,
        }
        if resumption := self._resumption:
            steps = self._find_position(resumption, per_epoch, length_of(dataloader))
            if args.max_steps > 0:  # Steps of another size have used up another number of epochs.
                left = max_steps - resumption.state["global_step"] + steps
                epochs = max(epochs, resumption.epoch + math.ceil(left / per_epoch))
        return epochs, per_epoch, *rest, max_steps

    def _data_position(self) -> dict[str, Any]:
        if not (epoch := self._epoch):  # A script saves by itself, and no step has been taken.
            return {"ranks": self.args.world_size}
        steps = epoch["steps_before"] + self.state.global_step - epoch["first_step"]
        is_over = steps == epoch["steps"]
        return self._layout | {
            "epoch": epoch["number"] + is_over,
            "samples": 0 if is_over else steps * self._layout["step_size"],
            "generators": PerRank(epoch["generators"]),
        }

    def _find_position(self, resumption: Resumption, per_epoch: int, length: int | None) -> int:
        """Settles where the data goes on, and returns how many of that epoch's steps are done."""
        saved, now, path = resumption.data, self._layout, resumption.path
        choice = "off" if self.args.ignore_data_skip else self.resume_data
        if "samples" not in saved:
            saved |= position_from_counters(resumption.state, saved, now, length)
        if saved["step_size"] != now["step_size"] and self.args.max_steps <= 0:
            raise MismatchError(
                f"{path}: a step took {saved['step_size']} samples, and now takes "
                f"{now['step_size']}, so num_train_epochs no longer says at which step the run and "
                "its schedule end. Keep the product of the ranks, per_device_train_batch_size and "
                "gradient_accumulation_steps, or state max_steps"
            )
        resumption.epoch = saved["epoch"]
        if choice == "off" or not saved["samples"]:
            return 0
        changed = [key for key in now if saved[key] != now[key]]
        if "seed" in changed or "order" in changed or (changed and now["order"] is None):
            problem = f"the order of the samples depends on what has changed ({', '.join(changed)})"
            doubt(choice, path, problem)
        elif not changed and "generators" in saved:
            resumption.epoch_generators = saved["generators"][self.args.process_index]
        elif not changed and now["order"] is None and length is not None:
            doubt(choice, path, "it does not have the generators that shuffled this epoch")
        steps = steps_after(choice, path, saved["samples"], now["step_size"])
        if length is not None and steps >= per_epoch:
            resumption.epoch += 1
            return 0
        resumption.batches = steps * now["accumulation"]
        return steps

    def _init_training_state(self, *arguments: Any, **named: Any) -> Any:
        position = super()._init_training_state(*arguments, **named)
        if (resumption := self._resumption) is None:
            return position
        if best := resumption.state.get("best_model_checkpoint"):
            # The run's folder may have been moved, or copied into a bucket.
            beside = _folders.inside(run_folder.parent(resumption.path), best.rpartition("/")[2])
            found = on_root(lambda: next(filter(run_folder.is_whole, (beside, best)), None))
            self.state.best_model_checkpoint = found
            if found is None:
                warn(f"the best checkpoint so far, {best}, is no longer there")
        return resumption.epoch, resumption.batches

    def _run_epoch(self, **loop: Any) -> None:
        resumption = self._resumption if loop["epoch"] == loop["epochs_trained"] else None
        if resumption and not resumption.batches:
            self._load_rng_state(resumption.path)
        elif resumption and resumption.epoch_generators:
            set_generators(resumption.epoch_generators)  # The sampler then shuffles as it did.
        has_length = length_of(loop["train_dataloader"]) is not None
        self._epoch = {
            "number": loop["epoch"],
            "first_step": self.state.global_step,
            "steps_before": resumption.batches // self._layout["accumulation"] if resumption else 0,
            "steps": loop["num_update_steps_per_epoch"] if has_length else None,
            "generators": generator_states(),
        }
        super()._run_epoch(**loop)

    # What else Trainer writes

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Also writes to a bucket, and from a sharded model. Every rank of that must call it."""
        path = os.fsdecode(output_dir or self.args.output_dir)
        is_sharded = any(hasattr(p, "placements") for p in self.model.parameters())
        if not is_sharded and not _folders.is_url(path):
            super().save_model(output_dir, _internal_call)
        elif is_sharded or self.args.should_save:
            model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
            save(model, path, "hf", overwrite=True, group=group() if is_sharded else "alone")
            processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
            if self.args.should_save:
                with run_folder.copied_to(path) as folder:
                    torch.save(self.args, Path(folder, "training_args.bin"))
                    if processor is not None:
                        processor.save_pretrained(folder)
            if self.args.push_to_hub and not _internal_call:
                self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def save_metrics(self, *arguments: Any, **named: Any) -> None:
        with run_folder.small_files_of(self.args, "all_results.json"):
            super().save_metrics(*arguments, **named)

    def save_state(self) -> None:
        with run_folder.small_files_of(self.args):
            super().save_state()

    def create_model_card(self, *arguments: Any, **named: Any) -> None:
        with run_folder.small_files_of(self.args, "README.md"):
            super().create_model_card(*arguments, **named)


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):  # type: ignore[misc]
    """Takes the place of `transformers.Seq2SeqTrainer`."""


def _refuse_unsupported(args: Any, accelerator: Any = None) -> None:
    _folders.require_writable(args.output_dir)
    state = getattr(accelerator, "state", None)
    fsdp = getattr(state, "fsdp_plugin", None)
    pushes_checkpoints = args.push_to_hub and args.hub_strategy != "end"
    refused = {
        "DeepSpeed": args.deepspeed or getattr(state, "deepspeed_plugin", None),
        "FSDP version 1": fsdp is not None and fsdp.fsdp_version == 1,
        "XLA": is_torch_xla_available(),
        "SageMaker's model parallelism": is_sagemaker_mp_enabled(),
        "save_on_each_node": args.save_on_each_node,
        'push_to_hub with a hub_strategy other than "end"': pushes_checkpoints,
        "push_to_hub from a bucket": args.push_to_hub and _folders.is_url(args.output_dir),
    }
    for name, is_used in refused.items():
        if is_used:
            raise UsageError(
                f"Shardwright's Trainer does not support {name}; use Transformers' own"
            )


def _refuse_skipped_overrides(kind: type) -> None:
    """What such a method saves would be missing from each checkpoint, and no resume would tell."""
    classes = kind.__mro__[: kind.__mro__.index(transformers.Trainer)]
    for position, one in enumerate(classes):
        if one in (Trainer, transformers.Seq2SeqTrainer):
            continue
        if skipped := sorted(vars(one).keys() & _REPLACED):
            raise UsageError(
                f"{one.__name__} overrides {skipped[0]}, which has no part in the checkpoints of "
                "Shardwright's Trainer. Write further files in a callback's on_save, or use "
                "Transformers' own Trainer"
            )
        if "_save_checkpoint" in vars(one) and position > classes.index(Trainer):
            raise UsageError(
                f"{one.__name__} overrides _save_checkpoint, which would never be called. List "
                f"Shardwright's class last: class {kind.__name__}({one.__name__}, Trainer)"
            )


def _base_weights(model: Any) -> set[str]:
    """In a model with PEFT's adapters, the names of the frozen weights that belong to none."""
    adapters = set(getattr(model, "peft_config", ()))
    if not adapters:
        return set()
    # A quantised weight has further entries below its own name.
    state = model.state_dict(keep_vars=True)
    frozen = {
        name
        for name, value in state.items()
        if isinstance(value, torch.nn.Parameter) and not value.requires_grad
        if adapters.isdisjoint(name.split("."))
    }
    return frozen | {name for name in state if name.partition(".weight.")[0] + ".weight" in frozen}
