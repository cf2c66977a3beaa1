"""A few chats, the rows that they should become, and a way to load them."""

from pathlib import Path

import datasets

from helpers import DREAM, LLADA, write_jsonl
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.corpus.load import load_corpus
from rainbow_padding.data.settings import DataSettings
from rainbow_padding.models.settings import ModelSettings
from rainbow_padding.models.spec import read_spec

SPEC, DREAM_SPEC = (read_spec(ModelSettings(model_path=str(folder))) for folder in (LLADA, DREAM))
ENCODER = ChatEncoder(SPEC)
EOS = SPEC.tokens.eos
PAIRS = [{"prompt": f"What is {n} plus 1?", "response": f"The answer is {n + 1}."} for n in range(12)]


def chat(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def row_of(*texts, spec=SPEC):
    """The expected row, from the tokenizer's own methods."""
    prompt = spec.tokenizer.apply_chat_template(chat(*texts[:-1]), add_generation_prompt=True)["input_ids"]
    answer = spec.tokenizer.encode(texts[-1], add_special_tokens=False)
    return {"input_ids": prompt + answer, "prompt_length": len(prompt), "truncated": False}


EXPECTED = [row_of(*pair.values()) for pair in PAIRS]
TOKENIZED = [{key: row[key] for key in ("input_ids", "prompt_length")} for row in EXPECTED]


def load(data, spec=SPEC, **flags):
    path = write_jsonl(Path("rows.jsonl"), data) if isinstance(data, list) else data
    return load_corpus(DataSettings(data=(str(path),), **flags), spec)


def rows(corpus):
    return corpus.rows(range(len(corpus)))


def table(data=TOKENIZED):
    return datasets.Dataset.from_list(data)
