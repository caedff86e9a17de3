"""Reads a file that a command line names. It imports little, so that `tw` starts quickly."""

import sys

from ..schemas.errors import BadInput


def read_input(path: str, limit: int) -> bytes:
    """Reads a file, or standard input for `-`. Returns `limit` + 1 bytes if it is too long."""
    try:
        if path == "-":
            return sys.stdin.buffer.read(limit + 1)
        with open(path, "rb") as file:
            return file.read(limit + 1)
    except OSError as error:
        raise BadInput(f"{path}: cannot be read: {error.strerror}") from None


def input_name(path: str) -> str:
    return "<stdin>" if path == "-" else path
