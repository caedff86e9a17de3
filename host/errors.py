"""Errors that the agent shows to a task's owner."""

import errno

from ..schemas.errors import Refusal


class SetupError(Exception):
    """A task cannot be prepared or started. Its owner sees the text, so leave secrets out."""


def describe(error: BaseException) -> str:
    """Formats an error as part of a sentence for the task's owner."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "the host's disk is full"
    if isinstance(error, SetupError | OSError | Refusal) and str(error):
        return str(error)[:1500]
    return f"{type(error).__name__}: {error}".removesuffix(": ")[:1500]
