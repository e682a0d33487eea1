"""The wrappers that PyTorch puts around a model, and the model's names without them."""

from typing import Any

import torch

from .. import _torch_internals as internals

# These keep their model under `module`, which a real child may be called too.
_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


def wrapped_child(module: Any) -> str | None:
    """For data parallelism or torch.compile(), the name of the child that is the real model.

    None for any other module, and for a wrapper with state or a loader of its own.
    """
    if isinstance(module, _PARALLEL):
        child = "module"
    elif internals.is_compiled(module):
        child = internals.COMPILED_CHILD
    else:
        return None
    has_own_loader = type(module).load_state_dict is not torch.nn.Module.load_state_dict
    has_tensors = internals.own_parameters(module) or internals.own_buffers(module)
    has_own_state = has_tensors or list(internals.children_of(module)) != [child]
    return None if has_own_loader or has_own_state else child


def without_likely_wrappers(path: list[str]) -> list[str]:
    """For a name whose model is not at hand. It also drops a real child called `module`."""
    return [part for part in path if part not in ("module", internals.COMPILED_CHILD)]


class BareNames:
    """A model's names without its wrappers. A real child that is called `module` keeps its name."""

    def __init__(self, stages: list[Any]) -> None:
        self.has_wrappers = False
        # The paths of the modules that data parallelism wraps, without the other wrappers.
        self._parallel: set[tuple[str, ...]] = set()
        for stage in stages:
            for path, module in stage.named_modules(remove_duplicate=False):
                if isinstance(module, _PARALLEL):
                    self._parallel.add((*_components(path), "module"))
                    self.has_wrappers = True
                elif path.rpartition(".")[2] in internals.WRAPPED_CHILDREN:
                    self.has_wrappers = True

    def of_path(self, path: str) -> str:
        """For the path of a submodule."""
        parts = _components(path)
        return ".".join(
            part
            for i, part in enumerate(parts)
            if part != "module" or parts[: i + 1] not in self._parallel
        )

    def of_key(self, key: Any) -> Any:
        """For a key of the state dict, whose last part is never a wrapper's."""
        if not isinstance(key, str):
            return key
        path, _, last = key.rpartition(".")
        bare = self.of_path(path)
        return f"{bare}.{last}" if bare else last


def _components(path: str) -> tuple[str, ...]:
    return (
        tuple(part for part in path.split(".") if part not in internals.WRAPPED_CHILDREN)
        if path
        else ()
    )
