"""Modules on the meta device that have a workload's names and shapes. They cannot compute."""

from collections.abc import Iterable

import torch


def model_of(parameters: Iterable[tuple[str, torch.Tensor]]) -> torch.nn.Module:
    """Has a submodule for each part of each dotted name, as the real model has."""
    root = torch.nn.Module()
    for name, tensor in parameters:
        *path, key = name.split(".")
        module = root
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, torch.nn.Module())
            module = getattr(module, part)
        module.register_parameter(key, torch.nn.Parameter(tensor))
    return root
