"""Real DeepSpeed without ZeRO, on the CPU. Trains a little, and saves each variant in a folder."""

import sys
from pathlib import Path
from unittest import mock

import torch
from torch import nn


class Network(nn.Module):
    """With a tie, a frozen layer, a buffer, and norms that stay equal in 16 bits."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 7)
        self.frozen = nn.Linear(7, 7).requires_grad_(False)
        self.blocks = nn.Sequential(*(m for _ in "abc" for m in (nn.LayerNorm(7), nn.Linear(7, 7))))
        self.head = nn.Linear(7, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.ones(7))

    def forward(self, tokens):
        hidden = self.blocks(self.frozen(self.embed(tokens)))
        return self.head(hidden + self.shift.to(hidden.dtype)).float().square().mean()

    def groups(self, order):
        learning = [p for p in self.parameters() if p.requires_grad][::order]
        return [
            {"params": [p for p in learning if p.dim() == 1], "weight_decay": 0.0},
            {"params": [p for p in learning if p.dim() > 1], "weight_decay": 0.1},
        ]


def write(folder, precision, fused, order):
    import deepspeed

    # An optional speed-up, which would take a minute to compile.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    # DeepSpeed asks for fast float16 instructions, but PyTorch computes the same without them.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    torch.manual_seed(0)
    model = Network()
    config = {"train_micro_batch_size_per_gpu": 2, precision: {"enabled": True}}
    if precision == "fp16":
        config["fp16"]["loss_scale"] = 4
    optimizer = torch.optim.AdamW(model.groups(order), lr=1e-5)
    # DeepSpeed wraps its FusedAdam otherwise than the rest, and that one would have to be compiled.
    with mock.patch("deepspeed.runtime.engine.FusedAdam", torch.optim.AdamW if fused else ()):
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for step in range(2):
        engine.backward(engine(torch.tensor([1, 5 + step])))
        engine.step()
    engine.save_checkpoint(str(folder))

    names = {parameter: name for name, parameter in model.named_parameters()}
    expected = {}
    for group, parameters in zip(optimizer.param_groups, engine.optimizer.fp16_groups, strict=True):
        masters = [{"weight": master, **optimizer.state[master]} for master in group["params"]]
        for key in ("weight", "exp_avg", "exp_avg_sq"):
            flat = torch.cat([master[key].detach().flatten() for master in masters])
            for p, part in zip(
                parameters, flat.split([p.numel() for p in parameters]), strict=True
            ):
                expected.setdefault(names[p], {})[key] = part.view(p.shape).clone()
    torch.save(expected, f"{folder}.pt")


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    out = Path(sys.argv[1])
    write(out / "bf16", "bf16", fused=False, order=1)
    write(out / "fp16", "fp16", fused=False, order=1)
    write(out / "fused", "bf16", fused=True, order=-1)
    write(out / "reversed", "bf16", fused=False, order=-1)
