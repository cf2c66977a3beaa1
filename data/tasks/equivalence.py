"""Decide whether two LaTeX answers state the same value: as math-verify does, but with nothing rounded."""

import re
from typing import NamedTuple

from rainbow_padding.data.tasks.answers import rewrite, unwrap
from rainbow_padding.data.tasks.verifier import verify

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
    (r",? +(?:or\b|and\b(?!.*(?:[<>]|\\[lg]e)))", ",\1"),
    (r"([_^]) ?([0-9]+|[a-zA-Z])", r"\1{\2}"),
    # Digits with a space between them are a mixed number, thousands or a list.
    (r"(?<![0-9./])([0-9]+) ([0-9]+)/([0-9]+)", r"\1\\frac{\2}{\3}"),
    (r"(?<=[0-9]) +(?=[0-9])(?![0-9]{3}(?![0-9]))", ",\1"),
    (r"(\\[a-zA-Z]+) +(?=[a-zA-Z])", "\\1\1"),  # the space that ends a command
    (r" |^ ?=", ""),
    (r"^\{([^{}]*(?:\{[^{}]*\}[^{}]*)*)\}$", r"\1"),
    (r"(?<![0-9])\.(?=[0-9])", "0."),
    # 3e-05, as programs write it. With one digit, 3e-5 is a multiple of e less 5.
    (r"^(-?[0-9.]+)[eE](?:\+|(-))0?((?<=0)[0-9]|[0-9]{2})$", r"\1\\times10^{\2\3}"),
    (r"\\sqrt\x01?(\w)", r"\\sqrt{\1}"),
    (r"^(-?)([0-9]+)/([0-9]+)$", r"\1\\frac{\2}{\3}"),
    (r"^\(([A-Z])\)$", r"\1"),
    ("\0", r"\\\\"),
    ("\1", " "),
)
_DECIMAL = re.compile(r"(?<![0-9])((?:[0-9]{1,3}(?:,[0-9]{3})+(?=\.[0-9]+$))|[0-9]+)\.([0-9]+)")
_HOPELESS = re.compile(
    r"(?:\^|\*\*)[{(]?(?:(?:[5-9]|[0-9]{2,})\}?(?:\^|\*\*)|[0-9]{6})|[0-9]{6}!|[0-9][eE][0-9]{4}|\\sqrt\[[0-9]{4}"
    r"|(?<![\\a-zA-Z{])[a-zA-Z]{10}"
)
"""Power towers, other huge numbers and prose would only use up math-verify's time."""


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
    is_renamed = len(given.name) == len(expected.name) == 1 and given.name != expected.name
    if not is_renamed and _same_value(given.value, expected.value):  # x = 2 is not y = 2
        return True
    # What was taken off may matter: a name in an equation, or the m of `x + 2 m`.
    is_cut = given.name or expected.name or given.unit or expected.unit
    return bool(is_cut) and _same_value(_clean(unwrap(answer)), _clean(unwrap(gold)))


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
    has_set = any(side.startswith("\\{") for side in (answer, gold))
    is_set_and_pair = has_set and any(side.startswith(("(", "[")) for side in (answer, gold))
    has_base = re.search("[0-9]_", f"{answer} {gold}")
    # math-verify takes a set for a pair, drops the base of 52_8, and reads `east` as a product that equals `seat`.
    if is_set_and_pair or has_base or re.fullmatch("[a-zA-Z]{4,}", gold) or _HOPELESS.search(answer):
        return False
    return verify(_DECIMAL.sub(_as_exact, answer), _DECIMAL.sub(_as_exact, gold))


def _as_exact(decimal: re.Match[str]) -> str:
    """Write a decimal with a power of ten. A fraction after a whole number would be read as a mixed number."""
    digits = int(decimal[1].replace(",", "") + decimal[2])
    return f"({digits}\\cdot10^{{-{len(decimal[2])}}})"
