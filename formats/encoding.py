"""From the bytes of a file to text, however an editor or a spreadsheet saved it."""

import codecs
import re

from ..schemas.errors import BadInput

_MARKS = (
    # UTF-32 first: its little-endian mark begins with that of UTF-16.
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
_WORKBOOK_MARKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def check_size(size: int, limit: int, filename: str) -> None:
    if size > limit:
        raise BadInput(f"{filename}: the file is larger than the limit of {limit // 2**20} MiB")


def decode(data: bytes, filename: str) -> str:
    """Text with `\\n` line ends. Raises UnicodeDecodeError for 8-bit text that is not UTF-8."""
    if data.startswith(_WORKBOOK_MARKS):
        raise BadInput(f"{filename}: this is a workbook or an archive: save it as CSV or as text")
    encoding = _wide_encoding(data)
    if encoding is None:
        return tidy(data.decode(), filename)
    try:
        return tidy(data.decode(encoding), filename)
    except UnicodeDecodeError:
        raise BadInput(
            f"{filename}: the file looks like {encoding.upper()} but is damaged: save it as UTF-8"
        ) from None


def tidy(text: str, filename: str) -> str:
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    if "\ufeff" in text:
        # Files that were joined together have a mark at the start of each.
        text = re.sub("(?m)^\ufeff+", "", text)
    if "\x00" in text:
        line = text.count("\n", 0, text.index("\x00")) + 1
        raise BadInput(f"{filename}:{line}: there is a NUL character: this is not a text file")
    return text


def _wide_encoding(data: bytes) -> str | None:
    for marks, encoding in _MARKS:
        if data.startswith(marks):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of each ASCII character.
    sample = data[:400]
    even, odd = sample[0::2].count(0), sample[1::2].count(0)
    if max(even, odd) > len(sample) / 4 and min(even, odd) <= len(sample) / 40:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None
