"""The exceptions. The binding raises them by name, for the library's errors of the same names."""

import sys


class Error(Exception):
    """The base of Shardwright's exceptions. In a collective call, every rank gets the error."""


class IoError(Error, OSError):
    """A file could not be found, read or written."""


class FormatError(Error):
    """A checkpoint is damaged, or holds something that is not supported."""


class PolicyError(Error):
    """A policy is not valid, or one of its rules does not apply."""


class MismatchError(Error):
    """The checkpoint does not fit the target."""


class UsageError(Error):
    """A call's arguments are wrong, or its state holds something that is not supported."""


class Cancelled(BaseException):
    """Unwinds a hook on one rank after another rank has failed. No caller sees it."""


class Unsupported(Exception):
    """Why a value cannot be used, worded to follow its name: "is on the meta device".

    The code that knows the name turns it into a UsageError. No caller sees it.
    """


def add_note(error: Exception, note: str) -> None:
    """Python 3.10 has no notes, so there it becomes part of the message."""
    if sys.version_info >= (3, 11):
        error.add_note(note)
    elif error.args and isinstance(error.args[-1], str):
        error.args = (*error.args[:-1], f"{error.args[-1]}\n{note}")
    else:
        error.args = (*error.args, note)
