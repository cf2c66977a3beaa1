"""Imports run one way: `eval` to `method` to `data` and `models`, and none of them to the command line."""

import re

import pytest

from helpers import ROOT

ABOVE = {"eval": set(), "method": {"eval"}, "data": {"eval", "method"}, "models": {"eval", "method", "data"}}
SCRIPTS = {"eval_llada_instruct.py"}


@pytest.mark.parametrize("folder", ABOVE)
def test_a_folder_imports_nothing_above_it(folder):
    files = [path for path in (ROOT / folder).rglob("*.py") if path.name not in SCRIPTS]
    assert files
    for path in files:
        imported = re.findall(r"(?:from|import) rainbow_padding(?:\.| import )(\w+)", path.read_text("utf-8"))
        assert not {"cli", "api", "commands", *ABOVE[folder]}.intersection(imported), path
