"""A family's rules come from its fields, and never from its name."""

import json
import re
import shutil
from dataclasses import replace

import pytest

from helpers import DREAM, ROOT, load
from rainbow_padding import Padding, PaddingCollator, generate
from rainbow_padding.method.likelihood import Likelihood, Pair
from rainbow_padding.method.settings import SFTSettings
from rainbow_padding.method.sft import denoising_loss, make_batch
from rainbow_padding.models.families import FAMILIES

ROWS = [{"input_ids": list(range(20, 26 + n)), "prompt_length": 2} for n in range(8)]


def loss(model):
    collator = PaddingCollator(Padding(model.spec.tokens.eos))
    batch = make_batch(ROWS, range(8), 0, collator, model.spec.family, SFTSettings())
    return float(denoising_loss(model, batch)[0])


def decoding(model):
    return generate(
        model, [[5, 6, 7]], gen_length=10, steps=4, temperature=0.7, top_k=5, seed=0, full_trace=True
    )


def likelihood(model):
    return list(Likelihood(model, mc_num=4).stream([Pair((5, 6), (7, 8, 9))]))


@pytest.mark.parametrize(
    ("result", "rule"),
    [
        (loss, "loss_weights"),
        (decoding, "schedule"),
        (decoding, "default_order"),
        (decoding, "ranks_as_it_draws"),
        (likelihood, "likelihood_masks"),
        (likelihood, "likelihood_adds_eos"),
    ],
)
def test_another_name_with_dreams_values_gives_dreams_results(tmp_path, monkeypatch, result, rule):
    folder = shutil.copytree(DREAM, tmp_path / "mine")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "mine"}))
    family = replace(FAMILIES["dream"], name="mine")
    dreams = result(load(DREAM))
    monkeypatch.setitem(FAMILIES, "mine", family)
    assert result(load(folder)) == dreams
    monkeypatch.setitem(FAMILIES, "mine", replace(family, **{rule: getattr(FAMILIES["llada"], rule)}))
    assert result(load(folder)) != dreams


def test_no_code_outside_the_table_spells_a_familys_name():
    folders = ("data", "eval", "method", "models", "rainbow_padding/commands")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    spelling = [
        path.name for path in files if re.search(r'"(llada|dream|masked_lm)"', path.read_text("utf-8"))
    ]
    assert spelling == ["families.py"]
