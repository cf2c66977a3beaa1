"""The padding scheme and the collator, with each trap of the original canvas rule."""

import shutil
from dataclasses import asdict, replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import DREAM, LLADA, load
from rainbow_padding import Padding, PaddingCollator, UserError
from rainbow_padding.data.padding import SCHEMES, PaddingSettings, SchemeRule
from rainbow_padding.files import write_json
from rainbow_padding.models.settings import ModelSettings
from rainbow_padding.models.spec import read_spec

EOS = 9
PADS = (1, 2, 3)


def row(prompt, answer, **extra):
    return {"input_ids": [20] * prompt + [30] * answer, "prompt_length": prompt, **extra}


def test_tail_is_one_eos_and_then_the_cycle():
    assert Padding(EOS, PADS).tail(8) == [9, 1, 2, 3, 1, 2, 3, 1]
    assert Padding(EOS).tail(3) == [9, 9, 9]
    assert Padding(EOS, PADS).tail(0) == []


def test_a_batch_of_one_trains_eos_and_every_pad():
    batch = PaddingCollator(Padding(EOS, PADS))([row(2, 2)])
    assert batch["labels"].tolist() == [[-100, -100, 30, 30, 9, 1, 2, 3]]
    assert batch["attention_mask"].all()


def test_a_cut_row_gets_no_eos():
    batch = PaddingCollator(Padding(EOS, PADS), max_length=6)(
        [row(2, 9), row(2, 1, truncated=True), row(2, 1)]
    )
    assert batch["labels"][:, 2:].tolist() == [[30, 30, 30, 30], [30, -100, -100, -100], [30, 9, 1, 2]]
    assert batch["attention_mask"].sum(dim=1).tolist() == [6, 3, 6]


@pytest.mark.parametrize(
    ("canvas", "widths"),
    [("paper", [14] * 6 + [25] * 6 + [24] * 6), ("fixed", [40] * 18)],
)
def test_canvas_rules(canvas, widths):
    answers = [1, 2, 3, 9, 4, 5, 20, 3, 18, 2, 17, 1, 19, 3, 16, 2, 15, 1]
    batch = PaddingCollator(Padding(EOS, PADS), 40, canvas)([row(1, answer) for answer in answers])
    assert batch["attention_mask"].sum(dim=1).tolist() == widths


def test_grouped_keeps_one_long_canvas_and_tails_that_tell_nothing():
    collator = PaddingCollator(Padding(EOS, PADS), 400, "grouped")
    tails = set()
    for longest in range(100, 300):
        widths = collator.widths([5] * 5 + [50, 10] * 6 + [longest], [1] * 18)
        assert [*widths[:5], widths[-1]] == [longest + 4] * 6
        assert len(set(widths[5:-1:2])) == len(set(widths[6:-1:2])) == 1
        tails |= {widths[5] - 50, widths[6] - 10}
    assert tails == set(range(1, 33))


def test_random_canvases_span_every_size_and_cut_rows_get_no_eos():
    collator = PaddingCollator(Padding(EOS, PADS), 160, "random")
    widths = []
    for other in range(1, 400):
        labels = collator([row(8, 50), row(3, other)])["labels"][0].tolist()
        assert labels == ([-100] * 8 + [30] * 50 + Padding(EOS, PADS).tail(160))[: len(labels)]
        widths.append(len(labels))
    low, median, high = torch.tensor(widths).float().quantile(torch.tensor([0, 0.5, 1]))
    assert 20 <= low <= 21 and 155 <= high <= 160 and median == pytest.approx((20 * 160) ** 0.5, rel=0.15)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    sizes=st.lists(st.tuples(st.integers(0, 7), st.integers(1, 30)), min_size=1, max_size=20),
    pad_num=st.integers(0, 7),
    max_length=st.integers(8, 48),
    canvas=st.sampled_from(["paper", "fixed", "grouped"]),
)
def test_every_row_is_its_tokens_then_its_tail(sizes, pad_num, max_length, canvas):
    pads = tuple(range(1, pad_num + 1))
    batch = PaddingCollator(Padding(EOS, pads), max_length, canvas)([row(*size) for size in sizes])
    for (prompt, answer), ids, visible, labels in zip(sizes, *batch.values(), strict=True):
        width = int(visible.sum())
        room = 1 if canvas == "grouped" else 1 + pad_num
        assert min(prompt + answer + room, max_length) <= width <= max_length
        whole = [20] * prompt + [30] * answer + [EOS] + list(pads or [EOS]) * max_length
        assert ids[:width].tolist() == whole[:width]
        assert torch.equal(labels[prompt:width], ids[prompt:width])
        assert (labels[:prompt] == -100).all() and (labels[width:] == -100).all()


def test_pad_ids_come_from_the_free_ids_or_the_flag():
    llada = load(LLADA).spec
    dream = load(DREAM).spec
    assert Padding.for_model(llada, PaddingSettings()) == Padding(449, range(452, 459))
    assert Padding.for_model(dream, PaddingSettings(pad_num=2)) == Padding(456, (480, 481))
    assert Padding.for_model(llada, PaddingSettings(pad_ids=("460,462", "461"))).pad_ids == (460, 462, 461)
    assert Padding.for_decoding(llada) == Padding(449)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"pad_num": 24}, "than the 23 that are free"),
        ({"pad_ids": ("452", "452")}, "must differ"),
        ({"pad_ids": ("472",)}, "is the mask"),
        ({"pad_ids": ("paper",)}, "not 126084"),
        ({"pad_ids": ("red",)}, "token ids or the word paper"),
        ({"pad_num": 3, "pad_ids": ("452",)}, "lists 1 ids"),
    ],
)
def test_bad_pads_are_refused(flags, cause):
    with pytest.raises(UserError, match=cause):
        Padding.for_model(load(LLADA).spec, PaddingSettings(**flags))


def test_without_a_key_other_rows_of_the_same_length_get_other_random_canvases():
    collator = PaddingCollator(Padding(0, (1, 2)), max_length=200, canvas="random")
    rows = [{"input_ids": [5, 6, 7 + n], "prompt_length": 1} for n in range(20)]
    assert len({collator([row])["input_ids"].shape[1] for row in rows}) > 10


def test_a_scheme_is_one_entry_in_the_table(monkeypatch):
    monkeypatch.setitem(
        SCHEMES, "zigzag", SchemeRule("there and back", period=lambda ids: ids + ids[-2:0:-1])
    )
    collator = PaddingCollator(Padding(0, (1, 2, 3, 4), "zigzag"))
    (row,) = collator([{"input_ids": [8, 9], "prompt_length": 1}])["input_ids"].tolist()
    assert row == [8, 9, 0, 1, 2, 3, 4, 3, 2]  # room for a whole period, which is longer than K


@pytest.mark.parametrize("base_has_record", [False, True])
def test_an_adapter_with_no_record_has_unknown_padding_until_a_flag_gives_it(tmp_path, base_has_record):
    base = shutil.copytree(LLADA, tmp_path / "base")
    if base_has_record:
        write_json(base / "run.json", {"format_version": 2, "padding": asdict(Padding(449))})
    spec = read_spec(ModelSettings(model_path=str(base), lora_path=str(LLADA / "adapter")))
    unknown = Padding.for_decoding(spec)
    assert (unknown.is_known, unknown.describe(), unknown.flags()) == (False, "unknown", {})

    exported = replace(spec, adapter=None, run={"padding": asdict(unknown)})
    assert Padding.for_decoding(exported) == unknown
    assert Padding.for_model(exported, PaddingSettings()) == Padding(449, range(452, 459))
    for model in (spec, exported):
        assert Padding.for_decoding(model, PaddingSettings(pad_num=2)) == Padding(449, (452, 453))


def test_flags_may_repeat_a_runs_padding_but_not_contradict_it():
    recorded = Padding(449, (460, 461), "random")
    spec = replace(load(LLADA).spec, run={"padding": asdict(recorded)})
    for flags in ({"pad_num": 2}, {"pad_ids": ("460", "461")}, {"scheme": "random"}):
        assert Padding.for_decoding(spec, PaddingSettings(**flags)) == recorded
    for name, value in [("pad_num", 3), ("pad_num", 0), ("pad_ids", ("461", "460")), ("scheme", "rainbow")]:
        with pytest.raises(UserError, match=f"--{name} contradicts the run"):
            Padding.for_decoding(spec, PaddingSettings(**{name: value}))
