"""Rotates a container's log.

At the size limit, conmon replaces the log with an empty file. That caps the log even while the
agent is down, but discards the old output. So the agent keeps a hard link to the current log, and
renames the link to `output.log.1` once conmon has replaced the log.
"""

import contextlib
import itertools
import os
from pathlib import Path

from ...schemas.task import Logs
from ..driver import LOG_NAME

HARD_LINK_NAME = f".{LOG_NAME}.spare"


def keep_parts(log: Path, limits: Logs) -> None:
    link = log.with_name(HARD_LINK_NAME)
    # On a full disk, skip the rotation and keep watching the task.
    with contextlib.suppress(OSError):
        if link.exists() and not (log.exists() and link.samefile(log)):
            names = [link, *(log.with_name(f"{log.name}.{n}") for n in range(1, limits.max_files))]
            names[-1].unlink(missing_ok=True)
            for newer, older in reversed(list(itertools.pairwise(names))):
                if newer.exists():
                    newer.rename(older)
        if not link.exists():
            os.link(log, link)


def begin_run(log: Path, limits: Logs) -> None:
    """Rotates a full log first. conmon counts only the bytes that it wrote during one run."""
    keep_parts(log, limits)
    if log.exists() and log.stat().st_size >= limits.max_size:
        log.unlink()
    log.touch(mode=0o600)
    keep_parts(log, limits)


def end_run(log: Path, limits: Logs) -> None:
    keep_parts(log, limits)
    log.with_name(HARD_LINK_NAME).unlink(missing_ok=True)
