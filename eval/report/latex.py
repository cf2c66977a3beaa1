"""Any text as a LaTeX table. It is plain ASCII, and compiles under pdflatex with no package."""
# ruff: noqa: RUF001 (its table holds look-alike characters on purpose)

import re
import unicodedata
from collections.abc import Sequence
from itertools import groupby

from rainbow_padding.console import printable

_WIDEST = 40
_LONGEST = 600
"""A column of more than `_WIDEST` characters wraps, and a cell of more than `_LONGEST` is cut."""
_ROWS = 40
_FLOAT_ROWS = 30
_WRAPPED_ROWS = 5
"""A tabular cannot break across pages, so a longer one is split."""
_PREAMBLE = r"""% Use it with \input. It has booktabs' rules if that package is loaded.
\providecommand{\toprule}{\hline}\providecommand{\midrule}{\hline}\providecommand{\bottomrule}{\hline}%
"""
_FLOAT = r"""\begin{table*}[tp]
\centering\small\setlength{\tabcolsep}{4pt}
\caption{%s}\label{tab:%s}\smallskip
\sbox0{\begin{tabular}{%s}
\toprule
%s
\bottomrule
\end{tabular}}%% With graphicx loaded, a table that is too wide is scaled down.
\ifdim\wd0>\linewidth\ifdefined\resizebox\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi\usebox0
\end{table*}
"""
# fmt: off
_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi o pi rho varsigma sigma tau upsilon "
    "phi chi psi omega"
)
_SPELLINGS = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    # At a row's start, [ and * would belong to the \\ before them. The others form ligatures.
    **{sign: f"{{{sign}}}" for sign in "[]*`'"},
    **{chr(ord("α") + place): f"$\\{name}$" for place, name in enumerate(_GREEK.split()) if name != "o"},
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}",
    "<": r"\textless{}", ">": r"\textgreater{}", '"': r"\texttt{\char34}", "\n": r"$\hookleftarrow$ ", "\t": " ",
    "±": r"$\pm$", "×": r"$\times$", "÷": r"$\div$", "−": "$-$", "≤": r"$\leq$", "≥": r"$\geq$", "→": r"$\to$",
    "…": r"\ldots{}", "–": r"\textendash{}", "—": r"\textemdash{}", "‘": "{`}", "’": "{'}", "“": "{``}", "”": "{''}",
    "ß": r"\ss{}", "æ": r"\ae{}", "ø": r"\o{}", "ł": r"\l{}", "\xa0": "~",
}
_ACCENTS = {
    "\u0300": "`", "\u0301": "'", "\u0302": "^", "\u0303": "~", "\u0304": "=", "\u0306": "u", "\u0307": ".",
    "\u0308": '"', "\u030a": "r", "\u030b": "H", "\u030c": "v", "\u0327": "c",
}
# fmt: on


def tabular(columns: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int) -> str:
    wraps = [any(len(row[index]) > _WIDEST for row in rows) for index in range(len(columns))]
    paragraph = rf"p{{{0.6 / max(2, sum(wraps)):.2f}\linewidth}}"
    layout = "".join(
        paragraph if is_wrapped else "l" if index < text_columns else "r"
        for index, is_wrapped in enumerate(wraps)
    )
    size = _WRAPPED_ROWS if any(wraps) else _ROWS
    pieces = []
    for start in range(0, max(1, len(rows)), size):
        lines = [
            rf"\begin{{tabular}}{{{layout}}}",
            r"\toprule",
            _row(columns, len(columns)),
            r"\midrule",
            *(_row(row, text_columns) for row in rows[start : start + size]),
            r"\bottomrule",
            r"\end{tabular}",
        ]
        pieces.append("\n".join(lines) + "\n")
    return _PREAMBLE + "\n".join(pieces)


def floats(
    columns: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int, caption: str, label: str
) -> str:
    """Return a table for a paper, as one float for each page. Its first column becomes the headings of groups."""
    layout = "l" * (text_columns - 1) + "r" * (len(columns) - text_columns)
    pieces: list[str] = []
    for start in range(0, len(rows), _FLOAT_ROWS):
        lines = [_row(columns[1:], len(columns))]
        for heading, group in groupby(rows[start : start + _FLOAT_ROWS], key=lambda row: row[0]):
            lines.append(rf"\midrule\multicolumn{{{len(layout)}}}{{l}}{{\textit{{{escape(heading)}}}}} \\")
            lines += [_row(row[1:], text_columns - 1, r"{\\scriptsize[\1, \2]}") for row in group]
        key = re.sub("[^A-Za-z0-9]+", "-", f"{label} continued {len(pieces)}" if pieces else label)
        pieces.append(_FLOAT % ("Continued." if pieces else escape(caption), key, layout, "\n".join(lines)))
    return _PREAMBLE + "\n".join(pieces)


def escape(text: str) -> str:
    """Return the text as LaTeX. A character that its own fonts lack is given by its code point, as [U+65E5]."""
    spelled = "".join(map(_spell, unicodedata.normalize("NFC", printable(text))))
    return re.sub("-(?=-)", "-{}", spelled)


def _row(cells: Sequence[str], text_columns: int, interval: str = r"(\1 to \2)") -> str:
    texts = [escape(cell if len(cell) <= _LONGEST else f"{cell[:_LONGEST]}…") for cell in cells]
    numbers = [re.sub(r"(?<!\w)-(?=\d)", "$-$", text) for text in texts[text_columns:]]
    numbers = [re.sub(r"\((\S+) to (\S+)\)$", interval, text) for text in numbers]
    return " & ".join([*texts[:text_columns], *numbers]) + r" \\"


def _spell(character: str) -> str:
    if character in _SPELLINGS or character.isascii():
        return _SPELLINGS.get(character, character)
    parts = unicodedata.normalize("NFD", character)
    if parts[0].isascii() and (accent := _ACCENTS.get(parts[1:])):
        return f"\\{accent}{{{parts[0]}}}"
    return rf"{{[}}U+{ord(character):04X}{{]}}\allowbreak{{}}"
