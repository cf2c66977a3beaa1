import json
import math

import pytest
import torch
from stock_models import stock_model, write_causal
from transformers import AutoTokenizer

from helpers import LLADA, write_jsonl
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.readers.prompts import read_exchanges
from rainbow_padding.eval.core.fluency import PerplexityModel, repetition
from rainbow_padding.models.settings import ModelSettings
from rainbow_padding.models.spec import read_spec

ROWS = [{"prompt": f"Sum mod 5: +{n} +9 +4 +2", "response": "Well answer 3"} for n in (1, 3, 5, 6)]


@pytest.fixture(scope="module")
def causal(tmp_path_factory):
    return write_causal(tmp_path_factory.mktemp("causal"), "qwen2")


@pytest.mark.parametrize(
    ("text", "share"),
    [("", 0), ("The sky is blue.", 0), ("the The end", 1 / 2), ("a b a b a", 2 / 4), ("So....", 3 / 4)],
)
def test_repetition(text, share):
    assert repetition(text) == pytest.approx(share)


@pytest.mark.parametrize("prompt", ["Why?\n", "long " * 400])
@pytest.mark.parametrize("text", ["Because it is.", ""])
def test_perplexity_is_transformers_own_loss_on_the_answer(causal, prompt, text):
    tokenizer = AutoTokenizer.from_pretrained(causal)
    answer = tokenizer.encode(text) or [tokenizer.eos_token_id]
    tokens = torch.tensor([(tokenizer.encode(prompt) + answer)[-256:]])
    labels = tokens.masked_fill(torch.arange(tokens.shape[1]) < tokens.shape[1] - len(answer), -100)
    expected = stock_model(causal)(tokens, labels=labels).loss.item()
    assert PerplexityModel(str(causal), "cpu").log_perplexity(prompt, text) == pytest.approx(
        expected, rel=1e-5
    )


def test_a_sweep_compares_overlap_and_perplexity(rainbow, tmp_path, causal):
    write_jsonl(tmp_path / "rows.jsonl", ROWS)
    eos_tuned = LLADA.parent / "eos-tuned"
    flags = "sweep", "--runs", "tiny_base", eos_tuned, "--input=rows.jsonl", "--gen_lengths=24"
    rainbow(*flags, "--perplexity_model", causal, "--output_dir=out")
    result = json.loads((tmp_path / "out/sweep.json").read_text())
    (first, second), (change,) = result["cells"], result["comparisons"]
    assert first["perplexity"] != second["perplexity"]
    assert change["perplexity"]["mean"] == pytest.approx(second["perplexity"] / first["perplexity"])
    assert change["overlap"]["mean"] == pytest.approx(second["overlap"] - first["overlap"])
    assert "Perplexity" in (tmp_path / "out/report_changes.csv").read_text()


def test_a_study_gives_the_geometric_mean_over_seeds(rainbow, tmp_path, causal):
    write_jsonl(tmp_path / "rows.jsonl", ROWS)
    (tmp_path / "g.toml").write_text("seeds = [1, 2]\n[arms]\na = { max_steps = 1, eval_steps = 0 }")
    write_jsonl(tmp_path / "chats.jsonl", [{"prompt": "Hi", "response": "Hello"}])
    flags = "study", "--grid=g.toml", "--input=rows.jsonl", "--data=chats.jsonl", "--gen_lengths=8"
    rainbow(*flags, "--perplexity_model", causal, "--output_dir=out")
    ((row,),) = (table["rows"] for table in json.loads((tmp_path / "out/g/study.json").read_text())["tables"])
    judge, logs = PerplexityModel(str(causal), "cpu"), []
    for name in row["items_files"]:
        items = json.loads((tmp_path / "out" / name).read_text())["items"]
        logs += [judge.log_perplexity(item["prompt"], item["text"]) for item in items]
    assert row["perplexity"]["mean"] == pytest.approx(math.exp(sum(logs) / 8))
    assert "Repeats" in (tmp_path / "out/g/report_table1_fluency.csv").read_text()


def test_a_judge_that_is_no_causal_model_is_refused_before_any_decoding(rainbow, tmp_path):
    assert "not a causal language model" in rainbow("sweep", "--perplexity_model", LLADA, status=2)
    assert not (tmp_path / "results").exists()


def test_a_judge_with_no_tokenizer_is_refused(rainbow, causal):
    stock_model(causal).save_pretrained("bare")
    assert "has no tokenizer" in rainbow("sweep", "--perplexity_model=bare", status=2)


def test_a_tokenized_row_has_a_reference_answer(tmp_path):
    spec = read_spec(ModelSettings())
    prompt, answer = map(ChatEncoder(spec).text, ("Sum mod 5: +3", "Well answer 3"))
    rows = [
        {"input_ids": [*prompt, *answer, spec.tokens.eos], "prompt_length": len(prompt)},
        {"input_ids": prompt},
    ]
    found = read_exchanges(write_jsonl(tmp_path / "ids.jsonl", rows), spec)
    assert [(one.ids, one.answer) for one in found] == [(prompt, "Well answer 3"), (prompt, None)]
