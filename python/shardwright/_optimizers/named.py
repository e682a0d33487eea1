"""An optimizer's state by parameter name, where PyTorch has it by position."""

from functools import partial
from typing import Any

import torch

from .. import _core
from .. import _torch_internals as internals
from .._errors import MismatchError, Unsupported, UsageError
from .._models.live import parameter_namings
from .._models.parted import wire_of_parts
from .._reports import logger
from .._tensors.pytorch import empty_like, plain_stand_in
from .._values.trees import join, leaves
from .partitioned import Ordinary, as_ordinary
from .recognition import innermost, is_optimizer_state
from .splitting import GroupSplitter
from .subclass_state import SubclassState

# By the id of a parameter, its name in each model that has it. The model "" is the whole state.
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


class NamedOptimizer:
    """Has an optimizer's `state` dict with names for keys, and installs one of that form."""

    def __init__(
        self, optimizer: Any, name: str, owners: Owners, flattened: dict[int, Any]
    ) -> None:
        """`flattened` is what the state's models know of FSDP1, as in Unflattened."""
        self._ordinary = as_ordinary(optimizer, name, flattened, owners)
        self._optimizer = self._ordinary.optimizer
        self._name = name
        self._parameters = self._ordinary.parameters
        self.state = self._ordinary.state_dict()
        groups = self.state["param_groups"] if is_optimizer_state(self.state) else ()
        self._keys = [key for group in groups for key in group.get("params", ())]
        if len(set(self._keys)) != len(self._parameters):
            self._parameters, self._keys = [], []  # Its state dict has a form of its own.
        # The names are relative to the model, which is None if they are only positions.
        found = _names_of(self._parameters, owners)
        self._model = found[0] if found else None
        self._names: list[Any] = found[1] if found else self._keys
        self.state = _with_keys(self.state, self._keys, self._names, name)
        by_name = dict(zip(self._names, self._parameters, strict=False))
        self._subclasses = SubclassState(innermost(self._optimizer), by_name)
        if self._parameters:
            self.state = self.state | {"state": self._subclasses.even_out(self.state["state"])}
        # The parameters whose state the checkpoint must have, since their own has no data.
        self._needing_state: list[Any] = []

    def prepare_for_load(self, tensors: Any) -> list[tuple[str, Any]]:
        """Readies `state` to be a target. Returns its attributes, which say how to load it.

        `tensors` gives the handle of a parameter, like which the engine makes any missing state.
        """
        worker = innermost(self._optimizer)
        attributes: list[tuple[str, Any]] = []
        if self._has_own_loader():
            attributes.append((_core.GAINS_VALUES, True))
        if not self._parameters:
            return attributes
        # A lazy parameter has no shape until its module is loaded.
        is_lazy = torch.nn.parameter.is_lazy
        try:
            models = [p if is_lazy(p) else plain_stand_in(p) for p in self._parameters]
        except Unsupported as reason:
            raise UsageError(f"a parameter of {self._name!r} {reason}") from None
        handles = [None if is_lazy(p) else tensors.describe(p, self._name) for p in models]
        if self.state["state"]:
            self._replace_meta_state(worker)
        is_known = type(worker).__module__.startswith("torch.optim.")
        required = _REQUIRED_STATE.get(type(worker).__name__, []) if is_known else []
        attributes.append((_core.PARAMETERS, ("list", handles)))
        attributes.append((_core.REQUIRED_STATE, ("list", required)))
        attributes.append((_core.HELD_ELSEWHERE, ("list", self._ordinary.elsewhere)))
        frozen = [i for i, p in enumerate(self._parameters) if not getattr(p, "requires_grad", 1)]
        attributes.append((_core.FROZEN, ("list", frozen)))
        # The engine does not keep this alive.
        self._maker = partial(_make_subclass, self._subclasses, tensors, self._name, self._names)
        attributes.append((_core.SUBCLASS_MAKER, _core.subclass_maker(self._maker)))
        # Parameters that neither the state's modules nor the optimizer name may have other modules.
        namings = []
        if self._model is not None:
            attributes.append((_core.MODEL, self._model))
        elif not all("param_names" in group for group in self._optimizer.param_groups):
            namings = parameter_namings(self._parameters)
        wires = [("list", [("list", names) for names in naming]) for naming in namings]
        return [*attributes, (_core.PARAMETER_NAMES, ("list", wires))]

    def splitter(self) -> GroupSplitter | None:
        """None unless it has one group, and is so ordinary that this can be made into several."""
        worker = innermost(self._optimizer)
        is_ordinary = type(self._ordinary) is Ordinary and not internals.load_hooks_of(worker)
        if not is_ordinary or not self._parameters or len(worker.param_groups) != 1:
            return None
        return GroupSplitter(worker, dict(zip(self._names, self._parameters, strict=True)))

    def _has_own_loader(self) -> bool:
        """PyTorch's loader reads only "state" and "param_groups"; other code may want more keys."""
        worker, standard = innermost(self._optimizer), torch.optim.Optimizer.load_state_dict
        return bool(internals.load_hooks_of(worker)) or any(
            type(one).load_state_dict is not standard for one in (self._optimizer, worker)
        )

    def _replace_meta_state(self, worker: Any) -> None:
        """State on the meta device cannot be filled, so it is dropped, or for Adagrad made anew."""
        by_key = dict(self.state["state"])
        for key, parameter in zip(self._names, self._parameters, strict=True):
            if not any(getattr(leaf, "is_meta", False) is True for leaf in leaves(by_key.get(key))):
                continue
            if type(worker) is torch.optim.Adagrad:
                by_key[key] = _new_adagrad_state(worker, parameter)
            else:
                del by_key[key]
                self._needing_state.append(key)
        self.state = self.state | {"state": by_key}

    def install(self, state: dict[str, Any]) -> None:
        """Gives the optimizer a loaded state, through its own load_state_dict()."""
        if lacking := [key for key in self._needing_state if key not in state["state"]]:
            raise MismatchError(
                f"{self._name!r} has its state for {lacking[0]!r} on the meta device, and none was "
                "loaded in its place; make the optimizer after the model has been loaded"
            )
        if self._parameters:
            state = state | {"state": self._subclasses.restore(state["state"])}
        # Some optimizers insist that their rate stays a tensor, and others save it as a number.
        for group, own in (
            zip(state.get("param_groups", ()), self._optimizer.param_groups, strict=False)
            if self._parameters
            else ()
        ):
            if isinstance(own.get("lr"), torch.Tensor) and isinstance(group.get("lr"), float):
                group["lr"] = torch.full_like(own["lr"], group["lr"])
        self._load(self._ordinary.own_form(_with_keys(state, self._names, self._keys, self._name)))
        self._ordinary.finish()

    def _load(self, state: dict[str, Any]) -> None:
        worker = innermost(self._optimizer)
        if internals.load_hooks_of(worker) is None:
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
        """A pre-hook that keeps the saved dtypes.

        PyTorch casts state to its parameter's dtype, unless it is keyed by the parameter itself.
        """
        placed = dict(state["state"])
        for group, own in zip(state["param_groups"], optimizer.param_groups, strict=False):
            counts_on_device = group.get("fused") or group.get("capturable")
            for key, parameter in zip(group["params"], own["params"], strict=False):
                if key in placed:
                    placed[parameter] = _place(placed.pop(key), parameter, counts_on_device)
        return state | {"state": placed}


def _make_subclass(
    subclasses: SubclassState,
    tensors: Any,
    optimizer: str,
    keys: list[Any],
    position: int,
    part: str,
    saved_text: str,
) -> Any:
    """Called by the engine, with the last three arguments, as its SubclassMaker."""
    name = join(optimizer, f"state.{keys[position]}.{part}")
    try:
        made = subclasses.make(keys[position], part, saved_text)
    except Unsupported as reason:
        raise UsageError(f"{name!r} {reason}") from None
    return made if isinstance(made, str) else wire_of_parts(tensors.describe_each(made, name))


def _new_adagrad_state(optimizer: Any, parameter: Any) -> dict[str, Any]:
    """What Adagrad's constructor would have made, had the parameter had memory then."""
    start = optimizer.defaults["initial_accumulator_value"]
    dtype = optimizer.state[parameter]["step"].dtype
    total = empty_like(plain_stand_in(parameter))
    total.fill_(complex(start, start) if parameter.is_complex() else start)
    return {"step": torch.zeros((), dtype=dtype, device="cpu"), "sum": total}


def _place(state: Any, parameter: Any, counts_on_device: bool) -> Any:
    """Moves a parameter's state to the devices where PyTorch's loader would have put it."""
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
    """Chooses the model that names the parameters, and returns it with their names there.

    That is the outermost model which has them all, so the order of the state's keys does not
    matter. Failing that, the names are those in the whole state. None if a parameter has no name.
    """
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


def _with_keys(state: dict[str, Any], old: list[Any], new: list[Any], name: str) -> dict[str, Any]:
    """The state dict of the optimizer `name`, with its parameters' `old` keys changed to `new`."""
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
