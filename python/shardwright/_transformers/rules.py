"""Writes steps as a policy, in which steps that differ only in their numbers are one rule.

A rule takes a pass over all names, so one for each layer and expert would be slow, and too many.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from .steps import NUMBER, Step
from .symbols import Untranslatable

# What messages call such a policy.
ORIGIN = "Transformers' conversion"
_LABELS = "ijklmopqrstuvwxyz"
# The names of one step, each as its components.
Row = list[list[str]]
# A component of one of those names: the name's position, and the component's.
Column = tuple[int, int]


def _is_number(part: str) -> bool:
    return part.isascii() and part.isdigit()


def _can_be_spelled(name: str) -> bool:
    return not any(sign in name.replace(NUMBER, "") for sign in "*{}")


def _outline(parts: Iterable[str]) -> tuple[str | None, ...]:
    return tuple(None if _is_number(part) else part for part in parts)


class Patterns:
    """Finds patterns that match some of `names`, and none of the others."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_outline: defaultdict[Any, list[list[str]]] = defaultdict(list)
        for name in names:
            self._by_outline[_outline(parts := name.split("."))].append(parts)

    def covering(self, names: Iterable[str]) -> list[str]:
        return [found[0] for found in self.for_rows([[name] for name in names], inputs=1)]

    def for_rows(self, rows: Iterable[Sequence[str]], inputs: int) -> Iterator[list[str]]:
        """Each row has the names of one step, of which the first `inputs` are to be matched."""
        alike = defaultdict(list)
        for names in rows:
            for name in names:
                if not _can_be_spelled(name):
                    raise Untranslatable(f"no pattern can spell the name {name!r}")
            row = [name.split(".") for name in names]
            alike[tuple(map(_outline, row))].append(row)
        for group in alike.values():
            yield from self._generalise(group, inputs)

    def _generalise(self, rows: list[Row], inputs: int) -> Iterator[list[str]]:
        """Gives each number that varies a label. Where that is wrong, it divides the rows."""
        # Columns that have the same number in every row share a label.
        labels: defaultdict[tuple[str, ...], list[Column]] = defaultdict(list)
        for n, parts in enumerate(rows[0]):
            for at in (at for at, part in enumerate(parts) if _is_number(part)):
                if len(set(values := tuple(row[n][at] for row in rows))) > 1:
                    labels[values].append((n, at))
        patterns = [list(parts) for parts in rows[0]]
        for label, columns in zip(_LABELS, labels.values(), strict=False):
            for n, at in columns:
                patterns[n][at] = f"{{{label}}}"
        # A label must stand once in every name.
        everywhere = list(range(len(patterns)))
        unfit = [v for v, columns in labels.items() if [n for n, _ in columns] != everywhere]
        if not unfit and (other := self._other_match(rows, patterns[:inputs])):
            if not labels:
                raise Untranslatable(f"no pattern tells {'.'.join(other)!r} from its neighbours")
            unfit = [v for v in labels if set(v).isdisjoint(other)] or list(labels)
        if not unfit:
            yield [".".join(parts) for parts in patterns]
            return
        divided = defaultdict(list)
        for value, row in zip(min(unfit, key=lambda values: len(set(values))), rows, strict=True):
            divided[value].append(row)
        for group in divided.values():
            yield from self._generalise(group, inputs)

    def _other_match(self, rows: list[Row], patterns: Row) -> list[str] | None:
        """A name that one of the patterns would match by mistake, if there is one."""
        for n, pattern in enumerate(patterns):
            labelled = [at for at, p in enumerate(pattern) if p.startswith("{") and p != NUMBER]
            if not labelled:
                continue
            own = {tuple(row[n][at] for at in labelled) for row in rows}
            fixed = [(at, part) for at, part in enumerate(pattern) if _is_number(part)]
            shape = [None if part == NUMBER or _is_number(part) else part for part in pattern]
            for outline, names in self._by_outline.items():
                if len(outline) != len(pattern) or any(
                    part != shape[at] and at not in labelled for at, part in enumerate(outline)
                ):
                    continue
                for name in names:
                    is_own = tuple([name[at] for at in labelled]) in own
                    if not is_own and all(name[at] == part for at, part in fixed):
                        return name
        return None


def rules_of(steps: Sequence[Step], patterns: Patterns) -> list[dict[str, Any]]:
    """The rules for one stage."""
    kinds = defaultdict(list)
    for step in steps:
        kinds[step.rule, json.dumps(step.settings), len(step.inputs)].append(step)
    rules: list[dict[str, Any]] = []
    for (rule, _, count), alike in kinds.items():
        rows, settings = [[*step.inputs, *step.outputs] for step in alike], alike[0].settings
        if rule == "rename":
            rules.append({rule: list(_renamings(rows, patterns))})
            continue
        found = list(patterns.for_rows(rows, count))
        if rule == "drop":
            rules.append({rule: [names[0] for names in found], "only": "forward"})
        elif not alike[0].outputs:
            rules.append({rule: {"match": _one_or_all([names[0] for names in found]), **settings}})
        else:
            for names in found:
                ends = {"from": _one_or_all(names[:count]), "to": _one_or_all(names[count:])}
                rules.append({rule: ends | settings})
    return rules


def _renamings(pairs: list[list[str]], patterns: Patterns) -> Iterator[dict[str, str]]:
    """Some models are saved with a `*` in a name, which only a regex can stand for."""
    plain = [pair for pair in pairs if all(map(_can_be_spelled, pair))]
    yield from ({"from": old, "to": new} for old, new in patterns.for_rows(plain, inputs=1))
    for old, new in (pair for pair in pairs if not all(map(_can_be_spelled, pair))):
        yield {"regex": f"^{re.escape(old)}$", "to": new.replace("\\", "\\\\").replace("$", "$$")}


def _one_or_all(names: list[str]) -> str | list[str]:
    return names[0] if len(names) == 1 else names


def as_yaml(rules: list[dict[str, Any]], **lists: list[str]) -> str:
    """A policy with these rules, and with these other keys where they are not empty."""
    lines = ["rules:" if rules else "rules: []"]
    for rule in rules:
        for position, (key, value) in enumerate(rule.items()):
            start = f"  {' ' if position else '-'} {key}:"
            if isinstance(value, list):
                lines += [start, *(f"      - {_flow(item)}" for item in value)]
            elif isinstance(value, dict):
                lines += [start, *(f"      {k}: {_flow(item)}" for k, item in value.items())]
            else:
                lines.append(f"{start} {value}")
    for key, patterns in lists.items():
        if patterns:
            lines += [f"{key}:", *(f"  - {_flow(pattern)}" for pattern in patterns)]
    return "\n".join(lines) + "\n"


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_flow(item)}" for key, item in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)
