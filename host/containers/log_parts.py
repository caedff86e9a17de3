"""Keeps the older parts of a container's log.

At the size limit conmon replaces the log with an empty file, which caps it even while the agent is
down. A second name for the file keeps what was replaced, until the agent files it as `.1`.
"""

import contextlib
import itertools
import os
from pathlib import Path

from ...schemas.task import Logs
from ..driver import LOG_NAME

SPARE_NAME = f".{LOG_NAME}.spare"


def keep_parts(log: Path, limits: Logs) -> None:
    spare = log.with_name(SPARE_NAME)
    # A full disk must not end the watch on the task.
    with contextlib.suppress(OSError):
        if spare.exists() and not (log.exists() and spare.samefile(log)):
            names = [spare, *(log.with_name(f"{log.name}.{n}") for n in range(1, limits.max_files))]
            names[-1].unlink(missing_ok=True)
            for newer, older in reversed(list(itertools.pairwise(names))):
                if newer.exists():
                    newer.rename(older)
        if not spare.exists():
            os.link(log, spare)


def begin_run(log: Path, limits: Logs) -> None:
    """conmon counts only its own bytes, so a task that keeps crashing would pass the limit."""
    keep_parts(log, limits)
    if log.exists() and log.stat().st_size >= limits.max_size:
        log.unlink()
    log.touch(mode=0o600)
    keep_parts(log, limits)


def end_run(log: Path, limits: Logs) -> None:
    keep_parts(log, limits)
    log.with_name(SPARE_NAME).unlink(missing_ok=True)
