import inspect
from dataclasses import replace
from pathlib import Path

import datasets
import gdown
import pytest
from corpus_tools import EXPECTED, SPEC, TOKENIZED, rows, table

from helpers import write_jsonl
from rainbow_padding.data.corpus.load import load_corpus
from rainbow_padding.data.settings import DataSettings
from rainbow_padding.errors import UserError

pytestmark = pytest.mark.usefixtures("fresh_cache")


DOWNLOAD_FOLDER = inspect.signature(gdown.download_folder)


def fake_drive(monkeypatch, save):
    calls = []

    def download_folder(**arguments):
        calls.append(DOWNLOAD_FOLDER.bind(**arguments).arguments)
        folder = Path(arguments["output"])
        folder.mkdir(exist_ok=True)
        save(folder)
        return list(folder.rglob("*"))

    monkeypatch.setattr(gdown, "download_folder", download_folder)
    return calls, lambda: load_corpus(DataSettings(), replace(SPEC, model_type="llada_base"))


LAYOUTS = {
    "saved": lambda folder: table().save_to_disk(folder, num_shards=3),
    "nested splits": lambda folder: datasets.DatasetDict(
        test=table(TOKENIZED[:1]), train=table()
    ).save_to_disk(folder / "llada" / "tokenized"),
    "parquet parts": lambda folder: (
        table(TOKENIZED[:5]).to_parquet(folder / "part-2.parquet"),
        table(TOKENIZED[5:]).to_parquet(folder / "part-10.parquet"),
        (folder / "notes.json").write_text('{"seed": 42}'),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_authors_folder_is_fetched_once_in_any_layout(monkeypatch, layout):
    calls, fetch = fake_drive(monkeypatch, LAYOUTS[layout])
    assert rows(fetch()) == rows(fetch()) == EXPECTED
    assert [call["id"] for call in calls] == ["1U8kVGYiWRsqWCDRsHUjeKTiDPrL0FsMp"]


def test_a_broken_download_points_to_prepare_and_then_resumes(monkeypatch):
    def save(folder):
        if not (folder / "1.jsonl").exists():
            write_jsonl(folder / "1.jsonl", TOKENIZED[:5])
            raise gdown.DownloadError("Failed to download the following files:\n- 2.jsonl")
        write_jsonl(folder / "2.jsonl", TOKENIZED[5:])

    calls, fetch = fake_drive(monkeypatch, save)
    with pytest.raises(UserError, match="rainbow prepare --model_type=llada_base"):
        fetch()
    assert rows(fetch()) == EXPECTED
    assert calls[1]["resume"]


def test_an_unknown_layout_is_listed(monkeypatch):
    _, fetch = fake_drive(monkeypatch, lambda folder: (folder / "corpus.pt").touch())
    with pytest.raises(UserError, match=r"Found: corpus\.pt"):
        fetch()
