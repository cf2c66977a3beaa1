"""Decide whether two LaTeX answers state the same value. Nothing is rounded, and SymPy gets only small input."""

import math
import re
import threading
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from rainbow_padding.data.tasks.answers import rewrite, unwrap

DIGITS = 1000
"""math-verify takes a difference for zero if it vanishes to this many places. Its default of 15 loses 10^{-20}."""

_KNOWN_UNITS = re.compile(
    r"""\b(?:
    (mm|millimet(?:er|re)s?) | (cm|centimet(?:er|re)s?) | (m|met(?:er|re)s?) | (km|kilomet(?:er|re)s?)
    | (in|inch(?:es)?) | (ft|foot|feet) | (yd|yards?) | (mi|miles?|mph)
    | (g|grams?) | (kg|kilograms?) | (lbs?|pounds?) | (oz|ounces?)
    | (ml|millilit(?:er|re)s?) | (l|lit(?:er|re)s?)
    | (s|secs?|seconds?) | (min|minutes?) | (h|hrs?|hours?) | (days?) | (a\.?m) | (p\.?m)
    | (deg|degrees?) | (rad|radians?)
    | (cents?) | (usd|dollars?)
    )\b""",
    re.I | re.VERBOSE,
)
"""Each group holds the spellings of a unit, and each line a quantity. Any other unit is dropped uncompared."""
# Set as text, any word is a unit. Bare, a short one may be a product of variables.
_WORD_AS_TEXT = re.compile(
    r"\\(?:text|textrm|mbox|mathrm) ?\{(?=[ ~]|\\[, ]|[a-zA-Z]{2}|[mgshL][}/])(?! ?(?i:the |final |answer))"
)
_UNIT = re.compile(
    r"(?:(?<=[0-9})\]])|(?<=\\pi\b)) ?"
    r"((?:\x02 ?[a-z]|(?<= )[a-z]{4}|(?:[cmk]m|in|ft|yd|mi|kg|lbs?|oz|ml|sq|min|sec|mph|deg|rad|[ap]\.m)\b"
    r"|(?<=[0-9] )[msg](?:\b|$))(?:[a-z ./\x02]|\^\{?-?[123]\}?)*)$",
    re.I,
)
_CHANGES_THE_VALUE = re.compile(
    r"^(?:hundred|thousand|[mb]illion|trillion|dozen|squared|cubed|factorial|half|halves|third|fourth|fifth|ten[st]"
    r"|(?:i|e|pi|sin|cos|tan|log|ln)\b)|\b(?:or|and|not|is|than|least|most|root|sqrt|plus|minus|times .)",
    re.I,
)
_NAME = re.compile(
    r"(?!.*\\not)((?:[a-zA-Z\\ ']|_\w|_\{[^{}]*\}|\{[a-zA-Z]+\}|\(-?[\w,\\ ]*\))+?)(?:=|\\in(?![a-z]) ?)([^=]+)"
)
_CLEAN_UP = (
    (r"\\\\", "\0"),  # a matrix's row break, set aside so that it is not read as the start of a command
    (r"\\?%|\^ ?\{? ?\\circ(?:(?<=\{\\circ)\})?|\\degree|°|\x02", ""),
    ("\N{GREEK SMALL LETTER PI}", r"\\pi "),
    ("\N{INFINITY}", r"\\infty "),
    ("\N{SQUARE ROOT} ?([0-9]+)", r"\\sqrt{\1}"),
    ("\N{SUPERSCRIPT TWO}", "^2"),
    (r"\\approx", "="),
    (r",? +(?:and|or)\b(?!.*(?:[<>]|\\[lg]e))", ",\1"),
    # Digits with a space between them are a mixed number, thousands or a list.
    (r"(?<![0-9./])([0-9]+) ([0-9]+)/([0-9]+)", r"\1\\frac{\2}{\3}"),
    (r"(?<=[0-9])(?<![_^][0-9]) +(?=[0-9])(?![0-9]{3}(?![0-9]))", ",\1"),
    (r"(\\[a-zA-Z]+) +(?=[a-zA-Z])", "\\1\1"),  # the space that ends a command
    (r" |^ ?=", ""),
    (r"^\{([^{}]*(?:\{[^{}]*\}[^{}]*)*)\}$", r"\1"),
    (r"(?<![0-9])\.(?=[0-9])", "0."),
    # 3e-05, as programs write it. With one digit, 3e-5 is a multiple of e less 5.
    (r"^(-?[0-9.]+)[eE](?:\+|(-))0?((?<=0)[0-9]|[0-9]{2})$", r"\1\\times10^{\2\3}"),
    (r"\\sqrt\x01?(\w)", r"\\sqrt{\1}"),
    (r"([_^])\{(\w)\}", r"\1\2"),
    (r"^(-?)([0-9]+)/([0-9]+)$", r"\1\\frac{\2}{\3}"),
    (r"^\(([A-Z])\)$", r"\1"),
    ("\0", r"\\\\"),
    ("\1", " "),
)
_DECIMAL = re.compile(r"(?<![0-9])((?:[0-9]{1,3}(?:,[0-9]{3})+(?=\.[0-9]+$))|[0-9]+)\.([0-9]+)")
_HARMLESS_COMMAND = re.compile(r"\\(?:frac|sqrt|pi|cdot|times|infty|cup|pm|(?:begin|end)\{[pb]matrix\}|\\)")
_SMALL_POWER = re.compile(r"\^(?:([0-9])(?![0-9])|\{-?([0-9]{1,2})\})(?!\^)")
_PLAIN_ALGEBRA = re.compile(r"[-+*/=<>,.()\[\]{}&0-9a-z ]+")
_NOT_ALGEBRA = re.compile(r"[a-z]{3}|\* *\*|[0-9.]e[-+]?[0-9]")  # a word, or a power written as in code
_HIGH_ROOT = re.compile(r"\\sqrt\[(?![0-9]\])")


class Statement(NamedTuple):
    """A statement such as `x = 5 \\text{ cm}` has three parts."""

    name: str
    value: str
    """The value has one spelling for all LaTeX that prints alike."""
    unit: int | None
    """The unit is the number of its group in `_KNOWN_UNITS`."""


def is_equivalent(answer: str, gold: str) -> bool:
    """Compare two answers. Either may leave out a name or a unit, but may not have a different one."""
    given = _read(answer)
    expected = _read(gold)
    if given.unit and expected.unit and given.unit != expected.unit:
        return False
    if len(given.name) == len(expected.name) == 1 and given.name != expected.name:  # x = 2 is not y = 2
        return False
    if _same_value(given.value, expected.value):
        return True
    # What looked like a unit may be a variable, as the m of `x + 2 m` is.
    return bool(given.unit or expected.unit) and _same_value(_clean(unwrap(answer)), _clean(unwrap(gold)))


def _read(latex: str) -> Statement:
    text = unwrap(_WORD_AS_TEXT.sub(lambda match: match[0] + "\2", latex))  # the mark outlives the command
    unit = "degrees" if re.search(r"\\circ|°", text) else ""
    if (suffix := _UNIT.search(text)) and not _CHANGES_THE_VALUE.search(suffix[1].replace("\2", "").strip()):
        text = text[: suffix.start()]
        unit = suffix[1]
    text = _clean(text)
    known_unit = _KNOWN_UNITS.search(unit)
    unit_number = known_unit.lastindex if known_unit else None
    if named := _NAME.fullmatch(text):
        return Statement(named[1], _clean(named[2]), unit_number)
    return Statement("", text, unit_number)


def _clean(latex: str) -> str:
    return rewrite(latex, _CLEAN_UP)


def _same_value(answer: str, gold: str) -> bool:
    if answer == gold or (re.fullmatch("[A-Z]?[a-z]{3,}", gold) and answer.lower() == gold.lower()):
        return bool(gold)
    if re.fullmatch(r"-?[1-9][0-9]* -?[1-9][0-9]*", f"{answer} {gold}"):
        return False
    if not (answer.startswith(("(", "[")) or gold.startswith(("(", "["))):  # a set is no pair or interval
        answer, gold = (re.sub(r"^\\\{(.*)\\\}$", r"\1", side) for side in (answer, gold))
    return _is_tame(answer) and _is_tame(gold) and _equal_as_maths(answer, gold)


def _is_tame(latex: str) -> bool:
    """Say whether SymPy can take it at once: short, shallow algebra with small powers and no words."""
    depth = max(accumulate((char in "({[") - (char in ")}]") for char in latex), default=0)
    growth = math.prod(max(int(short or long), 1) for short, long in _SMALL_POWER.findall(latex))
    max_growth = 8 if re.search(r"[)}\]]\^", latex) else 120  # a bracket's power may be multiplied out
    rest = _HARMLESS_COMMAND.sub(" ", _SMALL_POWER.sub(" ", latex))
    is_algebra = _PLAIN_ALGEBRA.fullmatch(rest) and not _NOT_ALGEBRA.search(rest)
    is_small = len(latex) <= 100 and depth <= 3 and growth <= max_growth and not _HIGH_ROOT.search(latex)
    places = growth * max(map(len, re.findall("[0-9]+", latex)), default=0) + len(latex)
    return bool(is_algebra and is_small and places < DIGITS)


def _as_exact(decimal: re.Match[str]) -> str:
    """Write a decimal with a power of ten. A fraction after a whole number would be read as a mixed number."""
    digits = int(decimal[1].replace(",", "") + decimal[2])
    return f"({digits}\\cdot10^{{-{len(decimal[2])}}})"


@lru_cache(maxsize=65_536)
def _equal_as_maths(answer: str, gold: str) -> bool:
    from math_verify import LatexExtractionConfig, parse, verify

    # Its time limit is a signal, which only the main thread can take.
    seconds = 5 if threading.current_thread() is threading.main_thread() else None
    config = LatexExtractionConfig()
    # Its own units include letters, so it would read 2ab and 2t as 2.
    config = replace(config, normalization_config=replace(config.normalization_config, units=False))
    exact = (_DECIMAL.sub(_as_exact, latex) for latex in (gold, answer))  # it would round decimals
    expected, given = (
        parse(f"\\boxed{{{latex}}}", [config], "no_fallback", parsing_timeout=seconds) for latex in exact
    )
    return bool(
        verify(expected, given, float_rounding=DIGITS, numeric_precision=DIGITS, timeout_seconds=seconds)
    )
