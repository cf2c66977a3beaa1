"""Messages name files as the user knows them, and a terminal obeys none of their characters."""

import pytest

from rainbow_padding import console
from rainbow_padding.errors import explain
from rainbow_padding.files import atomic


def test_an_error_names_the_target_and_not_its_hidden_scratch(tmp_path):
    with pytest.raises(OSError) as failure, atomic(tmp_path / "out.v1") as scratch:
        (scratch / "rows.json").write_text("")
    assert explain(failure.value) == f"{tmp_path}/out.v1/rows.json: No such file or directory."


def test_a_files_name_is_spelled_out_in_progress_lines_and_messages(capsys, monkeypatch):
    monkeypatch.setattr(console, "_SECONDS_BETWEEN_LOG_LINES", -1)
    name = "a\x1b[2J\udcff.jsonl"
    with console.progress(f"Reading {name}", 2) as advance:
        advance(note=name)
    console.say(name)
    assert "".join(capsys.readouterr()).count(r"a\x1b[2J\xff.jsonl") == 3


def test_a_stray_argument_is_spelled_out(rainbow):
    printed = rainbow("generate", "--input", "a.txt", "b\x1b[2J.txt", status=2)
    assert r"b\x1b[2J.txt" in printed and "\x1b" not in printed
