"""An optimizer's state by parameter name, where PyTorch has it by position."""

import sys
from typing import Any


def is_optimizer(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.optim"), "Optimizer", ()))


class NamedOptimizer:
    def __init__(self, optimizer: Any, owners: dict[int, tuple[str, str]]) -> None:
        """`owners` has, by the id of a parameter, its model's name and its own."""
        self._optimizer = optimizer
        self.state = optimizer.state_dict()
        self.parameters = [p for group in optimizer.param_groups for p in group["params"]]
        groups = self.state.get("param_groups", ()) if "state" in self.state else ()
        self._keys = [key for group in groups for key in group.get("params", ())]
        if len(set(self._keys)) != len(self.parameters):
            self.parameters, self._keys = [], []  # It has a form of its own.
        self._names = _names_of(self.parameters, owners) or self._keys
        self.state = _with_keys(self.state, self._keys, self._names)

    def install(self, state: dict[str, Any]) -> None:
        state = _with_keys(state, self._names, self._keys)
        if not hasattr(self._optimizer, "_optimizer_load_state_dict_pre_hooks"):
            self._optimizer.load_state_dict(state)
            return
        with self._optimizer.register_load_state_dict_pre_hook(self._bypass_cast):
            self._optimizer.load_state_dict(state)

    def _bypass_cast(self, optimizer: Any, state: dict[str, Any]) -> dict[str, Any]:
        """PyTorch casts state to its parameter's dtype, unless it is keyed by the parameter."""
        placed = dict(state["state"])
        for group, own in zip(state["param_groups"], optimizer.param_groups, strict=False):
            counts_on_device = group.get("fused") or group.get("capturable")
            for key, parameter in zip(group["params"], own["params"], strict=False):
                if key in placed:
                    placed[parameter] = _place(placed.pop(key), parameter, counts_on_device)
        return state | {"state": placed}


def _place(state: Any, parameter: Any, counts_on_device: bool) -> Any:
    torch = sys.modules["torch"]
    if isinstance(state, torch.Tensor):
        return state if state.device == parameter.device else state.to(parameter.device)
    if isinstance(state, list):
        return [_place(item, parameter, counts_on_device) for item in state]
    if not isinstance(state, dict):
        return state
    placed = {k: v if k == "step" else _place(v, parameter, False) for k, v in state.items()}
    if counts_on_device and isinstance(state.get("step"), torch.Tensor):
        placed["step"] = state["step"].to(parameter.device, torch.float32)
    return placed


def _names_of(parameters: list[Any], owners: dict[int, tuple[str, str]]) -> list[str] | None:
    if not all(id(parameter) in owners for parameter in parameters):
        return None
    found = [owners[id(parameter)] for parameter in parameters]
    if len({model for model, _ in found}) == 1:
        return [name for _, name in found]
    return [f"{model}.{name}" if model else name for model, name in found]


def _with_keys(state: dict[str, Any], old: list[Any], new: list[Any]) -> dict[str, Any]:
    if old == new:
        return state
    key_for = dict(zip(old, new, strict=True))
    groups = [
        group | {"params": [key_for.get(key, key) for key in group["params"]]}
        for group in state["param_groups"]
    ]
    by_key = {key_for.get(key, key): item for key, item in state["state"].items()}
    return state | {"state": by_key, "param_groups": groups}
