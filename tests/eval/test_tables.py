import csv
import io
import shutil
import subprocess

import pytest

from rainbow_padding.eval.report.latex import escape
from rainbow_padding.eval.report.scores import runs_table
from rainbow_padding.eval.report.tables import Table, interval, number, percent, save_tables

FORMULAS = ["=1+1", "+3", "-2+3", "@SUM(A1)", "\t=1", "\r=1", " =1", "\n=1"]
LABELS = [
    "<eos>", "a_b & 5%", r"\end{tabular} \\ }{ $#^~|", "[1] x", "*", "a\n\nb",
    '±"--', "日本 Привет 😀 é ą λ\x07\ud800",
]  # fmt: skip


def read(table):
    """Quoted cells come back as text, and the others as numbers."""
    text = table.as_csv().removeprefix("\ufeff")
    return list(csv.reader(io.StringIO(text, newline=""), quoting=csv.QUOTE_NONNUMERIC))


def test_a_csv_has_numbers_that_a_script_can_use():
    rows = [
        [
            "7",
            percent(0.82, 0.0271),
            interval({"mean": 3, "low": -1.5, "high": 7.5}),
            number(1234, style=",.0f"),
            0,
        ],
        ["b", "not run", number(-0.5), number(None), 0],
    ]
    table = Table(["Run", "A", "B", "C", "D"], rows)
    assert table.texts[0] == ["7", "82.0 ± 2.7", "+3.0 (-1.5 to +7.5)", "1,234", "0"]
    assert read(table) == [
        ["Run", "A", "A stderr", "B", "B low", "B high", "C", "D"],
        ["7", 82, 2.7, 3, -1.5, 7.5, 1234, 0],
        ["b", "not run", "", -0.5, "", "", "", 0],
    ]


def test_text_is_no_formula_in_a_spreadsheet():
    header, *rows = read(Table(["=A", "@B"], [[text, f"{text}!"] for text in FORMULAS]))
    assert header == ["'=A", "'@B"]
    expected = [f"'{text}".replace("\r", "\\x0d") for text in FORMULAS]
    assert rows == [[text, f"{text}!"] for text in expected]
    assert read(Table(["A"], [['a=b, "日本"\n=c']])) == [["A"], ['a=b, "日本"\n=c']]


def test_latex_spells_text_out():
    assert escape("<eos> a_b & 5%") == r"\textless{}eos\textgreater{} a\_b \& 5\%"
    assert escape("--é λ ω 日") == r"-{}-\'{e} $\lambda$ $\omega$ {[}U+65E5{]}\allowbreak{}"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_the_latex_compiles_with_no_package(tmp_path):
    every = "".join(map(chr, [*range(0x400), *range(0x2010, 0x2030)]))
    texts = [*LABELS, *(every[start : start + 100] for start in range(0, len(every), 100)), "long " * 1000]
    tables = [
        Table(LABELS, [[label] * len(LABELS) for label in LABELS], name="short"),
        Table(["Answer", "Change"], [[text, "-1.0 ± 0.5"] for text in texts], name="wrapped"),
        Table(
            LABELS[:3],
            [[*[label] * 2, "-1.0 (-2.0 to +0.5)"] for label in LABELS * 5],
            2,
            "float",
            " ".join(LABELS),
        ),
    ]
    save_tables(tmp_path / "t", tables)
    paper = r"\documentclass{article}\begin{document}\input{t_short}\par\input{t_wrapped}\input{t_float}\end{document}"
    (tmp_path / "paper.tex").write_text(paper)
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
    assert done.returncode == 0, done.stdout.decode(errors="replace")
    assert b"Missing character" not in (tmp_path / "paper.log").read_bytes()


def test_stale_files_go_and_the_users_stay(tmp_path, capsys):
    def tables(names, value):
        return [Table(["A"], [[value]], name=name) for name in names]

    for name in ("old.png", "old.pdf", "r_mine.csv", "r_c.csv"):
        (tmp_path / name).write_text("mine")
    save_tables(tmp_path / "r", tables("ab", "first"), [tmp_path / "old.png"])
    (tmp_path / "r_b.tex").write_text("mine")
    save_tables(tmp_path / "r", tables("ac", "second"))
    files = {path.name: path.read_text() for path in tmp_path.glob("[!.]*")}
    assert {name for name in files if files[name] == "mine"} == {"r_mine.csv", "r_b.tex", "r_c.csv"}
    assert {name for name in files if "second" in files[name]} == {"r_a.csv", "r_a.tex", "r_c.tex"}
    assert len(files) == 6 and "r_c.csv is yours" in capsys.readouterr().err


def test_runs_stand_side_by_side_with_what_tells_them_apart():
    shared = {"base": "tiny_base", "seed": 1, "data_fingerprint": "same"}
    trainings = {
        "a": shared | {"pad_num": 0, "pad_ids": [], "data": ["here.jsonl"]},
        "b": shared | {"pad_num": 2, "pad_ids": ["5", "6"], "data": ["there.jsonl"]},
        "base": {"base": "tiny_base"},
    }
    cells = [
        {"run": run, "decoding": "", "gen_length": length, "accuracy": (mean := (length + place) / 100)}
        | {"intervals": {"accuracy": {"mean": mean, "low": None, "high": None}}}
        for place, run in enumerate(trainings)
        for length in (8, 16)
    ]
    assert read(runs_table(cells, trainings)[1]) == [
        ["Run", "pad_num", "Canvas 8", "Canvas 16"],
        ["a", "0", 8, 16],
        ["b", "2", 9, 17],
        ["base", "", 10, 18],
    ]
