import copy
import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from helpers import DREAM, LLADA, write_jsonl
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.readers.prompts import read_prompts
from rainbow_padding.data.readers.report import Cells, ReadReport
from rainbow_padding.data.readers.token_ids import TokenizedRows
from rainbow_padding.errors import UserError
from rainbow_padding.models.families import FAMILIES
from rainbow_padding.models.settings import ModelSettings
from rainbow_padding.models.spec import read_spec
from rainbow_padding.models.special_tokens import SpecialTokens
from rainbow_padding.models.tokenizer import read_tokenizer

SPECS = {folder.name: read_spec(ModelSettings(model_path=str(folder))) for folder in (LLADA, DREAM)}
SPEC = SPECS["llada-tiny"]
SPECS["llada-base"] = replace(
    SPEC,
    tokenizer=read_tokenizer(LLADA / "base-tokenizer", FAMILIES["llada"]),
    tokens=replace(SPEC.tokens, end_of_turn=None),
)
ENCODERS = {name: ChatEncoder(spec) for name, spec in SPECS.items()}
SPELLINGS = ["<|mdm_mask|>", "<|mask|>", "<|endoftext|>", "<|eot_id|>", "<|im_end|>", "<|reserved_token_0|>"]


def user(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize(
    ("name", "folder", "key"),
    [
        ("llada-tiny", LLADA, "tokenizer"),
        ("llada-base", LLADA, "base_tokenizer"),
        ("dream-tiny", DREAM, "tokenizer"),
    ],
)
def test_prompts_and_closings_equal_the_published_tokenizers(name, folder, key):
    encoder = ENCODERS[name]
    for case in json.loads((folder / "cases.json").read_text())[key]["chat"]:
        *earlier, last = case["messages"]
        if case["add_generation_prompt"]:
            assert encoder.prompt(case["messages"]) == case["ids"]
            assert encoder.render(case["messages"]) == case["text"]
        else:
            assert encoder.prompt(earlier) + encoder.text(last["content"]) + encoder.closing == case["ids"]


@pytest.mark.parametrize("name", SPECS)
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*SPELLINGS, "<|", "|>", "<", "\ufdd0", " ", "a", "\n", "雨"])).map("".join))
def test_text_that_spells_a_special_token_stays_text(name, text):
    encoder = ENCODERS[name]
    text = f"x{text}x"
    assert encoder.decode(encoder.text(text)) == text
    assert encoder.special_ids.isdisjoint(encoder.text(text))

    ids = encoder.prompt(user(text), prefill=text)
    harmless = encoder.prompt(user("QQ"), prefill="QQ")
    assert [i for i in ids if i in encoder.special_ids] == [i for i in harmless if i in encoder.special_ids]
    assert encoder.decode(ids) == encoder.decode(harmless).replace("QQ", text)
    assert encoder.encode_rendered(encoder.render(user(text)) + encoder.escape(text)) == ids


@pytest.mark.parametrize("name", SPECS)
def test_decoded_text_holds_no_special_pad_or_spare_id(name):
    spec = SPECS[name]
    encoder = ENCODERS[name]
    noise = [spec.tokens.mask, *spec.tokens.stops, *spec.tokens.free, spec.rows - 1]
    assert encoder.decode([*encoder.text("a"), *noise, *encoder.text(" b")]) == "a b"


def test_half_a_surrogate_pair_becomes_the_replacement_character():
    encoder = ENCODERS["llada-tiny"]
    assert encoder.prompt(user("a\ud83db")) == encoder.prompt(user("a\ufffdb"))


@pytest.mark.parametrize("kind", ["WordPiece", "Unigram"])
def test_a_masked_lm_gets_a_plain_template_and_its_tokens_stay_text(kind):
    words = ["[UNK]", "[CLS]", "[SEP]", "[MASK]", "[unused0]", "\n", *map(chr, range(32, 127))]
    if kind == "Unigram":
        backend = Tokenizer(models.Unigram([(word, 0.0 if len(word) > 1 else -5.0) for word in words], 0))
    else:
        backend = Tokenizer(models.WordPiece({word: index for index, word in enumerate(words)}))
        backend.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    backend.decoder = decoders.Fuse()
    backend.add_tokens([AddedToken("[unused0]", special=False)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="[UNK]", cls_token="[CLS]", sep_token="[SEP]", mask_token="[MASK]"
    )
    encoder = ChatEncoder(replace(SPEC, tokenizer=tokenizer, tokens=SpecialTokens(3, 2, None, (4,))))
    ids = encoder.prompt(user("[SEP] [MASK][unused0]"))
    assert ids == [1, *map(words.index, "User: [SEP] [MASK][unused0]\n\nAssistant:\n")]
    assert encoder.closing == []


def prompt_ids(path, spec):
    return [prompt.ids for prompt in read_prompts(path, spec)]


def test_prompt_files_take_prompts_messages_and_ids(tmp_path):
    encoder = ENCODERS["llada-tiny"]
    answered = [*user("Hi"), {"role": "assistant", "content": "Hello"}]
    rows = [{"prompt": "Hi"}, {"messages": user("Hi")}, {"messages": answered}, {"input_ids": [5, 472, 449]}]
    hi = encoder.prompt(user("Hi"))
    assert prompt_ids(write_jsonl(tmp_path / "in.jsonl", rows), SPEC) == [hi, hi, hi, [5, 472, 449]]

    marks = {"attention_mask": [0, 1, 1, 1]}, {"prompt_length": 2}, {"labels": [-100, -100, -100, 8]}
    rows = [{"input_ids": [5, 6, 7, 8], **mark} for mark in (*marks, {"labels": [5, 6, 7, 8]})]
    expected = [[6, 7, 8], [5, 6], [5, 6, 7], [5, 6, 7, 8]]
    assert prompt_ids(write_jsonl(tmp_path / "in.jsonl", rows), SPEC) == expected

    (tmp_path / "in.txt").write_text('Hi\r\n\r\n{"a", b}', encoding="utf-16", newline="")
    assert prompt_ids(tmp_path / "in.txt", SPEC) == [hi, encoder.prompt(user('{"a", b}'))]
    (tmp_path / "in.csv").write_text("Prompt\nHi\nOne, two; three\n")
    assert prompt_ids(tmp_path / "in.csv", SPEC) == [hi, encoder.prompt(user("One, two; three"))]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "Hi"}, "no prompt"),
        ({"prompt": " "}, "empty"),
        ({"input_ids": []}, "empty"),
        ({"input_ids": [1, 512]}, "another model"),
        ({"input_ids": [1, -1]}, "holds -1"),
        ({"input_ids": [1.5]}, "whole numbers"),
        ({"prompt": "x" * 2_000_000}, "context"),
    ],
)
def test_a_bad_prompt_is_named_by_file_and_line(tmp_path, row, cause):
    with pytest.raises(UserError, match=rf"in\.jsonl, line 2: .*{cause}"):
        read_prompts(write_jsonl(tmp_path / "in.jsonl", [{"prompt": "Hi"}, row]), SPEC)


def test_llada_bases_closing_is_stripped_even_where_it_merges_with_the_answer():
    encoder = ENCODERS["llada-base"]
    chat = user("2 + 2?")
    merging = copy.copy(encoder)
    merging.closing = [
        0,
        *encoder.closing[1:],
    ]  # as if the answer's last character had joined its first piece
    merging.decode = lambda ids, **_: encoder.decode([encoder.closing[0] if i == 0 else i for i in ids])
    prompt = encoder.prompt(chat)
    answer = encoder.text("4.")
    fields = {"input_ids": prompt + answer + encoder.closing, "prompt_length": len(prompt)}
    report = ReadReport()
    reader = TokenizedRows(merging, report)
    assert reader.read(Cells(fields, "columns", report), 1024).input_ids == prompt + answer


def test_rows_in_memory_are_read_as_those_of_a_file(tmp_path):
    answered = [*user("Hi"), {"role": "assistant", "content": "Hello"}]
    rows = [{"Prompt": "Hi"}, {"messages": answered}, {"input_ids": [5, 6]}]
    assert read_prompts(rows, SPEC) == read_prompts(write_jsonl(tmp_path / "in.jsonl", rows), SPEC)
    with pytest.raises(UserError, match="prompts, row 2: the prompt is empty"):
        read_prompts([rows[0], {"prompt": " "}], SPEC)
