"""Counts the values in JSON without parsing it.

Parsing holds Python's global lock, and its cost follows the number of values and not of bytes: five
million empty lists fit in 15 MB, and would stop a server for seconds.
"""

from ..schemas.errors import BadInput

MAX_VALUES = 300_000
_SLICE = 256 * 1024


class ValueCounter:
    """Takes a text in pieces, and raises `BadInput` as soon as it has too many values."""

    def __init__(self) -> None:
        self.values = 0
        self._in_string = False
        # A backslash at the end of the last piece, which escapes the next byte.
        self._escape = b""

    def add(self, piece: bytes) -> None:
        for start in range(0, len(piece), _SLICE):
            text = (self._escape + piece[start : start + _SLICE]).replace(b"\\\\", b"")
            self._escape = b"\\" * text.endswith(b"\\")
            parts = text.replace(b'\\"', b"").split(b'"')
            outside = b"".join(parts[self._in_string :: 2])
            self._in_string ^= len(parts) % 2 == 0
            # Only UTF-16 and UTF-32 have NUL bytes. Their strings cannot be told apart in this way.
            self.values += sum(map(outside.count, b",[{")) + text.count(0)
            if self.values > MAX_VALUES:
                raise BadInput(f"the JSON has more than {MAX_VALUES:,} values: send it in parts")
