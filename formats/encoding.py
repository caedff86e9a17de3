"""Turns the bytes of a file into text, however an editor or a spreadsheet saved it."""

import codecs
import math
import re
from typing import Any, NamedTuple

from charset_normalizer import from_bytes

from ..schemas.errors import BadInput

_UNICODE = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


class Decoded(NamedTuple):
    text: str
    # The file is not valid Unicode.
    damaged: bool


def _as_windows_1252(error: Any) -> tuple[str, int]:
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


# Byte by byte, because a CSV file may be joined from UTF-8 files and Excel's Windows-1252 ones.
codecs.register_error("windows-1252", _as_windows_1252)


def check_size(size: int, limit: int, filename: str) -> None:
    if size > limit:
        raise BadInput(f"{filename}: the file is larger than the limit of {limit // 2**20} MiB")


def decode(data: bytes, filename: str, errors: str = "replace") -> Decoded:
    """`errors` handles bytes that are not UTF-8, as in `bytes.decode`. Line ends become `\\n`."""
    if data.startswith(_WORKBOOK_SIGNATURES):
        raise BadInput(f"{filename}: this is a workbook or an archive: save it as CSV or as text")
    # The library's statistics can mistake a short UTF-8 file for UTF-16, so that is a candidate
    # only if there are zero bytes. No threshold: job files are too full of symbols to pass one.
    candidates = _UNICODE if b"\0" in data else ["utf_8"]
    match = from_bytes(data, cp_isolation=candidates, threshold=math.inf).best()
    text = data.decode(errors=errors) if match is None else str(match)
    return Decoded(_normalize(text, filename), damaged=match is None)


def _normalize(text: str, filename: str) -> str:
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    if "\ufeff" in text:
        # Files that were joined together have a byte-order mark at the start of each.
        text = re.sub("(?m)^\ufeff+", "", text)
    if "\x00" in text:
        line = text.count("\n", 0, text.index("\x00")) + 1
        raise BadInput(f"{filename}:{line}: there is a NUL character: save the file as UTF-8 text")
    return text
