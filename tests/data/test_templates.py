"""Thinking models, tool calls, and rows that already carry a template or its tokens."""

import json
from dataclasses import replace
from pathlib import Path

import datasets
import pytest
from corpus_tools import DREAM_SPEC, EXPECTED, PAIRS, SPEC, chat, load, row_of, rows

from helpers import DREAM, FIXTURES, read_jsonl, write_jsonl
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.readers.prompts import read_exchanges
from rainbow_padding.errors import UserError
from rainbow_padding.models.settings import ModelSettings
from rainbow_padding.models.spec import read_spec

pytestmark = pytest.mark.usefixtures("fresh_cache")

FAULTS = FIXTURES / "faults"
EMPTY_BLOCK = "<think>\n\n</think>\n\n"
TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
HEADER = "{% if add_generation_prompt %}<|im_start|>assistant\n"
SWITCHED = TURNS + HEADER + "{% if not enable_thinking %}" + EMPTY_BLOCK + "{% endif %}{% endif %}"
ALWAYS_CLOSED = TURNS + HEADER + EMPTY_BLOCK + "{% endif %}"
TRACED = [
    "<think>\nSix sevens make 42.\n</think>\n\nIt is 42.",
    "<think>\n9 is 3 times 3.\n</think>\n\nNo.",
    "<think>\n18 over 2 is 9.\n</think>\n\nNine.",
]
THINKING_ROWS = [{"messages": chat("Hi", "Yo")}, *read_jsonl(FAULTS / "think.jsonl")]


def with_template(template):
    return read_spec(ModelSettings(model_path=str(DREAM), chat_template=str(template)))


def texts(corpus, spec):
    return [spec.tokenizer.decode(row["input_ids"]) for row in rows(corpus)]


def assistant_turns(corpus, spec):
    return [text.partition("<|im_start|>assistant\n")[2] for text in texts(corpus, spec)]


def prompts(corpus):
    return [row["input_ids"][: row["prompt_length"]] for row in rows(corpus)]


def decoding_prompts(spec):
    return [prompt.ids for prompt in read_exchanges(THINKING_ROWS, spec)]


def test_a_template_that_opens_the_block_gets_it_closed_once():
    spec = with_template(FAULTS / "think.jinja")
    corpus = load(THINKING_ROWS, spec)
    assert assistant_turns(corpus, spec) == [f"{EMPTY_BLOCK}Yo", *TRACED]
    assert prompts(corpus) == decoding_prompts(spec)
    dropped = load(THINKING_ROWS, spec, reasoning="drop")
    assert assistant_turns(dropped, spec) == [
        EMPTY_BLOCK + text for text in ("Yo", "It is 42.", "No.", "Nine.")
    ]


def test_traces_switch_a_templates_thinking_on_for_training_and_for_the_run():
    spec = with_template(SWITCHED)
    corpus = load(THINKING_ROWS, spec)
    assert assistant_turns(corpus, spec) == [f"{EMPTY_BLOCK}Yo", *TRACED]
    assert corpus.enable_thinking
    assert load(corpus.folder, spec, max_length=60).enable_thinking

    tuned = replace(spec, run={"enable_thinking": True})
    assert prompts(corpus) == decoding_prompts(tuned) != decoding_prompts(spec)
    assert load(THINKING_ROWS, tuned).fingerprint == corpus.fingerprint
    assert ChatEncoder(tuned, enable_thinking=False).prompt(chat("Hi")) == decoding_prompts(spec)[0]


@pytest.mark.parametrize(("template", "reasoning"), [(SWITCHED, "drop"), (ALWAYS_CLOSED, "keep")])
def test_a_prompt_that_closes_the_block_is_followed_by_the_answer_alone(capsys, template, reasoning):
    spec = with_template(template)
    corpus = load(THINKING_ROWS, spec, reasoning=reasoning)
    assert assistant_turns(corpus, spec) == [
        EMPTY_BLOCK + text for text in ("Yo", "It is 42.", "No.", "Nine.")
    ]
    assert prompts(corpus) == decoding_prompts(spec)
    assert "Reasoning traces are left out" in capsys.readouterr().out


def test_a_model_that_does_not_think_gets_whole_blocks_and_prose_stays():
    prose = "Close it with </think> at the end."
    corpus = load([*THINKING_ROWS, {"messages": chat("Hi", prose)}], DREAM_SPEC)
    assert assistant_turns(corpus, DREAM_SPEC) == ["Yo", *TRACED, prose]
    assert not corpus.enable_thinking


@pytest.mark.parametrize("spec", [SPEC, DREAM_SPEC], ids=["llada", "dream"])
def test_rendered_rows_get_one_template(spec):
    pairs = [("Name a tree.", "Oak."), ("Name a fish.", "Cod."), ("Name a bird.", "Wren.")]
    assert rows(load(FAULTS / "rendered.jsonl", spec)) == [row_of(*pair, spec=spec) for pair in pairs]
    expected = [
        row["input_ids"][: row["prompt_length"]] for row in (row_of(*pair, spec=spec) for pair in pairs)
    ]
    assert [prompt.ids for prompt in read_exchanges(FAULTS / "rendered.jsonl", spec)] == expected


def test_each_usual_template_and_end_token_is_taken_off():
    llada = SPEC.tokenizer.apply_chat_template(
        chat("Q", "A", "R"), add_generation_prompt=True, tokenize=False
    )
    gemma = "<bos><start_of_turn>user\nQ<end_of_turn>\n<start_of_turn>model\nA<end_of_turn>\n<start_of_turn>user\nR"
    data = [
        {"prompt": llada, "completion": "B<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n"},
        {"prompt": f"{gemma}<end_of_turn>\n<start_of_turn>model\n", "completion": "B<end_of_turn>\n<eos>"},
        {
            "prompt": "<|user|>\nQ</s>\n<|assistant|>\nA</s>\n<|user|>\nR</s>\n<|assistant|>",
            "completion": "B</s>",
        },
        {"prompt": "<s>[INST] Q [/INST] A</s>[INST] R [/INST]", "completion": " B </s>"},
        {"messages": chat("Q", "A<|im_end|>", "R", "B<|im_end|>\n<|endoftext|>")},
    ]
    assert rows(load(data)) == [row_of("Q", "A", "R", "B")] * len(data)


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [
        ("What is <|im_start|>user\n for?", "Use <|im_end|> to end."),
        ("<|im_start|>user\nis a header. Why?", "It is <s>wrong</s>"),
        ("Sum?", "<|begin_of_solution|>7<|end_of_solution|>"),
        ("[user] Hi [assistant] Yo", "A chat."),
    ],
)
def test_a_marker_in_a_text_stays_text(prompt, answer):
    encoder = ChatEncoder(DREAM_SPEC)
    (row,) = rows(load([{"prompt": prompt, "completion": answer}], DREAM_SPEC))
    assert row["input_ids"] == encoder.prompt(chat(prompt)) + encoder.text(answer)


def test_a_prompt_in_an_unusual_template_of_the_model_is_refused():
    spec = with_template("{% for m in messages %}<say>{{ m.content }}</say>{% endfor %}<answer>")
    with pytest.raises(UserError, match="line 1: the prompt already carries the chat template"):
        load([{"prompt": "<say>Q</say><answer>", "completion": "A"}], spec)


@pytest.mark.parametrize("saved_as", ["parquet", "folder", "json"])
def test_nulls_that_arrow_filled_in_are_not_learned(saved_as):
    path = FAULTS / "tools.parquet"
    if saved_as != "parquet":
        table = datasets.Dataset.from_parquet(str(path), cache_dir="cache")
        path = Path("saved")
        table.save_to_disk(path) if saved_as == "folder" else table.to_json(path)
    tide, timer = texts(load(path, DREAM_SPEC), DREAM_SPEC)
    assert tide.endswith('<tool_call>\n{"name": "tide", "arguments": {"port": "Oban"}}\n</tool_call>')
    assert timer.endswith('<tool_call>\n{"name": "timer", "arguments": {"minutes": 5}}\n</tool_call>')
    assert "null" not in tide + timer


def test_arguments_in_a_json_string_are_encoded_once_and_a_written_null_stays():
    def answer_for(turn):
        (text,) = assistant_turns(load([{"messages": [*chat("Q"), turn]}], DREAM_SPEC), DREAM_SPEC)
        return json.loads(text.removeprefix("<tool_call>").removesuffix("</tool_call>"))

    (text,) = texts(load(FAULTS / "arguments.jsonl", DREAM_SPEC), DREAM_SPEC)
    assert text.endswith('{"name": "tide", "arguments": {"port": "Oban"}}\n</tool_call>')
    call = {"name": "f", "arguments": {"port": None}}
    encoded = call | {"arguments": '{"port": null}'}
    assert answer_for({"role": "assistant", "tool_calls": [{"function": call}]}) == call
    assert answer_for({"role": "assistant", "function_call": encoded, "tool_calls": None}) == call
    assert answer_for({"role": "function_call", "content": json.dumps(encoded)}) == call
    unparsed = call | {"arguments": "{port"}
    assert answer_for({"role": "assistant", "function_call": unparsed}) == unparsed


def test_a_second_start_token_is_left_out():
    tree, *_ = rows(load(FAULTS / "two-bos.jsonl"))
    assert tree == row_of("Name a tree.", "Oak.")
    assert tree["prompt_length"] == 24


@pytest.mark.parametrize(
    ("flag", "text"),
    [("reasoning", "<think>\nT\n</think>\n\nA"), ("tool_turns", "<tool_call>\n{}\n</tool_call>")],
)
def test_token_ids_that_hold_what_a_flag_drops_are_refused(flag, text):
    assert rows(load(load(PAIRS).folder, **{flag: "drop"})) == EXPECTED
    for data in (
        load([{"prompt": "Q", "response": text}]).folder,
        write_jsonl(Path("ids"), [row_of("Q", text)]),
    ):
        with pytest.raises(UserError, match=f"--{flag}.* cannot change rows that are token ids"):
            load(data, **{flag: "drop"})
