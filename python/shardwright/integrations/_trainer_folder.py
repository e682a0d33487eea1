"""The `checkpoint-N` folders of Transformers' Trainer: which are whole, and which ones stay."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .._errors import UsageError
from . import _folders
from ._saves import warn

PREFIX = "checkpoint-"
INDEX = "index.h5"
STATE = "trainer_state.json"
# The files that show a step to be whole. Transformers' own Trainer writes its state last.
MARKS = (INDEX, STATE)


def parent(path: str) -> str:
    return os.path.dirname(path.rstrip("/")) or "."


def is_whole(path: str) -> bool:
    return not set(MARKS).isdisjoint(_folders.names_in(path))


def newest_in(folder: str) -> str | None:
    unexplained = None
    for path in _folders.steps_in(folder, PREFIX).values():
        names = _folders.names_in(path)
        if not set(MARKS).isdisjoint(names):
            return path
        warn(f"{path} is passed over, since its save was never finished")
        if names and not any(name.startswith(".shardwright-") for name in names):
            unexplained = path
    if unexplained:
        raise UsageError(
            f"{unexplained}: has neither {INDEX} nor {STATE}, and there is no other checkpoint "
            "to go on from. To start afresh, move it away"
        )
    return None


def whole_one_for(path: str) -> str | None:
    """Transformers' get_last_checkpoint() also gives a folder whose save a kill has cut short."""
    if is_whole(path):
        return path
    newest = next(iter(_folders.steps_in(parent(path), PREFIX).values()), "")
    if os.path.basename(newest) != os.path.basename(path.rstrip("/")):
        raise ValueError(f"Can't find a valid checkpoint at {path}")
    return newest_in(parent(path))


def make_room(folder: str, step: int) -> None:
    """Callbacks expect the step's folder, where Transformers' own files must not mix with ours.

    Later steps are of a run that this one replaces, and a restart must not jump forward to them.
    """
    theirs = (STATE, ".safetensors", ".bin", ".pt", ".pth", "_fsdp_0")
    for number, path in _folders.steps_in(folder, PREFIX).items():
        names = _folders.names_in(path) if number >= step else []
        is_theirs = INDEX not in names and any(name.endswith(theirs) for name in names)
        if is_theirs or (number > step and INDEX in names):
            aside = _folders.set_aside(path, MARKS)
            warn(f"step {step} supersedes {path}, which is set aside as {aside}")
    if not _folders.is_url(folder):
        _folders.file_system(folder).makedirs(
            _folders.inside(folder, f"{PREFIX}{step}"), exist_ok=True
        )


def rotate(folder: str, step: int, limit: int, best: int | None) -> None:
    """The best checkpoint counts towards the limit, as it does for Transformers' own Trainer."""
    steps = _folders.steps_in(folder, PREFIX)
    newest = [n for n, path in steps.items() if n <= step and is_whole(path)][:limit]
    keep = limit - (best in steps and best not in newest)
    _folders.prune(folder, PREFIX, MARKS, step=step, keep=keep, is_spared=lambda n: n == best)


def keep_only(folder: str, best: int, last: int) -> None:
    steps = _folders.steps_in(folder, PREFIX)
    if best in steps and is_whole(steps.pop(best)):
        for path in (path for number, path in steps.items() if number <= last):
            _folders.remove(path, MARKS)


@contextmanager
def copied_to(destination: str) -> Iterator[str]:
    """A local folder for Transformers to write small files into."""
    files = _folders.file_system(destination)
    with tempfile.TemporaryDirectory() as folder:
        yield folder
        for file in filter(Path.is_file, Path(folder).rglob("*")):
            path = _folders.inside(destination, file.relative_to(folder).as_posix())
            if not _folders.is_url(path):
                files.makedirs(parent(path), exist_ok=True)
            files.put_file(str(file), path)


@contextmanager
def small_files_of(args: Any, updated: str = "") -> Iterator[None]:
    """Trainer takes `output_dir` for a local path, and would make a folder named `s3:`."""
    url = getattr(args, "output_dir", "")
    if not _folders.is_url(url):
        yield
        return
    with copied_to(url) as folder:
        if updated and args.should_save and updated in _folders.names_in(url):
            _folders.file_system(url).get_file(_folders.inside(url, updated), f"{folder}/{updated}")
        args.output_dir = folder
        try:
            yield
        finally:
            args.output_dir = url
