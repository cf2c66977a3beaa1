"""The lm-eval model: its prompts, its settings and its cache."""

import shutil
from dataclasses import replace

import pytest
from benchmark_tools import Scripted, harness_model
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.api.registry import get_model
from safetensors.torch import load_file, save_file

from helpers import DREAM, LLADA, load
from rainbow_padding import Padding, generate
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.errors import UserError
from rainbow_padding.eval.harness.config import combine
from rainbow_padding.eval.harness.model import HarnessModel
from rainbow_padding.eval.harness.settings import HarnessSettings
from rainbow_padding.flags import flatten, override
from rainbow_padding.method.sampler.settings import SamplerSettings

CHAT = [{"role": "user", "content": "What is <|eot_id|> and <|im_end|>?"}]


def request(kind, *arguments):
    return Instance(kind, {}, arguments, 0, ("task", 0, 1))


def queries_of(model, kind, *arguments):
    return model.query_maker.queries_of([request(kind, *arguments)])[0]


def resolved_settings(model, options):
    return flatten(model.query_maker.settings_of(request("generate_until", "Hi", options)))


@pytest.mark.parametrize("folder", [LLADA, DREAM], ids=lambda folder: folder.name)
def test_chats_get_the_tokens_of_training_and_the_text_of_generate(folder):
    denoiser = load(folder)
    model = harness_model(denoiser, gen_length=8)
    encoder = ChatEncoder(denoiser.spec)
    context = model.apply_chat_template(CHAT)
    assert model.generate_until([request("generate_until", context, {})]) == [
        generate(denoiser, [CHAT], gen_length=8)[0].text
    ]
    (query,) = queries_of(model, "loglikelihood", context, "A")
    assert (list(query.prompt), list(query.answer)) == (encoder.prompt(CHAT), encoder.text("A"))
    prefilled = model.apply_chat_template([*CHAT, {"role": "assistant", "content": "It is\n"}], False)
    assert prefilled == context + "It is\n"


def test_plain_text_follows_llada_s_rule_and_stays_text():
    denoiser = load(LLADA)
    encoder = ChatEncoder(denoiser.spec)
    bos = denoiser.spec.tokenizer.bos_token_id
    for start in ([], [bos]):
        model = harness_model(denoiser, add_bos_token=bool(start))
        (query,) = queries_of(model, "loglikelihood", "A <|eot_id|> is ", "the end")
        assert list(query.prompt) == start + encoder.text("A <|eot_id|> is")
        assert list(query.answer) == encoder.text(" the end")
        (query,) = queries_of(model, "loglikelihood", "", "the end")
        assert (list(query.prompt), list(query.answer)) == ([bos], encoder.text("the end"))


@pytest.mark.parametrize("folder", [LLADA, DREAM], ids=lambda folder: folder.name)
def test_rolling_likelihood_scores_each_token_once(folder):
    model = harness_model(load(folder), max_length=16, mc_num=2)
    text = "One, two, three and four. " * 3
    queries = queries_of(model, "loglikelihood_rolling", text)
    assert [token for query in queries for token in query.answer] == model.query_maker.encoder.text(text)
    assert max(query.length for query in queries) == 16
    texts = [request("loglikelihood_rolling", passage) for passage in (text, "One, two", "")]
    long, short, empty = model.loglikelihood_rolling(texts)
    assert long < short < empty == 0
    assert short == pytest.approx(
        model.loglikelihood([request("loglikelihood", "", "One, two")])[0][0], abs=1e-3
    )


def test_the_user_s_settings_win_over_the_task_s():
    task = {"max_gen_toks": 16, "do_sample": True, "temperature": 0.5}
    for given, options, expected in [
        ({}, {}, (1024, 0)),
        ({}, task, (16, 0.5)),
        ({}, task | {"do_sample": False}, (16, 0)),
        ({"gen_length": 8, "temperature": 0}, task, (8, 0)),
    ]:
        resolved = resolved_settings(harness_model(load(LLADA), **given), options)
        assert (resolved["gen_length"], resolved["temperature"]) == expected


def test_an_any_order_run_decodes_in_its_own_blocks():
    denoiser = load(LLADA)
    denoiser.spec = replace(denoiser.spec, run={"any_order": {"block_length": 4}})
    resolved = resolved_settings(harness_model(denoiser, gen_length=8), {})
    assert (resolved["any_order"], resolved["block_length"]) == (True, 4)


def test_repeats_of_a_request_are_different_samples():
    model = harness_model(load(LLADA), gen_length=8, temperature=2)
    repeated = request("generate_until", "Hi", {})
    twin = request("generate_until", "Hi", {})
    first, second, other = model.generate_until([repeated, repeated, twin])
    assert first == other != second


@pytest.mark.parametrize(
    ("end", "answer"),
    [
        (None, "<think>\nTake 3.\n\nAdd 4.\n</think>\n\nIt is 7.\n\nMore"),
        ("[END]", "Take 3.\n\nAdd 4.[END] It is 7.\n\nMore"),
        ("<role>", "Take 3.\n\nAdd 4.<role>It is 7."),
        (476, "Take 3.\n\nAdd 4.<role>It is 7."),
    ],
)
def test_stop_strings_do_not_match_inside_thinking(end, answer):
    denoiser = Scripted()
    model = harness_model(denoiser, gen_length=64, steps=1, think_end_token=end)
    encoder = model.query_maker.encoder
    denoiser.script[tuple(encoder.text("Hi"))] = denoiser.spec.tokenizer.encode(
        answer, add_special_tokens=False
    )
    assert model.generate_until([request("generate_until", "Hi", {"until": ["\n\n"]})]) == ["It is 7."]


@pytest.mark.parametrize(("switch", "ending"), [("True", "<think>"), ("False", "A:")])
def test_enable_thinking_reaches_the_template(switch, ending):
    template = "{{ messages[0].content }}A:{% if enable_thinking %}<think>{% endif %}"
    model = HarnessModel(model_path=LLADA, chat_template=template, enable_thinking=switch)
    assert model.apply_chat_template(CHAT).endswith(ending)


def test_every_sampler_setting_is_a_model_arg():
    settings = SamplerSettings(fast=True, top_k=3, top_p=0.5, full_trace=True).for_model(
        load(LLADA).spec, Padding(449)
    )
    assert override(HarnessSettings(), combine(flatten(settings))).sampler == settings


@pytest.mark.parametrize("name", ["llada_dist", "diffusion_lm"])
def test_stock_lm_eval_can_build_it(name, tmp_path):
    arguments = f"model_path={LLADA},cfg=0.5,remasking=random,cache=none,fast=true,gen_length=8"
    model = get_model(name).create_from_arg_string(arguments, {"batch_size": "2", "device": "cuda:0"})
    resolved = resolved_settings(model, {})
    assert [resolved[key] for key in ("cfg_scale", "alg", "cache", "batch_size")] == [
        0.5,
        "random",
        "none",
        2,
    ]
    with pytest.raises(UserError, match="use_cache=FOLDER"):
        CachingLM(model, str(tmp_path / "answers.db"))


def test_the_cache_is_keyed_by_weights_adapter_and_settings(tmp_path, capsys):
    base = shutil.copytree(LLADA, tmp_path / "base")

    def is_cached(**changes):
        flags = {"model_path": base, "lora_path": base / "adapter", "gen_length": 4} | changes
        model = HarnessModel(use_cache=tmp_path / "cache", **flags)
        model.generate_until([request("generate_until", "Hi", {})])
        return "Reusing" in capsys.readouterr().err

    assert not is_cached()
    assert is_cached(batch_size=1, model_path=LLADA)
    for change in (
        {"steps": 2},
        {"temperature": 1},
        {"lora_path": None},
        {"dtype": "bfloat16"},
        {"pad_num": 2},
    ):
        assert not is_cached(**change)
    for path in (base / "adapter/adapter_model.safetensors", base / "model-00002-of-00003.safetensors"):
        weights = {name: 2 * tensor for name, tensor in load_file(path).items()}
        path.unlink()
        save_file(weights, path)
        assert not is_cached()
