"""A training loop with a mistake that a memory profile finds: it keeps every batch.

Usage: leaky_loop.py FOLDER [WORKERS]. Then open FOLDER/memory/index.html.
"""

import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

import shardwright as sw


def main(folder: Path, workers: int) -> None:
    data = TensorDataset(torch.randn(512, 4096), torch.randint(10, [512]))
    loader = DataLoader(data, batch_size=64, num_workers=workers)
    model = torch.nn.Sequential(torch.nn.Linear(4096, 64), torch.nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters())
    checkpoints = sw.Checkpointer(folder / "run", keep=1)
    history = []

    with sw.profile_memory(folder / "memory") as profile:
        for epoch in range(4):
            for images, labels in loader:
                optimizer.zero_grad()
                loss = torch.nn.functional.cross_entropy(model(images), labels)
                loss.backward()
                optimizer.step()
                history.append((images, loss.item()))  # The mistake.
                profile.step()
            checkpoints.save(epoch, {"model": model, "optimizer": optimizer})


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 2)
