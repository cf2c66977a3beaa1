"""A field that a later release adds changes no key while it is at its default, and every key otherwise."""

import os
import shutil
from dataclasses import field, make_dataclass, replace

import pytest
import torch

from helpers import LLADA, load
from rainbow_padding.data.padding import PaddingSettings
from rainbow_padding.eval.harness.requests import Query
from rainbow_padding.eval.scoring import old_keys
from rainbow_padding.eval.scoring.arms import Arm
from rainbow_padding.eval.scoring.keys import model_key, settings_key
from rainbow_padding.eval.scoring.questions import PromptList
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.models.settings import ModelSettings


def with_new_field(value, new):
    kind = type(value)
    wider = make_dataclass(kind.__name__, [("new", int, field(default=0))], bases=(kind,), frozen=True)
    return wider(**vars(value), new=new)


@pytest.mark.parametrize("part", ["sampler", "settings", "padding", "tokens"])
def test_a_new_field_counts_only_away_from_its_default(part):
    arm, model = Arm.of(ModelSettings(model_path=str(LLADA))), load(LLADA)
    questions = PromptList.of_texts("one", ["Hi"], arm.spec)
    parts = {"sampler": SamplerSettings(), "tokens": arm.spec.tokens}
    parts |= {"settings": arm.settings, "padding": arm.padding}

    def keys(sampler, tokens, settings, padding):
        model.spec = spec = replace(arm.spec, tokens=tokens)
        one, query = Arm("", settings, spec, padding), Query((1,), sampler=sampler)
        return [
            (model_key(spec, padding, settings, torch.float32), settings_key(sampler), query.name(None)),
            old_keys.cell_name(one, questions, sampler, "cpu", "float32"),
            [*old_keys.generations_fingerprints(LLADA, one, sampler, PaddingSettings(), questions.ids)],
            (
                old_keys.cache_name(model, padding, settings),
                old_keys.reply_names(query.tokens, sampler, None),
            ),
        ]

    today, at_default, changed = (
        keys(**parts | {part: value})
        for value in (parts[part], *(with_new_field(parts[part], n) for n in (0, 1)))
    )
    assert at_default == today
    assert all(one != other for one, other in zip(changed, today, strict=True))


def test_an_old_fingerprint_counts_only_where_it_covers_the_adapter(tmp_path):
    run, stored = shutil.copytree(LLADA / "adapter", tmp_path / "run"), tmp_path / "generations.json"
    arm = Arm.of(ModelSettings(model_path=str(LLADA), lora_path=str(run)))

    def fingerprint(config_written_at):
        stored.touch()
        os.utime(run / "adapter_config.json", (config_written_at, config_written_at))
        return [*old_keys.generations_fingerprints(stored, arm, SamplerSettings(), PaddingSettings(), [[1]])]

    assert fingerprint(config_written_at=0)
    assert not fingerprint(config_written_at=stored.stat().st_mtime + 60)
    (run / "adapter_model.safetensors").rename(run / "adapter_model.bin")
    assert not fingerprint(config_written_at=0)


def test_no_whole_file_is_hashed_for_a_store_without_old_names(rainbow, monkeypatch):
    monkeypatch.setattr(old_keys, "checksum", lambda path: pytest.fail(f"{path} was hashed"))
    monkeypatch.setattr("rainbow_padding.eval.commands.sweep.publish", lambda *_: None)
    model = ("--model_path", LLADA, "--lora_path", LLADA / "adapter", "--limit=1")
    for length in (2, 3):
        rainbow("eval", *model, "--tasks=running_sum", f"--gen_length={length}", "--use_cache=answers")
        rainbow("sweep", *model, "--task=running_sum", f"--gen_lengths={length}")
