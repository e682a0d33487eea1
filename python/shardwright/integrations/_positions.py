"""Where a run goes on in an epoch's data, if its ranks or its batches have changed."""

from typing import Literal, get_args

from .._errors import MismatchError, UsageError
from ._saves import warn

ResumeData = Literal["exact", "approximate", "off"]


def checked(choice: ResumeData) -> ResumeData:
    if choice not in get_args(ResumeData):
        raise UsageError(f"resume_data= is one of {get_args(ResumeData)}, not {choice!r}")
    return choice


def doubt(choice: ResumeData, path: str, problem: str) -> None:
    """The position cannot be kept exactly. That is an error, unless the user has allowed it."""
    if choice == "exact":
        raise MismatchError(
            f"{path}: the position in the data cannot be kept: {problem}. To go on all the same, "
            'give the Trainer resume_data="approximate", which skips as many samples as the epoch '
            'had taken, or resume_data="off", which skips none. Some may then come twice in that '
            "epoch, or not at all"
        )
    if choice == "approximate":
        warn(f"{path}: the position in the data is approximate: {problem}")


def steps_after(choice: ResumeData, path: str, samples: int, per_step: int) -> int:
    """How many optimizer steps of `per_step` samples have taken the epoch's first `samples`."""
    if samples % per_step:
        doubt(
            choice,
            path,
            f"the epoch had taken {samples} samples, and a step now takes {per_step}. Choose the "
            f"batch size and the accumulation so that a step's samples divide {samples}",
        )
    return samples // per_step
