"""Flags, recipes, run names and imports. Later releases may add to them, but not lose or change any."""

import pkgutil
import re
from pathlib import Path

import pytest

import rainbow_padding as rp
from compat import probes
from rainbow_padding.method.sampler.settings import SamplerSettings, rows_per_batch


def frozen(file):
    return [
        pytest.param(release, key, value, id=f"{release.name} {key}")
        for release in probes.RELEASES
        for key, value in probes.read(release / file).items()
    ]


def as_then(values, then):
    """Two of the sampler's flags are now left unset, so that a preset or the device can choose. Without --fast and
    on a CPU, they must still come to their old values."""
    if "fast" in values:
        sampler = SamplerSettings(cache=values["cache"], batch_size=values["batch_size"])
        values = values | {"cache": "none" if not sampler.is_cached else sampler.cache}
        values["batch_size"] = rows_per_batch(sampler, 2048, "cpu")
    if "parts" in then:  # the benchmark may gain parts
        values = values | {"parts": [part for part in values["parts"] if part in then["parts"]]}
    # Checkpointing changes no result. Where it was always on, it is now on if the memory needs it.
    if then.get("gradient_checkpointing") and values["gradient_checkpointing"] is None:
        values = values | {"gradient_checkpointing": True}
    return {name: values.get(name, "<gone>") for name in then}


def test_there_is_a_release_to_compare_with():
    assert probes.RELEASES


@pytest.mark.parametrize(("release", "command", "then"), frozen("flags.json"))
def test_flags_keep_their_defaults_and_choices(release, command, then):
    values, choices = probes.parse(command, then["required"])
    assert as_then(values, then["defaults"]) == then["defaults"]
    for name, old in then["choices"].items():  # a flag that has become free text still takes them
        assert set(old) <= set(choices.get(name, old)), name
    listed = re.findall(r"--(\w+)", probes.full_help(command))
    assert {*then["defaults"], *then["without_default"]} - set(listed) == set()


@pytest.mark.parametrize(("release", "line", "changes"), frozen("recipes.json"))
def test_recipes_keep_their_values(release, line, changes):
    command, *arguments = line.split()
    then = probes.read(release / "flags.json")[command]["defaults"] | changes
    values, _ = probes.parse(command, arguments)
    assert as_then(values, then) == then


@pytest.mark.parametrize(("release", "line", "folder"), frozen("run-names.json"))
def test_runs_keep_their_default_folders(rainbow, tmp_path, release, line, folder):
    probes.lay_out_models(tmp_path)
    is_plan = "--dry_run" in line
    if not is_plan:  # a plan would need the task's data, but the refusal of a full folder names it too
        Path(folder).mkdir(parents=True)
        Path(folder, "taken").touch()
    printed = rainbow(*line.split(), status=0 if is_plan else 2)
    assert folder in re.findall(r"model/\S+\w", printed), printed


def breaks(then, now):
    """Why a call that fitted the parameters `then` may not fit those of `now`."""
    by_name, old_names = {name: (kind, default) for name, kind, default in now}, [name for name, *_ in then]
    for place, (name, kind, default) in enumerate(then):
        if kind.startswith("VAR_"):
            if kind not in [one[1] for one in now]:
                yield f"*{name} is gone"
        elif name not in by_name:
            yield f"{name} is gone"
        elif by_name[name][0] not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"{name} is no longer {kind}"
        elif kind != "KEYWORD_ONLY" and list(by_name).index(name) != place:
            yield f"{name} has moved"
        elif default not in (None, by_name[name][1]):
            yield f"{name} has another default"
    for name, kind, default in now:
        if name not in old_names and default is None and not kind.startswith("VAR_"):
            yield f"{name} is new and required"


@pytest.mark.parametrize(("release", "name", "then"), frozen("imports.json"))
def test_documented_imports_keep_their_signatures(release, name, then):
    path, _, member = name.partition(" ")
    module, _, attribute = path.partition(":")
    assert module != "rainbow_padding" or attribute in rp.__all__
    now = probes.interface(pkgutil.resolve_name(path))
    assert not member or member in now
    if then is not None:
        assert list(breaks(then, now[member])) == []


@pytest.mark.parametrize(
    ("function", "fits"),
    [
        (lambda a, b=1, new=2, *, c=3, other=4: None, True),
        (lambda a, *, c=3: None, False),
        (lambda a, new=2, b=1, *, c=3: None, False),
        (lambda a, b=2, *, c=3: None, False),
        (lambda a, *, b=1, c=3: None, False),
        (lambda a, b=1, *, c=3, new: None, False),
    ],
)
def test_only_optional_additions_fit_a_signature(function, fits):
    then = probes.signature(lambda a, b=1, *, c=3: None)
    assert (not list(breaks(then, probes.signature(function)))) == fits


@pytest.mark.parametrize("name", ["diffusion_lm", "llada_dist"])
def test_importing_the_lm_eval_model_registers_it(name):
    from lm_eval.api.registry import get_model

    import rainbow_padding.eval.harness.model  # noqa: F401

    assert get_model(name).__module__.startswith("rainbow_padding.")
