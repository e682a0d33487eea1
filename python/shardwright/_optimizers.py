"""An optimizer's state by parameter name, where PyTorch has it by position."""

import gc
import sys
from collections.abc import Callable
from typing import Any

from ._errors import MismatchError, UsageError
from ._reports import logger

# By the id of a parameter, its name in each model that has it.
Owners = dict[int, dict[str, str]]
_ADAM_STATE = ["step", "exp_avg", "exp_avg_sq"]
# What PyTorch's optimizers read from a parameter's state, whatever their options.
_REQUIRED_STATE = {
    **dict.fromkeys(("Adam", "AdamW", "NAdam", "RAdam", "SparseAdam"), _ADAM_STATE),
    "Adadelta": ["step", "square_avg", "acc_delta"],
    "Adagrad": ["step", "sum"],
    "Adamax": ["step", "exp_avg", "exp_inf"],
    "RMSprop": ["step", "square_avg"],
}


def is_optimizer(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.optim"), "Optimizer", ()))


def innermost(optimizer: Any) -> Any:
    """Wrappers such as Accelerate's leave the work to the one that they hold."""
    inner = getattr(optimizer, "optimizer", None)
    return innermost(inner) if is_optimizer(inner) else optimizer


def has_own_loader(optimizer: Any) -> bool:
    """PyTorch's loader reads only "state" and "param_groups"; other code may want more keys."""
    worker, standard = innermost(optimizer), sys.modules["torch.optim"].Optimizer.load_state_dict
    return bool(getattr(worker, "_optimizer_load_state_dict_pre_hooks", None)) or any(
        type(one).load_state_dict is not standard for one in (optimizer, worker)
    )


class NamedOptimizer:
    def __init__(self, optimizer: Any, name: str, owners: Owners) -> None:
        self._optimizer = optimizer
        self._name = name
        self.parameters = [p for group in optimizer.param_groups for p in group["params"]]
        is_flat = any(hasattr(p, "_fsdp_flattened") for p in self.parameters)
        if is_flat or type(optimizer).__name__ == "ZeroRedundancyOptimizer":
            raise UsageError(
                f"{name!r}: the optimizers of FSDP1 and ZeroRedundancyOptimizer are not supported; "
                "pass the state dict that PyTorch consolidates for them"
            )
        self.state = optimizer.state_dict()
        groups = self.state.get("param_groups", ()) if "state" in self.state else ()
        self._keys = [key for group in groups for key in group.get("params", ())]
        if len(set(self._keys)) != len(self.parameters):
            self.parameters, self._keys = [], []  # It has a form of its own.
        # The names are relative to `model`, which is None if they are only positions.
        found = _names_of(self.parameters, owners)
        self.model = found[0] if found else None
        self._names: list[Any] = found[1] if found else self._keys
        self.state = _with_keys(self.state, self._keys, self._names, name)
        # The parameters whose state the checkpoint must have, since their own has no data.
        self._needing_state: list[Any] = []

    def prepare_for_load(self, describe: Callable[[Any, str], Any]) -> list[Any]:
        """Replaces state that is on the meta device, and describes the parameters to the engine.

        A lazy parameter has no shape until its module is loaded, and so is described as None.
        """
        is_lazy = sys.modules["torch"].nn.parameter.is_lazy
        handles = [None if is_lazy(p) else describe(p, self._name) for p in self.parameters]
        if not self.parameters or not self.state["state"]:
            return handles
        by_key = dict(self.state["state"])
        for key, parameter in zip(self._names, self.parameters, strict=True):
            if not _is_on_meta(by_key.get(key)):
                continue
            if type(worker := innermost(self._optimizer)) is sys.modules["torch.optim"].Adagrad:
                by_key[key] = _new_adagrad_state(worker, parameter)
            else:
                del by_key[key]
                self._needing_state.append(key)
        self.state = self.state | {"state": by_key}
        return handles

    def required_state(self) -> list[str]:
        kind = type(innermost(self._optimizer))
        is_known = kind.__module__.startswith("torch.optim.")
        return _REQUIRED_STATE.get(kind.__name__, []) if is_known else []

    def other_namings(self) -> list[tuple[list[str], list[str]]]:
        """For parameters that neither the state's modules nor the optimizer itself name."""
        has_names = self.model is not None or all(
            "param_names" in group for group in self._optimizer.param_groups
        )
        return [] if has_names else _namings_by_live_models(self.parameters)

    def install(self, state: dict[str, Any]) -> None:
        if lacking := [key for key in self._needing_state if key not in state["state"]]:
            raise MismatchError(
                f"{self._name!r} has its state for {lacking[0]!r} on the meta device, and none was "
                "loaded in its place; make the optimizer after the model has been loaded"
            )
        state = _with_keys(state, self._names, self._keys, self._name)
        worker = innermost(self._optimizer)
        if not hasattr(worker, "_optimizer_load_state_dict_pre_hooks"):
            self._optimizer.load_state_dict(state)
            return
        with worker.register_load_state_dict_pre_hook(self._bypass_cast):
            self._optimizer.load_state_dict(state)
        if type(worker).__module__.startswith("torch.optim"):
            self._warn_of_dtypes(worker)

    def _warn_of_dtypes(self, optimizer: Any) -> None:
        for parameter, state in optimizer.state.items():
            # An entry may belong to the optimizer as a whole, under a name of its own.
            is_ordinary = isinstance(state, dict) and hasattr(parameter, "dtype")
            moment = state.get("exp_avg") if is_ordinary else None
            if moment is not None and moment.dtype != parameter.dtype:
                rule = {"cast": {"match": "*.exp_avg*", "to": str(parameter.dtype)}}
                logger.warning(
                    "shardwright: %r keeps its moments as %s, and may refuse to step %s parameters "
                    "with them; the rule %s casts them",
                    *(self._name, moment.dtype, parameter.dtype, rule),
                )
                return

    def _bypass_cast(self, optimizer: Any, state: dict[str, Any]) -> dict[str, Any]:
        """PyTorch casts state to its parameter's dtype, unless it is keyed by the parameter."""
        placed = dict(state["state"])
        for group, own in zip(state["param_groups"], optimizer.param_groups, strict=False):
            counts_on_device = group.get("fused") or group.get("capturable")
            for key, parameter in zip(group["params"], own["params"], strict=False):
                if key in placed:
                    placed[parameter] = _place(placed.pop(key), parameter, counts_on_device)
        return state | {"state": placed}


def _is_on_meta(state: Any) -> bool:
    if isinstance(state, dict | list | tuple):
        return any(map(_is_on_meta, state.values() if isinstance(state, dict) else state))
    return getattr(state, "is_meta", False) is True


def _new_adagrad_state(optimizer: Any, parameter: Any) -> dict[str, Any]:
    """What its constructor would have made, had the parameter had memory then."""
    from ._torch_tensors import empty_like

    start = optimizer.defaults["initial_accumulator_value"]
    dtype = optimizer.state[parameter]["step"].dtype
    total = empty_like(parameter).fill_(complex(start, start) if parameter.is_complex() else start)
    return {"step": sys.modules["torch"].zeros((), dtype=dtype, device="cpu"), "sum": total}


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


def _names_of(parameters: list[Any], owners: Owners) -> tuple[str, list[str]] | None:
    """Whatever the order of the state's keys. The model "" stands for loose tensors too."""
    if not parameters or not all(id(parameter) in owners for parameter in parameters):
        return None
    found = [owners[id(parameter)] for parameter in parameters]

    def outermost(names: dict[str, str], models: Any) -> str:
        return str(min(models, key=lambda model: (model == "", -len(names[model]), model)))

    if common := set(found[0]).intersection(*found):
        model = outermost(found[0], common)
        return model, [names[model] for names in found]
    chosen = [(outermost(names, names), names) for names in found]
    return "", [f"{model}.{names[model]}" if model else names[model] for model, names in chosen]


def _namings_by_live_models(parameters: list[Any]) -> list[tuple[list[str], list[str]]]:
    """For an optimizer that is loaded without its model: how this process's modules name them.

    Each naming is in the optimizer's order, and then in the module's. A parameter does not know its
    module, so only the garbage collector's list can tell.
    """
    module_type = sys.modules["torch"].nn.Module
    wanted = [id(parameter) for parameter in parameters]
    namings: list[dict[int, str]] = []
    longest: dict[int, str] = {}
    for module in gc.get_objects():
        if not issubclass(type(module), module_type) or "_modules" not in vars(module):
            continue
        try:
            names = {id(p): name for name, p in module_type.named_parameters(module)}
        except (AttributeError, ValueError):  # It is half built, or lives in another process.
            continue
        if len(names) >= len(wanted) and all(key in names for key in wanted):
            namings.append(names)
        longest.update(
            (k, name) for k, name in names.items() if len(name) > len(longest.get(k, ""))
        )
    if not namings:  # They may belong to several models.
        names_in_order = [longest[key] for key in wanted if key in longest]
        return [(names_in_order, names_in_order)] if len(names_in_order) == len(wanted) else []
    own = set(wanted)
    return [
        ([names[key] for key in wanted], [name for key, name in names.items() if key in own])
        for names in namings
    ]


def _with_keys(state: dict[str, Any], old: list[Any], new: list[Any], name: str) -> dict[str, Any]:
    if old == new:
        return state
    key_for = dict(zip(old, new, strict=True))
    groups = [
        group | {"params": [key_for.get(key, key) for key in group["params"]]}
        for group in state["param_groups"]
    ]
    if (unlisted := state["state"].keys() - key_for.keys()) and (twins := unlisted & set(new)):
        raise UsageError(
            f"{name!r} has both a parameter and an entry of its own that are called "
            f"{twins.pop()!r}; pass its state_dict() instead"
        )
    by_key = {key_for.get(key, key): item for key, item in state["state"].items()}
    return state | {"state": by_key, "param_groups": groups}
