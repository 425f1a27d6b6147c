"""Reads text files as editors and shells save them."""

import codecs
import io
from pathlib import Path

from .console import Failure

#: UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}

#: The most bytes that a character takes: CRLF in UTF-32.
_WIDEST = 8


def read_text(path: Path, characters: int) -> str:
    """The start of a file or a pipe, with no byte-order mark and with Unix's line endings."""
    limit = _WIDEST * (characters + 1)
    try:
        with path.open("rb") as file:
            data = file.read(limit)
    except OSError as error:
        raise Failure(f"cannot read {path}: {error.strerror}") from error
    encoding = _encoding(data)
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    try:
        text = decoder.decode(data, final=len(data) < limit)
    except UnicodeDecodeError as error:
        line = 1 + error.object[: error.start].count(b"\n")
        raise Failure(
            f"{path} is not text in UTF-8 or UTF-16 ({error.reason}, near line {line}): "
            "save it as UTF-8"
        ) from error
    # Files that were joined with `cat` have marks in the middle too.
    text = text.replace("\ufeff", "")
    if "\0" in text:
        raise Failure(f"{path} holds zero bytes, so it is not text: pass a plain text file")
    if not text.strip():
        raise Failure(f"{path} is empty: pass a file with text, or leave out --text")
    return text[:characters]


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # Text in UTF-8 has no zero bytes. In UTF-16, each space or line break has one, on one side.
    even, odd = data[::2].count(0), data[1::2].count(0)
    if max(even, odd) > 4 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"
