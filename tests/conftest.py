import gc
import os
import string
import sys

os.environ.update(TOKENIZERS_PARALLELISM="false", OMP_NUM_THREADS="1", WANDB_MODE="offline")
os.environ.update(HF_HUB_OFFLINE="0" if "RAINBOW_TEST_HUB" in os.environ else "1")

import pytest
import torch
from transformers import AutoConfig, AutoModelForMaskedLM, BertTokenizer

from rainbow_padding.cli import main
from rainbow_padding.eval.report import plots


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    gc.collect()
    gc.freeze()  # commands collect garbage between models, and need not search the libraries' objects each time


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def fresh_cache(tmp_path, monkeypatch):
    """An empty cache, and an empty working folder."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def pdfs_only_on_request(request, monkeypatch):
    """Embedding a PDF's fonts takes longer than many a test."""
    if not request.node.get_closest_marker("pdf"):
        monkeypatch.setattr(plots, "_save_pdf", lambda *_: None)


@pytest.fixture
def rainbow(capsys, tmp_path, monkeypatch):
    """Run a command in this process, in an empty folder. Returns what it printed."""
    monkeypatch.chdir(tmp_path)
    if wandb := sys.modules.get("wandb"):  # it remembers the folder of its first run
        wandb.teardown()

    def run(*arguments, status=0):
        capsys.readouterr()
        try:
            main([str(argument) for argument in arguments])
            code = 0
        except SystemExit as stop:
            code = stop.code or 0
        printed = "".join(capsys.readouterr())
        assert code == status, printed
        return printed

    return run


@pytest.fixture(scope="session", params=["distilbert", "modernbert"])
def masked_lm(request, tmp_path_factory):
    """A folder with a miniature masked LM of random weights."""
    folder = tmp_path_factory.mktemp(request.param)
    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *(f"[unused{i}]" for i in range(8)),
        *string.printable[:94],
    ]
    BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(folder)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.3}
    sizes |= (
        {"hidden_dim": 32}
        if request.param == "distilbert"
        else {"intermediate_size": 32, "local_attention": 4}
    )
    ids = {"pad_token_id": 0, "bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "sep_token_id": 3}
    config = AutoConfig.for_model(
        request.param, vocab_size=len(words), max_position_embeddings=128, **sizes, **ids
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    return folder
