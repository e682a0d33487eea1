"""What calls return, and the logger that gets their warnings.

The binding builds these classes, in binding/reports.cpp.
"""

import logging
from dataclasses import dataclass
from typing import NamedTuple

logger = logging.getLogger("shardwright")


class Match(NamedTuple):
    """A value that was loaded from another name.

    Attributes:
        name: Its name in the target.
        saved_name: Its name in the checkpoint.
    """

    name: str
    saved_name: str


class Resize(NamedTuple):
    """A tensor of the target that took the saved shape.

    Attributes:
        name: Its name in the target.
        old_shape: Its shape before the load.
        new_shape: Its shape after the load.
    """

    name: str
    old_shape: tuple[int, ...]
    new_shape: tuple[int, ...]


class Cast(NamedTuple):
    """A tensor whose dtype changed on the way.

    Attributes:
        name: Its name in the target.
        saved_dtype: Its dtype in the checkpoint, such as `"float32"`.
        dtype: The dtype that it was given.
        narrows: Whether values may have been rounded.
    """

    name: str
    saved_dtype: str
    dtype: str
    narrows: bool


@dataclass(frozen=True)
class RankCost:
    """What a load cost one rank.

    Attributes:
        bytes_needed: The stored bytes of the elements that the rank wanted.
        bytes_read: The bytes that it fetched from files, for itself or for others.
        bytes_unverified: The payload among those that no checksum covered.
        reads: How many read requests it made.
        files_opened: How many files its payload came from.
        seconds: The time from opening the checkpoint to the rank's last byte.
        bytes_sent: The payload that it passed on to other ranks.
        bytes_received: The payload that other ranks passed on to it.
    """

    bytes_needed: int
    bytes_read: int
    bytes_unverified: int
    reads: int
    files_opened: int
    seconds: float
    bytes_sent: int
    bytes_received: int


@dataclass(frozen=True)
class ByteOrigins:
    """Where the bytes of a `Checkpointer`'s resume came from, summed over all ranks.

    Attributes:
        own_host: The local steps on the disk of the rank's own host.
        other_hosts: Those on other hosts' disks.
        run_folder: The run folder.
    """

    own_host: int
    other_hosts: int
    run_folder: int


@dataclass(frozen=True, repr=False)
class LoadReport:
    """What a load did.

    The lists of names describe this rank's target, except `unexpected` and `unused`, which are
    the same on every rank.

    Attributes:
        format: The checkpoint's format.
        tensors: How many tensor names were loaded.
        through_wrappers: What was matched by adding or removing wrappers such as `module.`.
        through_rules: What was matched under a name that a rule gave.
        resized: The tensors that took the saved shape.
        cast: The tensors whose dtype changed.
        kept: The names that were left as they were, by the policy's `keep`.
        missing: The names that the checkpoint lacks, where that was allowed.
        unexpected: The saved names that no rank wanted, where the policy allowed that.
        unused: What the checkpoint holds beside what the target names.
        warnings: Sentences for a person. Rank 0 has those of all ranks, and logs them to the
            logger `shardwright`.
        ranks: What the load cost each rank. It is empty in a group of over 64 ranks.
        read: The read mode that was taken: `"direct"` or `"shared"`.
        transports: What carried payload between ranks: any of `"mpi"`, `"tcp"` and `"nccl"`.
        own: What the load cost this rank.
        total: The sums over all ranks, and the seconds of the slowest.
        dequantized: The checkpoint's weights that were dequantised.
        merged: Those that an adapter was merged into.
        origins: Which tier the bytes came from. All zero unless the load resumed a step of a run.
    """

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
    own: RankCost
    total: RankCost
    dequantized: list[str]
    merged: list[str]
    origins: ByteOrigins

    def __repr__(self) -> str:
        counts = [f"{len(v)} {k}" for k, v in vars(self).items() if isinstance(v, list) and v]
        return f"<LoadReport: {self.tensors} tensors from {self.format}, {', '.join(counts)}>"


@dataclass(frozen=True)
class SaveReport:
    """What a save did. It is the same on every rank, apart from the times.

    Attributes:
        format: The format that was written.
        tensors: How many tensor names were written.
        files: How many files hold payload.
        bytes_written: The bytes that all ranks wrote.
        seconds: How long the save took.
        stall_seconds: For how many of those seconds it kept its caller waiting.
        reused_plan: Whether the state had the structure of the group's last save.
        differing_buffers: The buffers that differed between ranks. The lowest rank's were saved.
        warnings: Sentences for a person. Rank 0 logs them to the logger `shardwright`.
        dequantized: The weights that the policy dequantised.
        bytes_resumed: Of the bytes written, those that an interrupted `average` had left.
        averaged: The paths of the checkpoints that `average` took, in the order of their weights.
    """

    format: str
    tensors: int
    files: int
    bytes_written: int
    seconds: float
    stall_seconds: float
    reused_plan: bool
    differing_buffers: list[str]
    warnings: list[str]
    dequantized: list[str]
    bytes_resumed: int
    averaged: list[str]


@dataclass(frozen=True)
class Difference:
    """One way in which the two sides of a `diff` differ.

    Attributes:
        name: The name of the tensor or value.
        description: A sentence that says how it differs.
    """

    name: str
    description: str


def log_warning(warning: str) -> None:
    logger.warning("shardwright: %s", warning)


def log_warnings(report: LoadReport | SaveReport, rank: int) -> None:
    """Rank 0 logs for all ranks."""
    for warning in report.warnings if rank == 0 else ():
        log_warning(warning)
