class Error(Exception):
    """Any failure of Shardwright's. In a collective call, every rank gets it."""


class IoError(Error, OSError):
    """A file could not be found, read or written."""


class FormatError(Error):
    """A checkpoint is damaged, or holds something that is not supported."""


class PolicyError(Error):
    """A policy is not valid, or one of its rules does not apply."""


class MismatchError(Error):
    """The checkpoint does not fit the target."""


class UsageError(Error):
    """The call's arguments are wrong."""


class Cancelled(BaseException):
    """Unwinds a hook on one rank after another rank has failed. No caller sees it."""
