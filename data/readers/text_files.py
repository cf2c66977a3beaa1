"""Stream a text file in whatever encoding it was saved, gzipped or not, with its line ends made \\n."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from rainbow_padding.console import warn
from rainbow_padding.errors import UserError, require

MAX_ROW_CHARACTERS = 16_000_000
TOO_LARGE = f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters"

_CHUNK_BYTES = 1 << 20
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def read_chunks(path: Path) -> Iterator[str]:
    """The file's text, about a megabyte at a time. It is read once, so a pipe works too."""
    decoder: codecs.IncrementalDecoder | None = None
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    for data in chain(_read_bytes(path), [b""]):
        # ASCII reads the same in every encoding left to choose from, so the choice waits for other bytes.
        if decoder is None and (b"\0" in data or not data.isascii()):
            encoding = _encoding_of(data, path, line)
            decoder = codecs.getincrementaldecoder(encoding)()
        try:
            text = decoder.decode(data, final=not data) if decoder else data.decode("ascii")
        except UnicodeDecodeError as error:
            line += error.object[: error.start].count(b"\n")
            raise UserError(
                f"{path}, line {line}: these bytes are not {encoding}, as the rest is. "
                "The file is damaged or mixes encodings. Save it as UTF-8."
            ) from None
        text = newlines.decode(text, final=not data)
        line += text.count("\n")
        yield text


def split_lines(chunks: Iterable[str], path: Path) -> Iterator[str]:
    """Lines with their ends. Unlike `str.splitlines`, it leaves U+2028 and its like inside a line."""
    rest, count = "", 0
    for chunk in chunks:
        *lines, rest = (rest + chunk).split("\n")
        longest = len(lines[0] if lines else rest)
        require(longest <= MAX_ROW_CHARACTERS, f"{path}, line {count + 1}: {TOO_LARGE}.")
        count += len(lines)
        # Files joined with `cat` keep a byte-order mark at each seam.
        yield from (line.removeprefix("\ufeff") + "\n" for line in lines)
    if rest:
        yield rest.removeprefix("\ufeff")


def _read_bytes(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            while data := stream.read(_CHUNK_BYTES):
                yield data
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is a damaged or unfinished gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None


def _encoding_of(data: bytes, path: Path, line: int) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return encoding
    even, odd = data[:4096:2].count(0), data[1:4096:2].count(0)
    if max(even, odd) > 4 * min(even, odd) + len(data[:4096]) // 50:
        return "utf-16-le" if odd > even else "utf-16-be"
    line_of_nul = line + data.partition(b"\0")[0].count(b"\n")
    require(b"\0" not in data, f"{path}, line {line_of_nul}: this is binary data, not text.")

    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(data, len(data) < _CHUNK_BYTES)
    invalid = len(re.findall("[\udc80-\udcff]", text))
    valid = len(re.findall("[^\x00-\x7f\udc80-\udcff]", text))
    if 10 * valid >= invalid:  # Windows-1252 is valid UTF-8 only by rare accident
        return "utf-8"
    # Western text has an accent here and there. Whole words of high bytes are Cyrillic, Chinese or the like.
    in_runs = sum(map(len, re.findall(rb"[\x80-\xff]{4,}", data)))
    require(
        2 * in_runs < invalid,
        f"{path} is in an encoding other than UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.",
    )
    warn(f"{path} is not UTF-8, and is read as Windows-1252.")
    return "windows-1252"
