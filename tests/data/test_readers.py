import csv
import gzip
import io
import json
import os
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import feather, parquet

from rainbow_padding.data.readers.chats import ChatReader
from rainbow_padding.data.readers.files import MAX_JSON_BYTES, Record, read_records
from rainbow_padding.data.settings import DataSettings
from rainbow_padding.errors import UserError

COLUMNS = ChatReader().columns
ROWS = [
    {"prompt": 'Say "café", twice; please', "response": "café\ncafé"},
    {"prompt": "Bond?", "response": "007"},
]
seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def as_csv(rows, delimiter=",", header=("prompt", "response")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(
        [header, *(r.values() for r in rows)]
    )
    return text.getvalue()


def as_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


WRITERS = {
    "a.jsonl": as_jsonl,
    "lines.json": as_jsonl,
    "list.json": lambda rows: json.dumps(rows, indent=1, ensure_ascii=False),
    "list.jsonl": json.dumps,
    "last comma.json": lambda rows: "[\n" + as_jsonl(rows).replace("\n", ",\n") + "]",
    "pretty.jsonl": lambda rows: "\n".join(json.dumps(row, indent=2) for row in rows),
    "wrapped.json": lambda rows: json.dumps({"version": 1, "data": rows}),
    "pandas.json": lambda rows: json.dumps({k: dict(enumerate(row[k] for row in rows)) for k in rows[0]}),
    "lists.json": lambda rows: json.dumps({k: [row[k] for row in rows] for k in rows[0]}),
    "by index.json": lambda rows: json.dumps(dict(enumerate(rows))),
    "split.json": lambda rows: json.dumps({"columns": [*rows[0]], "data": [[*row.values()] for row in rows]}),
    "a.csv": as_csv,
    "semicolons.csv": lambda rows: "sep=;\n" + as_csv(rows, ";", (" Prompt", "RESPONSE ")),
    "title.csv": lambda rows: "Questions, with answers\n,\n\n" + as_csv(rows),
    "a.tsv": lambda rows: as_csv(rows, "\t"),
    "excel.txt": lambda rows: as_csv(rows, "\t"),
}


def read(path, content=None, columns=COLUMNS):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return [record.fields for record in read_records(path, columns)]


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, encoding):
    text = "\n" + WRITERS[name](ROWS) + "\n\n"
    assert read(tmp_path / name, text.encode(encoding)) == ROWS
    assert read(tmp_path / f"{name}.gz", gzip.compress(text.replace("\n", "\r\n").encode(encoding))) == ROWS


cells = st.text("ab1 ,;\t|\"'\n\\{[é雨🌈\u2028\u200b\x1b\x07Ã©", max_size=12).map(lambda text: text + "x")


@seeded
@given(
    st.lists(st.tuples(cells, cells), min_size=1, max_size=8),
    st.sampled_from(list(WRITERS)),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_any_rows_survive_any_format(tmp_path_factory, pairs, name, encoding, line_end):
    rows = [{"prompt": prompt, "response": response} for prompt, response in pairs]
    content = WRITERS[name](rows).replace("\n", line_end).encode(encoding)
    assert read(tmp_path_factory.getbasetemp() / name, content) == rows


@pytest.mark.parametrize(
    "text", ["cafÃ© â€™", "ÀÁÂÃÄÅ", "½±¼°÷§¶", "\u200b\x7f\x01" * 20, "aЖbΩ雨ع", "a\0", "é # coding: cp1252"]
)
def test_valid_utf_8_is_read_as_that_however_odd_its_text(tmp_path, capsys, text):
    rows = [{"prompt": text, "response": text}]
    assert read(tmp_path / "a.csv", as_csv(rows)) == read(tmp_path / "a.jsonl", as_jsonl(rows)) == rows
    assert not capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("shift", range(4))
def test_a_long_line_is_read_wherever_its_characters_begin(tmp_path, encoding, shift):
    rows = [{"prompt": "a" * shift + "🌈" * 40_000}]
    assert read(tmp_path / "a.jsonl", f"\ufeff{as_jsonl(rows)}".encode(encoding)) == rows


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("text", ["é", "été créée", "Hyvää päivää", "„groß“", "½ ± ¼ = 5 €"])
def test_a_first_accent_may_come_late_and_only_windows_1252_gets_a_warning(tmp_path, capsys, encoding, text):
    rows = [{"prompt": "a" * 100_000}] * 30 + [{"prompt": text}]
    assert read(tmp_path / "a.jsonl", as_jsonl(rows).encode(encoding)) == rows
    assert ("read as Windows-1252" in capsys.readouterr().err) == (encoding == "cp1252")


@pytest.mark.parametrize("name", ["a.jsonl", "list.json", "pretty.jsonl", "wrapped.json", "pandas.json"])
def test_a_json_file_that_was_cut_never_gives_part_of_a_row_or_of_a_list(tmp_path, name):
    whole = WRITERS[name](ROWS).rstrip()
    for length in range(1, len(whole)):
        if whole[:length].rstrip() == WRITERS[name](ROWS[:1]).rstrip():
            assert read(tmp_path / name, whole[:length]) == ROWS[:1]
        else:
            with pytest.raises(UserError, match=name):
                read(tmp_path / name, whole[:length])


@seeded
@given(
    st.sampled_from(["a.jsonl", "a.csv"]),
    st.integers(0, 4),
    st.integers(1, 6),
    st.text(",{]\\:x", max_size=3),
)
def test_damage_to_one_line_costs_no_other_row(tmp_path_factory, name, damaged, start, noise):
    rows = [{"prompt": f"Q{n}", "response": f"Answer {n}"} for n in range(5)]
    lines = WRITERS[name](rows).splitlines()
    lines[damaged - 5] = lines[damaged - 5][:start] + noise
    path = tmp_path_factory.getbasetemp() / name
    broken = []
    path.write_text("\n".join(lines))
    kept = [record.fields for record in read_records(path, COLUMNS, lambda where, _: broken.append(where))]
    if broken:
        assert broken == [f"{path}, line {len(lines) - 4 + damaged}"]
    else:  # what is left of a table's row can still be a row
        del kept[damaged]
    assert kept == rows[:damaged] + rows[damaged + 1 :]


@pytest.mark.parametrize("write", [parquet.write_table, feather.write_feather])
def test_binary_tables_are_read_also_gzipped_and_refused_when_cut(tmp_path, write):
    path = tmp_path / "table"
    write(pa.Table.from_pylist(ROWS), path)
    assert read(path) == read(tmp_path / "table.gz", gzip.compress(path.read_bytes())) == ROWS
    with pytest.raises(UserError, match="damaged or unfinished"):
        read(path, path.read_bytes()[:-20])


def test_a_pipe_is_read():
    source, sink = os.pipe()
    os.write(sink, as_jsonl(ROWS).encode())
    os.close(sink)
    assert read(Path(f"/dev/fd/{source}")) == ROWS
    os.close(source)


def test_a_header_is_found_without_known_names_and_cells_stay_strings(tmp_path):
    content = "Sudoku test set;\nPuzzle;Solution\n0012;3412\n0400;1423\n"
    expected = [{"puzzle": "0012", "solution": "3412"}, {"puzzle": "0400", "solution": "1423"}]
    assert read(tmp_path / "a.csv", content, columns=()) == expected


def test_a_pasted_table_and_a_single_column_with_commas(tmp_path):
    pasted = '```csv\nprompt, response\nHi, "a, b"\n```\n'
    assert read(tmp_path / "a.csv", pasted) == [{"prompt": "Hi", "response": "a, b"}]
    assert read(tmp_path / "a.csv", "prompt\nHi, you\nBye\n") == [{"prompt": "Hi, you"}, {"prompt": "Bye"}]


GOOD = '{"prompt": "é", "response": "b"}\n'
FAULTS = {
    "json": ("a.jsonl", GOOD + "\n{broken\n" + GOOD, "line 3: this is not valid JSON"),
    "first": ("a.jsonl", '{"prompt": \n' + GOOD, "line 1: this is not valid JSON"),
    "scalar": ("a.jsonl", GOOD + "7\n", "line 2: a row must be an object"),
    "in a list": ("a.json", f"[\n{GOOD},\n{{broken}}]", "line 4: this is not valid JSON"),
    "open list": ("a.json", f"[\n{GOOD}", "ends before its list is closed"),
    "cells": ("a.csv", 'prompt,response\n"a\nb",c\nd,e,f\n', "line 4: the row has 3 cells"),
    "quote": ("a.csv", 'prompt,response\na,b\nc,"d\ne,f\n', "line 3: .*unclosed quote"),
    "unquoted": ("a.tsv", 'prompt\tresponse\n"Hi" in French?\tSalut\n', "line 2: .*starts with a quote"),
    "columns": ("a.csv", "prompt,Prompt,response\na,b,c\n", "line 1: two columns"),
    "keys": ("a.jsonl", GOOD + '{"prompt": 1, "Prompt": 2}', "line 2: two of the columns"),
    "mixed": ("a.jsonl", GOOD.encode() + GOOD.encode("cp1252"), "line 2: .*mixes encodings"),
    "mixed late": ("a.json", f"[{GOOD * 999}".encode() + b"\xe9]", "line 1000: .*mixes encodings"),
    "binary": ("a.csv", bytes(range(253, 0, -1)), "is not text"),
    "cyrillic": ("a.csv", "prompt,response\n привет , здравствуйте".encode("cp1251"), "Save it as UTF-8"),
    "gzip": ("a.jsonl.gz", gzip.compress(GOOD.encode())[:-6], "unfinished gzip"),
    "excel": ("a.xlsx", b"PK\x03\x04", "spreadsheet"),
    "pointer": ("a.parquet", "version 1\noid sha256:0", "Git LFS"),
    "deep": ("a.jsonl", GOOD + '{"a":' + "[" * 50_000 + "]" * 50_000 + "}", "line 2: .*too deeply"),
    "deeper": ("a.json", "[" * 100_000, "line 1: .*too deeply"),
}


@pytest.mark.parametrize(("name", "content", "message"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_named_with_file_and_line(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(tmp_path / name, content)


@pytest.mark.parametrize("start", [GOOD + '{"prompt": "', "prompt,response\n"])
def test_an_oversized_row_is_refused(tmp_path, start):
    with pytest.raises(UserError, match=r"line 2: .*16,000,000 characters"):
        read(tmp_path / "a", start + "x" * 17_000_000)


def test_an_oversized_json_list_is_refused(tmp_path):
    path = tmp_path / "a.json"
    path.write_text(f"[\n{GOOD}")
    os.truncate(path, MAX_JSON_BYTES + 1)  # sparse, so it takes no room
    with pytest.raises(UserError, match=r"a\.json is over the limit of 1,000,000,000 bytes.*JSON Lines"):
        read(path)


def to_chat(fields, flags):
    reader = ChatReader(flags)
    return reader.read(reader.open(Record(fields, "a.jsonl, line 1")))


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


PAIR = turns(("user", "Q"), ("assistant", "A"))
WITH_CONTEXT = turns(("user", "Q\n\nC"), ("assistant", "A"))
WITH_SYSTEM = [*turns(("system", "S")), *PAIR]
D2_PROMPT = "<role>SYSTEM</role>off<|role_end|><role>HUMAN</role>Q<|role_end|><role>ASSISTANT</role>"
TOOL_CHAT = turns(
    ("system", '<tools>\n[{"name": "f"}]\n</tools>'),
    ("user", "Q"),
    ("assistant", '<tool_call>\n{"name": "f"}\n</tool_call>'),
    ("user", "<tool_response>\n7\n</tool_response>"),
)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": WITH_SYSTEM}, WITH_SYSTEM),
        ({"Messages ": [{"Role": " USER", "Content": "Q"}, {"role": "Assistant ", "content": "A"}]}, PAIR),
        ({"messages": json.dumps(PAIR)}, PAIR),
        ({"messages": repr(PAIR)}, PAIR),
        ({"messages": turns(("user", [{"type": "text", "text": "Q"}]), ("assistant", "A"))}, PAIR),
        (
            {
                "system": "S",
                "conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}],
            },
            WITH_SYSTEM,
        ),
        ({"instruction": "Q", "input": "C", "output": "A"}, WITH_CONTEXT),
        ({"instruction": "Q", "input": None, "output": "A", "history": [["Q", "A"]]}, PAIR + PAIR),
        ({"instruction": "Q", "context": "C", "response": "A", "category": "x"}, WITH_CONTEXT),
        ({"input": "Q", "output": "A"}, PAIR),
        ({"problem": "Q", "solution": "A", "answer": "1"}, PAIR),
        ({"messages": None, "question": "Q", "answer": "A"}, PAIR),
        ({"prompt": PAIR[:1], "completion": PAIR[1:]}, PAIR),
        ({"prompt": "Q", "chosen": PAIR}, PAIR),
        ({"prompt": D2_PROMPT, "answer": "A"}, PAIR),
        (
            {
                "tools": '[{"name": "f"}]',
                "messages": turns(("user", "Q"), ("function_call", '{"name": "f"}'), ("observation", "7")),
            },
            TOOL_CHAT,
        ),
        (
            {
                "tools": [{"name": "f"}],
                "messages": [
                    PAIR[0],
                    {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]},
                    {"role": "tool", "content": 7},
                ],
            },
            TOOL_CHAT,
        ),
    ],
)
def test_shapes(tmp_path, row, expected):
    (fields,) = read(tmp_path / "a.jsonl", json.dumps(row))
    assert to_chat(fields, DataSettings()).messages == expected


@pytest.mark.parametrize("number", ["0", "18", "-3", "1.50", "2.0", "12345678901234567890123"])
def test_a_number_as_an_answer_keeps_its_spelling(tmp_path, number):
    (fields,) = read(tmp_path / "a.jsonl", f'{{"question": "Q", "answer": {number}}}')
    assert to_chat(fields, DataSettings()).messages[-1]["content"] == number


def test_flags_name_other_columns(tmp_path):
    flags = DataSettings(prompt_column="Die Frage", response_column="antwort")
    (fields,) = read(tmp_path / "a.csv", "Titel\ndie frage,Antwort\nQ,A\n", ChatReader(flags).columns)
    assert to_chat(fields, flags).messages == PAIR
    with pytest.raises(UserError, match=r"\(die_frage, antwort\).*--prompt_column"):
        to_chat(fields, DataSettings())


json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "user", "tool", "[", "[1]"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["role", "content", "text", "tool_calls", "function"]), inner)
    ),
    max_leaves=8,
)


@seeded
@given(st.dictionaries(st.sampled_from(["messages", "prompt", "answer", "history", "tools"]), json_values))
def test_any_row_becomes_a_chat_or_a_clear_error(row):
    try:
        messages = to_chat(row, DataSettings()).messages
    except UserError:
        return
    assert all(
        m["role"] in ("system", "user", "assistant") and isinstance(m["content"], str) for m in messages
    )
