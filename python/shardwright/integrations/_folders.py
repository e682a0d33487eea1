"""Looks into a framework's folder of checkpoints, and tidies it, on a disk or in a bucket.

It goes through fsspec, which comes with PyTorch. No checkpoint is read or written this way.
"""

import os
import re
from collections.abc import Callable, Collection
from typing import Any

import fsspec

from .._errors import UsageError


def is_url(path: str) -> bool:
    return "://" in path


def require_writable(path: str) -> None:
    """Says at the start of a run what its first save would say much later."""
    if is_url(path) and not path.startswith("s3://"):
        raise UsageError(f"{path}: checkpoints can go to a local path or to an s3:// URL")


def file_system(path: str) -> Any:
    if not is_url(path):
        return fsspec.filesystem("file")
    try:
        # Saves do not go through fsspec, so a listing that it remembers would miss them.
        return fsspec.filesystem(path.partition("://")[0], use_listings_cache=False)
    except ImportError as error:
        raise UsageError(f"{path}: listing checkpoints there needs a package: {error}") from error


def inside(folder: str, name: str) -> str:
    return f"{folder.rstrip('/')}/{name}"


def names_in(folder: str) -> list[str]:
    """Nothing if there is no such folder. A listing that fails is an error, and never empty."""
    files = file_system(folder)
    try:
        paths = files.ls(folder, detail=False)
    except (FileNotFoundError, NotADirectoryError):
        return []
    own = files._strip_protocol(folder).rstrip("/")
    return sorted(p.rstrip("/").rpartition("/")[2] for p in paths if p.rstrip("/") != own)


def steps_in(folder: str, prefix: str) -> dict[int, str]:
    """The paths of what is named as a step, whole or not, by number and with the newest first."""
    found = (re.fullmatch(rf"{prefix}(0|[1-9]\d*)", name) for name in names_in(folder))
    steps = {int(match[1]): inside(folder, match[0]) for match in found if match}
    return dict(sorted(steps.items(), reverse=True))


def remove(path: str, marks: Collection[str] = ()) -> None:
    """Removes a checkpoint. Its `marks` go first, so what a kill leaves is not taken for one."""
    files = file_system(path)
    if not is_url(path) and files.islink(path):
        files.rm_file(path)
        return
    for name in set(marks).intersection(names_in(path)):
        files.rm_file(inside(path, name))
    if files.exists(path):
        files.rm(path, recursive=True)


def set_aside(path: str, marks: Collection[str]) -> str:
    """Gives a checkpoint a name that no run looks for, and returns that."""
    files, aside = file_system(path), f"{path}.aside-{os.urandom(4).hex()}"
    if not is_url(path):
        files.mv(path, aside)
        return aside
    # A bucket has no rename, so the copy is whole before the original stops being a checkpoint.
    files.copy(f"{path}/", f"{aside}/", recursive=True)
    remove(path, marks)
    return aside


def prune(
    folder: str,
    prefix: str,
    marks: Collection[str],
    *,
    step: int,
    keep: int,
    is_spared: Callable[[int], bool],
) -> None:
    """Removes the steps before `step`, except for the spared ones and the newest `keep` of all.

    `step` must be whole. A step is whole if it has a file of one of the names in `marks`. Later
    steps are those of a run that has since gone back, and neither count nor go.
    """
    for number, path in steps_in(folder, prefix).items():
        if number > step:
            continue
        if number == step or (keep > 0 and not set(marks).isdisjoint(names_in(path))):
            keep -= 1
        elif not is_spared(number):
            remove(path, marks)
