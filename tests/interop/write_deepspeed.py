"""One rank of real DeepSpeed on the CPU. Trains a little, and saves each stage in a folder."""

import sys
from pathlib import Path

import torch
from torch import nn


class Network(nn.Module):
    """Odd sizes, a tie that is not the first parameter, a frozen layer and buffers."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(7))
        self.embed = nn.Embedding(11, 7)
        self.frozen = nn.Linear(7, 5).requires_grad_(False)
        self.inner = nn.Linear(5, 7)
        self.head = nn.Linear(7, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.rand(7))

    def forward(self, tokens):
        hidden = self.inner(self.frozen(self.embed(tokens) * self.scale))
        return self.head(hidden + self.shift.to(hidden.dtype)).float().square().mean()

    def groups(self):
        learning = [p for p in self.parameters() if p.requires_grad]
        is_vector = {p: len(getattr(p, "ds_shape", p.shape)) == 1 for p in learning}
        return [
            {"params": [p for p in learning if not is_vector[p]], "weight_decay": 0.1},
            {"params": [p for p in learning if is_vector[p]], "weight_decay": 0.0},
        ]


def write(folder, stage, bfloat16):
    import deepspeed
    import deepspeed.comm.torch
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    # An optional speed-up, which would take a minute to compile.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    torch.manual_seed(0)
    model = Network()
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": {"stage": stage, "sub_group_size": 20},
        "bf16": {"enabled": bfloat16},
    }
    has_own_optimizer = stage == 1 and bfloat16
    if has_own_optimizer:  # The separate BF16 one, whose files zero_to_fp32 refuses.
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    optimizer = torch.optim.AdamW(model.groups(), lr=0.01)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for step in range(2):
        engine.backward(engine(torch.tensor([engine.global_rank, 5 + step])))
        engine.step()
    if hasattr(engine.optimizer, "_relink_hp_params_optimizer_state"):
        engine.optimizer._relink_hp_params_optimizer_state()  # Else it finds one group's.
    moments = {
        f"{name}.{key}": safe_get_full_optimizer_state(parameter, key).clone()
        for name, parameter in model.named_parameters()
        for key in ("exp_avg", "exp_avg_sq")
        if parameter.requires_grad
    }
    engine.save_checkpoint(str(folder), client_state={"epoch": 4})
    if has_own_optimizer:
        learning = [item for item in model.named_parameters() if item[1].requires_grad]
        weights = {
            name: safe_get_full_fp32_param(parameter).clone() for name, parameter in learning
        }
    if engine.global_rank == 0:
        if not has_own_optimizer:
            weights = get_fp32_state_dict_from_zero_checkpoint(str(folder))
        torch.save({"weights": dict(weights), "moments": moments}, f"{folder}.pt")


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    for stage in (1, 2, 3):
        for bfloat16 in (False, True):
            write(Path(sys.argv[1], f"{stage}-{'bf16' if bfloat16 else 'fp32'}"), stage, bfloat16)
