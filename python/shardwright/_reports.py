"""What calls return. docs/library.md explains the fields."""

import logging
from dataclasses import dataclass
from typing import Any, NamedTuple

logger = logging.getLogger("shardwright")


class Match(NamedTuple):
    name: str
    saved_name: str


class Resize(NamedTuple):
    name: str
    old_shape: tuple[int, ...]
    new_shape: tuple[int, ...]


class Cast(NamedTuple):
    name: str
    saved_dtype: str
    dtype: str
    narrows: bool


@dataclass(frozen=True)
class RankCost:
    bytes_needed: int
    bytes_read: int
    bytes_unverified: int
    reads: int
    files_opened: int
    seconds: float
    bytes_sent: int
    bytes_received: int


@dataclass(frozen=True, repr=False)
class LoadReport:
    format: str
    tensors: int
    through_wrappers: list[Match]
    through_rules: list[Match]
    resized: list[Resize]
    cast: list[Cast]
    kept: list[str]
    missing: list[str]
    unexpected: list[str]
    unused: list[str]
    warnings: list[str]
    ranks: list[RankCost]
    read: str
    transports: list[str]

    def __repr__(self) -> str:
        counts = [f"{len(v)} {k}" for k, v in vars(self).items() if isinstance(v, list) and v]
        return f"<LoadReport: {self.tensors} tensors from {self.format}, {', '.join(counts)}>"


@dataclass(frozen=True)
class SaveReport:
    format: str
    tensors: int
    files: int
    bytes_written: int
    seconds: float
    stall_seconds: float
    reused_plan: bool
    differing_buffers: list[str]
    warnings: list[str]


@dataclass(frozen=True)
class Difference:
    name: str
    description: str


def load_report(fields: dict[str, Any], rank: int) -> LoadReport:
    rows = {
        "through_wrappers": Match,
        "through_rules": Match,
        "resized": Resize,
        "cast": Cast,
        "ranks": RankCost,
    }
    _warn(fields, rank)
    fields.update((key, [make(*row) for row in fields[key]]) for key, make in rows.items())
    return LoadReport(**fields)


def save_report(fields: dict[str, Any], rank: int) -> SaveReport:
    _warn(fields, rank)
    return SaveReport(**fields)


def log_warning(warning: str) -> None:
    logger.warning("shardwright: %s", warning)


def _warn(fields: dict[str, Any], rank: int) -> None:
    if rank == 0:
        for warning in fields["warnings"]:
            log_warning(warning)
