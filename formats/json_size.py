"""Counts the values in JSON without parsing it.

Parsing holds Python's global lock, and its cost follows the number of values and not of bytes: five
million empty lists fit in 15 MB, and would stop a server for seconds. Long numbers are costly too,
since the time to read one grows with the square of its length.
"""

from ..schemas.errors import BadInput

MAX_VALUES = 300_000
MAX_DIGITS = 100
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_SLICE = 256 * 1024


class ValueCounter:
    """Takes a text in pieces, and raises `BadInput` at too many values or too long a number."""

    def __init__(self) -> None:
        self.values = 0
        self._in_string = False
        # A backslash at the end of the last piece, which escapes the next byte.
        self._escape = b""
        # The end of the last piece, where a number may have begun.
        self._tail = b""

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
            zeroed = self._tail + outside.translate(_DIGITS_TO_ZERO)
            if b"0" * (MAX_DIGITS + 1) in zeroed:
                raise BadInput(f"the JSON has a number of more than {MAX_DIGITS} digits")
            self._tail = zeroed[-MAX_DIGITS:]
