"""What the ranks of test_plugin_trainer.py run."""

import os

import accelerate
import peft
import torch
import transformers
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.trainer_utils import get_last_checkpoint

from plugin_launcher import fill_the_disk, keep_outcome, kill_once_there, note_samples
from shardwright.integrations.transformers import Trainer

SAMPLES = 72


def new_model(dropout=0.0, lora=False):
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "intermediate_size": 24, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=SAMPLES,
        num_hidden_layers=1,
        attention_dropout=dropout,
        tie_word_embeddings=True,
        **sizes,
    )
    model = LlamaForCausalLM(config)
    adapter = peft.LoraConfig(r=2, lora_dropout=dropout, modules_to_save=["model.norm"])
    return peft.get_peft_model(model, adapter) if lora else model


def samples():
    """Each starts with its own number."""
    tokens = torch.randint(SAMPLES, (SAMPLES, 6), generator=torch.Generator().manual_seed(1))
    tokens[:, 0] = torch.arange(SAMPLES)
    return [{"input_ids": row, "labels": row} for row in tokens]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(samples())


class Trouble(transformers.TrainerCallback):
    def __init__(self, kill, full, stop):
        self.kill, self.full, self.stop = kill, full, stop

    def on_save(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == self.stop

    def on_step_begin(self, args, state, control, **_):
        if self.kill and state.global_step == self.kill[0]:
            kill_once_there(self.kill[1])
        if state.global_step == self.full:
            self.trainer.last_checkpoint()
            fill_the_disk()


class Noting:
    def training_step(self, model, inputs, *more):
        note_samples(self.state.global_step + 1, inputs["input_ids"][:, 0].tolist())
        return super().training_step(model, inputs, *more)


def allow_fsdp_on_the_cpu():
    """Accelerate turns FSDP on only for accelerators, although FSDP2 runs on gloo as well."""
    start = accelerate.state.AcceleratorState.__init__

    def with_fsdp(self, *arguments, fsdp_plugin=None, **named):
        start(self, *arguments, fsdp_plugin=fsdp_plugin, **named)
        if plugin := fsdp_plugin or self._shared_state.get("fsdp_plugin"):
            self.distributed_type, self.fsdp_plugin = accelerate.DistributedType.FSDP, plugin

    accelerate.state.AcceleratorState.__init__ = with_fsdp


def arguments(**options):
    usual = {
        "use_cpu": True,
        "output_dir": "run",
        "max_steps": 20,
        "save_steps": 4,
        "learning_rate": 0.01,
    }
    quiet = {"report_to": "none", "disable_tqdm": True, "logging_steps": 5}
    return transformers.TrainingArguments(**quiet, **usual | options)


def train(
    *,
    own=False,
    fsdp=None,
    lora=False,
    stream=False,
    dropout=0.0,
    step_size=12,
    kill=None,
    full=None,
    stop=None,
    resume="last",
    export=False,
    plugin=None,
    **options,
):
    """Trains, by default for 20 steps of which 6 are an epoch, and saves every 4."""
    if fsdp:
        allow_fsdp_on_the_cpu()
        options |= {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": fsdp}}
    batches = int(os.environ["WORLD_SIZE"]) * options.get("gradient_accumulation_steps", 1)
    args = arguments(per_device_train_batch_size=step_size // batches, **options)
    model = new_model(dropout, lora)
    trouble = Trouble(kill, full, stop)
    trouble.trainer = trainer = type(
        "Mine", (Noting, transformers.Trainer if own else Trainer), {}
    )(
        model,
        args,
        train_dataset=Stream() if stream else samples(),
        eval_dataset=samples()[:6],
        compute_metrics=lambda _: {"score": abs(trainer.state.global_step - 8)},
        callbacks=[trouble, transformers.EarlyStoppingCallback(3)][: 1 + args.do_eval],
        **plugin or {},
    )
    if resume == "last":
        resume = None if own else trainer.last_checkpoint()
    elif resume == "as in the examples":
        resume = get_last_checkpoint("run") if os.path.isdir("run") else None
    result = trainer.train(resume)
    assert bool(fsdp) == any(hasattr(p, "placements") for p in trainer.model.parameters())
    if export:
        trainer.save_model()
        trainer.save_metrics("train", result.metrics)
        trainer.save_metrics("more", {"more": 1})
        trainer.save_state()
    state = trainer.state
    optimizers = [] if args.load_best_model_at_end else [trainer.optimizer]
    losses = [entry["loss"] for entry in state.log_history if "loss" in entry]
    more = {"best": state.best_model_checkpoint, "step": state.global_step, "epoch": state.epoch}
    keep_outcome(trainer.model, optimizers, logs=len(losses), **more)
