import json
import os
from dataclasses import replace
from pathlib import Path

import datasets
import pytest
from corpus_tools import DREAM_SPEC, EOS, EXPECTED, PAIRS, SPEC, chat, load, row_of, rows, table

from helpers import LLADA, read_jsonl, real_data, write_jsonl
from rainbow_padding.commands.prepare import padding_share
from rainbow_padding.data.collator import PaddingCollator
from rainbow_padding.data.corpus import store
from rainbow_padding.data.corpus.overlap import Overlap
from rainbow_padding.data.corpus.store import Corpus
from rainbow_padding.data.padding import Padding
from rainbow_padding.errors import UserError

pytestmark = pytest.mark.usefixtures("fresh_cache")


def prepare(rainbow, data, *flags, status=0):
    path = write_jsonl(Path("rows.jsonl"), data) if isinstance(data, list) else data
    return rainbow(
        "prepare", "--model_path", LLADA, "--data", path, "--output_dir=out", *flags, status=status
    )


def test_a_broken_row_is_skipped_after_a_very_long_first_line(rainbow):
    long = PAIRS[0] | {"notes": "x" * 200_000}
    Path("long.jsonl").write_text(f"{json.dumps(long)}\n{{broken\n{json.dumps(PAIRS[1])}\n")
    assert "Dropped 1: broken (first: long.jsonl, line 2" in prepare(rainbow, "long.jsonl", "--skip_broken")
    assert rows(Corpus(Path("out"))) == EXPECTED[:2]


def test_prepare_writes_a_datasets_folder_that_training_opens_in_place(rainbow):
    printed = prepare(rainbow, PAIRS + PAIRS[:2], "--pad_num=2", "--max_length=200")
    assert "Read 14 rows. Kept 12, dropped 2." in printed
    assert "assistant<|end_header_id|>\n\nThe answer is 1.<eos><pad_0><pad_1>" in printed
    assert datasets.load_from_disk("out").to_list() == EXPECTED

    corpus = load("out")
    assert (corpus.folder, corpus.max_length, rows(corpus)) == (Path("out"), 200, EXPECTED)
    assert rows(load("out", max_length=28)) == rows(load(PAIRS, max_length=28))
    assert "not an empty folder" in prepare(rainbow, PAIRS, status=2)
    with pytest.raises(UserError, match="tokenized for another model, llada-tiny"):
        load("out", DREAM_SPEC)
    os.truncate(Path("out", store.ROWS_FILE), 600)
    with pytest.raises(UserError, match="damaged"):
        load("out")


@pytest.mark.parametrize("canvas", ["paper", "fixed"])
def test_the_padding_share_is_what_the_collator_trains(canvas):
    corpus = load([{"prompt": "Q" * n, "response": "A" * n * n} for n in range(1, 7)], max_length=55)
    collator = PaddingCollator(Padding(EOS, SPEC.tokens.free[:3]), max_length=55, canvas=canvas)
    labels = collator(rows(corpus))["labels"]
    assert padding_share(corpus, collator) == pytest.approx((labels >= EOS).sum() / (labels >= 0).sum())


def test_an_interrupted_prepare_leaves_nothing(rainbow, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    Path(".out.0.partial/.corpus.1.partial").mkdir(parents=True)  # as a killed process leaves it
    monkeypatch.setattr(store, "write_json", interrupt)
    prepare(rainbow, PAIRS, status=130)
    assert [path.name for path in Path().iterdir()] == ["rows.jsonl"]


def test_prepare_without_data_follows_the_papers_recipe(rainbow, monkeypatch):
    chats = [{"messages": chat(*pair.values())} for pair in PAIRS]
    unfit = [{"messages": chat("a", "b", "c", "d")}, {"messages": chat("Q", "7" * 4096)}]
    hub = {
        ("allenai/tulu-3-sft-mixture", None): chats[:8],
        ("HuggingFaceTB/smoltalk", "all"): chats[6:] + unfit,
    }
    monkeypatch.setattr(datasets, "load_dataset", lambda name, config, split: table(hub[name, config]))

    def rebuild(folder, *flags):
        rainbow("prepare", "--model_path", LLADA, "--output_dir", folder, "--sample=9", *flags)
        return Corpus(Path(folder))

    corpus = rebuild("a")
    assert corpus.manifest.dropped == {
        "duplicate": 2,
        "over 2 messages": 1,
        "over 4096 tokens": 1,
        "not sampled": 3,
    }
    assert rows(corpus) == [row for row in EXPECTED if row in rows(corpus)]
    assert rows(corpus) == rows(rebuild("b")) != rows(rebuild("c", "--seed=1"))


def test_rows_that_hold_a_test_question_are_dropped(rainbow):
    question = "A farmer has 17 sheep and buys 5 more at the market. How many sheep does he have in all?"
    write_jsonl(Path("test.jsonl"), [{"question": question}, {"question": "What is 0 plus 1?"}])
    copied = {"prompt": f"Solve: {question.upper()} Think first.", "response": "22"}
    stock_phrase = {"prompt": "Bo sells 2 of 9. How many sheep does he have in all?", "response": "7"}
    prepare(rainbow, [copied, stock_phrase, *PAIRS[:2]], "--decontaminate", "test.jsonl")
    assert rows(Corpus(Path("out"))) == [row_of(*stock_phrase.values()), EXPECTED[1]]


@pytest.mark.parametrize(
    ("name", "column"),
    [("gsm8k/test", "question"), ("humaneval/test", "prompt"), ("hellaswag/validation", "ctx")],
)
def test_real_benchmarks_overlap_themselves(name, column):
    path = real_data(f"{name}.jsonl")
    overlap = Overlap([str(path)])
    assert all(overlap(row[column]) for row in read_jsonl(path))


def test_a_second_prepare_on_one_output_is_refused_and_spoils_nothing(rainbow, monkeypatch):
    write_json = store.write_json

    def meanwhile(*arguments):
        monkeypatch.setattr(store, "write_json", write_json)
        assert "out. Stop it" in prepare(rainbow, "rows.jsonl", status=2)
        write_json(*arguments)

    monkeypatch.setattr(store, "write_json", meanwhile)
    prepare(rainbow, PAIRS)
    assert rows(Corpus(Path("out"))) == EXPECTED
    assert sorted(path.name for path in Path().iterdir()) == ["out", "rows.jsonl"]


def test_prepare_needs_no_pads(rainbow, monkeypatch):
    no_free_ids = replace(SPEC, tokens=replace(SPEC.tokens, free=()))
    monkeypatch.setattr("rainbow_padding.commands.prepare.read_spec", lambda _: no_free_ids)
    assert "The answer is 1.<eos>\n" in prepare(rainbow, PAIRS)
    assert rows(Corpus(Path("out"))) == EXPECTED


def test_a_prepared_folder_does_not_say_where_its_sources_lay(rainbow, tmp_path):
    (tmp_path / "privé").mkdir()
    data = write_jsonl(
        tmp_path / "privé" / "rows.jsonl", [*PAIRS, PAIRS[0], {"messages": chat("a", "b", "c")}]
    )
    prepare(rainbow, data)
    manifest = Corpus(Path("out")).manifest
    assert manifest.sources == ["rows.jsonl"]
    assert manifest.first_dropped == {"duplicate": "rows.jsonl, line 13"}
    assert manifest.report.notes
    assert "priv" not in Path("out", store.MANIFEST).read_text()


@pytest.mark.parametrize("damage", [{"rows": "many"}, {"dropped": [1]}, {"ledger": {"notes": {"a": 1}}}])
def test_a_damaged_manifest_is_named_with_its_field(rainbow, damage):
    prepare(rainbow, PAIRS)
    path = Path("out", store.MANIFEST)
    path.write_text(json.dumps(json.loads(path.read_text()) | damage))
    with pytest.raises(UserError, match=f"prepared.json sets {next(iter(damage))}"):
        load("out")
