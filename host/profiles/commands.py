"""Runs the programs that a profile switch needs, such as mkfs and the reboot command."""

import subprocess
from pathlib import Path

from .kernel import ProfileError

_LONGEST_SECONDS = 1800


def run(
    *argv: str | Path, env: dict[str, str] | None = None, check: bool = True
) -> subprocess.CompletedProcess[str]:
    try:
        done = subprocess.run(
            argv,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_LONGEST_SECONDS,
        )
    except OSError as error:
        raise ProfileError(f"cannot run {argv[0]}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise ProfileError(f"{argv[0]} did not finish in {_LONGEST_SECONDS} s") from None
    if check and done.returncode:
        raise failure(done)
    return done


def failure(done: subprocess.CompletedProcess[str]) -> ProfileError:
    errors = " ".join(done.stderr.split())[-500:]
    return ProfileError(f"{done.args[0]} exited with {done.returncode}{errors and ': '}{errors}")
