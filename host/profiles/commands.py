"""Runs the programs that a profile switch needs, such as mkfs and the reboot command."""

import os
import signal
import subprocess
from pathlib import Path

from .kernel import ProfileError

_LONGEST_SECONDS = 1800


def run(
    *argv: str | Path, env: dict[str, str] | None = None, check: bool = True
) -> subprocess.CompletedProcess[str]:
    try:
        process = subprocess.Popen(
            argv,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        raise ProfileError(f"cannot run {argv[0]}: {error.strerror}") from None
    with process:
        try:
            output, errors = process.communicate(timeout=_LONGEST_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise ProfileError(f"{argv[0]} did not finish in {_LONGEST_SECONDS} s") from None
    done = subprocess.CompletedProcess(argv, process.returncode, output, errors)
    if check and done.returncode:
        raise failure(done)
    return done


def failure(done: subprocess.CompletedProcess[str]) -> ProfileError:
    errors = " ".join(done.stderr.split())[-500:]
    return ProfileError(f"{done.args[0]} exited with {done.returncode}{errors and ': '}{errors}")
