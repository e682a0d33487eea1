"""Turns symbols into steps: each is what one rule does to a few tensors, by their names."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from .symbols import Operation, Symbol, Untranslatable

# In a step of `stack` or `unstack`, the component that numbers the parts.
NUMBER = "{n}"
_IN_PLACE = ("permute", "reshape", "slice", "pad")


class Step(NamedTuple):
    rule: str
    settings: dict[str, Any]
    inputs: Sequence[str]
    outputs: Sequence[str] = ()


class Steps:
    """The steps that make `results`, by their names, from the stored tensors called `stored`.

    Attributes:
        stages: Lists of steps. Those of one list touch different tensors, and follow the list
            before. The last list has only renames, which apply at once.
        names: Every name that a tensor has at some point.
        used: The stored tensors that the results are made of.
    """

    def __init__(self, results: Mapping[str, Symbol], stored: Collection[str]) -> None:
        self.names = {*stored, *results}
        self.used: set[str] = set()
        self._stored = stored
        self._stages: defaultdict[int, list[Step]] = defaultdict(list)
        # By the id of a symbol: how often it is still to be used, and one result that it is.
        self._uses = Counter(map(id, results.values()))
        self._result_name = {id(symbol): name for name, symbol in results.items()}
        # By the id of a symbol that has been made: its name, and the first stage that may use it.
        self._made: dict[int, tuple[str, int]] = {}
        self._working_names = Counter[str]()
        operations: dict[Operation, str] = {}
        for name, symbol in results.items():
            self._collect(symbol, name, operations)
        for operation, result in operations.items():
            self._add(operation, result)
        renames = []
        for name, symbol in results.items():
            if (present := self._take(symbol, name)[0]) != name:
                renames.append(Step("rename", {}, [present], [name]))
        self.stages = [*(self._stages[stage] for stage in sorted(self._stages)), renames]

    def _collect(self, symbol: Symbol, result: str, operations: dict[Operation, str]) -> None:
        """Lists the operations behind a symbol, inputs first, each with a result that needs it."""
        operation = symbol.operation
        if symbol.source is not None:
            self.used.add(symbol.source)
        if operation is None or operation in operations:
            return
        if operation.rule == "zeros":
            raise Untranslatable(f"{result!r} has zeros elsewhere than at its end")
        for one in operation.inputs:
            self._uses[id(one)] += 1
            self._collect(one, result, operations)
        operations[operation] = result

    def _working_name(self, result: str) -> str:
        self._working_names[result] += 1
        self.names.add(name := f"{result}~{self._working_names[result]}")
        return name

    def _take(self, symbol: Symbol, result: str) -> tuple[str, int]:
        """A name to use up, and the stage from which it exists. A later use keeps the first."""
        name, stage = self._made.get(id(symbol)) or (str(symbol.source), 0)
        self._uses[id(symbol)] -= 1
        if self._uses[id(symbol)] == 0:
            return name, stage
        self._stages[stage].append(Step("tie", {}, [name], [copy := self._working_name(result)]))
        self._made[id(symbol)] = name, stage + 1
        return copy, stage + 1

    def _free_result_name(self, symbol: Symbol) -> str | None:
        """The name of the result, if the symbol is nothing else and can have that name at once."""
        name = self._result_name.get(id(symbol))
        return name if self._uses[id(symbol)] == 1 and name not in self._stored else None

    def _add(self, operation: Operation, result: str) -> None:
        taken = [self._take(one, result) for one in operation.inputs]
        inputs, stage = [name for name, _ in taken], max(stage for _, stage in taken)
        rule, settings = operation.rule, dict(operation.settings)
        if "parts" in settings:
            unit = math.gcd(*settings["parts"])
            settings["parts"] = [part // unit for part in settings["parts"]]
        free = [self._free_result_name(one) for one in operation.outputs]
        if rule in _IN_PLACE:
            outputs, written = inputs, []
        elif rule == "unstack":
            written = [self._numbered(free) or f"{self._working_name(result)}.{NUMBER}"]
            outputs = [written[0].replace(NUMBER, str(i)) for i in range(len(free))]
        else:
            outputs = written = [name or self._working_name(result) for name in free]
        if rule == "stack":
            if (pattern := self._numbered(inputs)) is None:
                pattern = f"{self._working_name(result)}.{NUMBER}"
                for i, name in enumerate(inputs):
                    self.names.add(new := pattern.replace(NUMBER, str(i)))
                    self._stages[stage].append(Step("rename", {}, [name], [new]))
                stage += 1
            inputs = [pattern]
        self._stages[stage].append(Step(rule, settings, inputs, written))
        self.names.update(outputs)
        for symbol, name in zip(operation.outputs, outputs, strict=True):
            self._made[id(symbol)] = name, stage + 1
            if self._uses[id(symbol)] == 0:
                self._stages[stage + 1].append(Step("drop", {}, [name]))

    def _numbered(self, names: Sequence[str | None]) -> str | None:
        """A pattern with NUMBER, if the names count from 0 there and no other name goes on."""
        if len(names) < 2 or names[0] is None:
            return None
        parts = names[0].split(".")
        for at in (at for at, part in enumerate(parts) if part == "0"):
            pattern = ".".join([*parts[:at], NUMBER, *parts[at + 1 :]])
            if all(name == pattern.replace(NUMBER, str(i)) for i, name in enumerate(names)):
                goes_on = pattern.replace(NUMBER, str(len(names))) in self.names
                return None if goes_on else pattern
        return None
