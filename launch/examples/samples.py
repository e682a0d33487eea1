"""Writes the small checkpoints that the guides use into the current folder.

PyTorch and safetensors write them all, so they are what those libraries would give you.
"""

import json
import warnings
from collections import OrderedDict
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn


def main() -> None:
    torch.manual_seed(0)
    model = nn.Sequential(OrderedDict(embed=nn.Linear(16, 64), head=nn.Linear(64, 10)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(8, 16)).sum().backward()
    optimizer.step()
    weights = model.state_dict()

    # A training snapshot, with the "module." that DistributedDataParallel adds to each name.
    wrapped = {f"module.{name}": tensor for name, tensor in weights.items()}
    torch.save({"model": wrapped, "optimizer": optimizer.state_dict(), "step": 100}, "snapshot.pt")

    # The same weights in other formats.
    save_file(weights, "weights.safetensors")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # DCP warns that it has only one process.
        dcp.save({"model": weights, "step": 100}, checkpoint_id="dcp_folder")

    # The same weights again, as an older version of the model named them.
    old = {f"net.{name}".replace("head", "classifier"): tensor for name, tensor in weights.items()}
    torch.save({"state_dict": old, "epoch": 3}, "old.pt")

    # What a model's folder has beside its weights.
    Path("base_model").mkdir(exist_ok=True)
    Path("base_model/config.json").write_text(json.dumps({"hidden_size": 64}))


if __name__ == "__main__":
    main()
