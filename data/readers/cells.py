"""Read one cell of a user's file as text, a list or a yes or no, however JSON, pandas or a spreadsheet wrote it."""

import ast
import json
import math
import re
from functools import lru_cache
from typing import Any

from rainbow_padding.errors import UserError, require

MAX_ROW_CHARACTERS = 16_000_000
TOO_LARGE = f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters"
MAX_PYTHON_CHARACTERS = 1_000_000  # Python's parser needs seconds and gigabytes for a much longer list

_YES = ("true", "yes", "on", "1", "1.0", "good", "desirable", "chosen", "accepted", "thumbs_up")
_NO = ("false", "no", "off", "0", "0.0", "-1", "-1.0", "bad", "undesirable", "rejected", "thumbs_down")
_BOOLEANS = dict.fromkeys(_YES, True) | dict.fromkeys(_NO, False)
_PYTHON_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|,\s*dtype=[^)]*|[\w.+-]+\(?|\S""")
_NUMPY_WORDS = {"nan": "None", "np.True_": "True", "np.False_": "False"}


class WrittenFloat(float):
    """This number remembers its spelling, so that the answer 1.50 does not become 1.5."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


JSON = json.JSONDecoder(parse_float=WrittenFloat, strict=False)


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """Turn `Input IDs`, `input-ids` and `inputIds` alike into `input_ids`."""
    words = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z]|IDs?\b)", " ", name.replace("\ufeff", ""))
    return "_".join(words.replace("-", " ").casefold().split())


def is_blank(value: Any) -> bool:
    """Tell whether a cell has no value. pandas writes a missing value as NaN."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))


def first_object(value: Any) -> dict[Any, Any]:
    """Return the object that a cell is, or that its list starts with. Any other cell gives an empty one."""
    first = value[0] if isinstance(value, list) and value else value
    return first if isinstance(first, dict) else {}


def as_text(value: Any, what: str) -> str:
    """Spell out a number, join pieces of text, and read a missing value as empty."""
    if isinstance(value, str):
        return value
    if is_blank(value):
        return ""
    if isinstance(value, WrittenFloat):
        return value.spelling
    if isinstance(value, int | float):
        return json.dumps(value).removesuffix(".0")
    if isinstance(value, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in value):
        return "".join(part["text"] for part in value)
    if isinstance(value, list | dict | bytes):
        raise UserError(f"{what} must be text or a number, not {value!r:.60}")
    return str(value)  # a decimal or a date, from Parquet


def as_json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def as_bool(value: Any) -> bool | None:
    """Read a yes or a no. Return None if the cell says neither."""
    return _BOOLEANS.get(str(value).strip().lower().replace(" ", "_"))


def as_list(value: Any, what: str) -> list[Any]:
    if is_blank(value):
        return []
    if isinstance(value, str):
        value = parse_cell(value, what)
    if not isinstance(value, list | tuple):
        raise UserError(f"{what} must be a list, not {value!r:.60}")
    return list(value)


def parse_cell(text: str, what: str) -> Any:
    """Parse a list or an object that a table holds as JSON, or as Python or numpy print it."""
    try:
        return JSON.decode(text)
    except (ValueError, RecursionError) as error:
        problem = json_problem(error)
    tokens = _PYTHON_TOKEN.findall(text if len(text) <= MAX_PYTHON_CHARACTERS else "")
    require("..." not in tokens, f"{what} was shortened with `...` when it was saved. Save it as JSON Lines")
    try:
        return ast.literal_eval(_as_python(tokens))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise UserError(f"{what} must be a list, but {problem}") from None


def json_problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"this is not valid JSON ({error.msg}: {error.doc[error.pos : error.pos + 20]!r})"
    return "the row is nested too deeply" if isinstance(error, RecursionError) else str(error)


def _as_python(tokens: list[str]) -> str:
    """Undo numpy's printing, which wraps values in `array(..., dtype=...)` and leaves out the commas."""
    source = ["("]
    for token in tokens:
        if token.startswith(",") and "dtype=" in token:
            continue
        if source[-1] not in "[({,:" and token not in ("]", ")", "}", ",", ":"):
            source.append(",")
        is_wrapper = token == "array(" or (token.startswith("np.") and token.endswith("("))
        source.append("(" if is_wrapper else _NUMPY_WORDS.get(token, token))
    return "".join(source[1:])
